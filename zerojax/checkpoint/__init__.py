"""Checkpoints: named arrays in logical shapes under a versioned manifest. docs/checkpoints.md has the format."""

from zerojax.checkpoint.directory import checkpoint_steps, read_manifest
from zerojax.checkpoint.manifest import Manifest
from zerojax.checkpoint.retention import best_step

__all__ = ["Manifest", "best_step", "checkpoint_steps", "read_manifest"]
