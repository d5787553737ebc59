"""The one graph of a traced loss. JAX's equations are read only here."""
