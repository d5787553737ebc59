"""Computations with a fast path for each platform: the global norm, attention and cross-entropy."""
