"""Checkpoints: named arrays in logical shapes under a versioned manifest. docs/checkpoints.md has the format."""

from zerojax.checkpoint.directory import checkpoint_steps, read_manifest
from zerojax.checkpoint.manifest import Manifest

__all__ = ["Manifest", "checkpoint_steps", "read_manifest"]
