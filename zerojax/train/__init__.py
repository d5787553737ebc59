"""`python -m zerojax.train`: trains the built-in Llama on text."""
