"""Weights and optimizer state in host memory, which pass through the devices a piece at a time."""
