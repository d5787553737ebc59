"""Tensor and context parallelism for a model that says nothing of either, worked out from its traced code."""
