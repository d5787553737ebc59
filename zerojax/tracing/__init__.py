"""Reads the user's loss as a jaxpr, finds its layers, and rewrites it for ZeRO, remat, 16-bit products and stages."""
