"""NNX modules, Linen's variables and pytrees as arrays by path, with one record for each parameter."""
