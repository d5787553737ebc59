"""`python -m zerojax.check`: tries the kernels, the collectives, training and checkpoints on these devices."""
