"""ZeRO sharding and distributed Muon for your own Flax model."""

import importlib
from typing import TYPE_CHECKING, Any

from zerojax.checkpoint import Manifest, best_step, checkpoint_steps, read_manifest
from zerojax.config import Config, load_config
from zerojax.engine.engine import Engine
from zerojax.engine.initialize import initialize
from zerojax.engine.summary import Summary
from zerojax.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DeviceMemoryError,
    DivergedError,
    PeerError,
    ZerojaxError,
)
from zerojax.kernels.attention import attention
from zerojax.kernels.norm import global_norm
from zerojax.loss import Loss
from zerojax.metrics import Max, PerRow, Sum
from zerojax.optim import clip_by_global_norm, make_optimizer
from zerojax.pipeline.parts import BlockSums, Unit
from zerojax.pipeline.protocol import Pipeline
from zerojax.sharding import gather, shard_rows
from zerojax.shared import Shared

if TYPE_CHECKING:
    from zerojax import models
    from zerojax.tasks import Task

__version__ = "0.3.0"

__all__ = [
    "BlockSums",
    "CheckpointError",
    "Config",
    "ConfigError",
    "DataError",
    "DeviceMemoryError",
    "DivergedError",
    "Engine",
    "Loss",
    "Manifest",
    "Max",
    "PeerError",
    "PerRow",
    "Pipeline",
    "Shared",
    "Sum",
    "Summary",
    "Task",
    "Unit",
    "ZerojaxError",
    "attention",
    "best_step",
    "checkpoint_steps",
    "clip_by_global_norm",
    "gather",
    "global_norm",
    "initialize",
    "load_config",
    "make_optimizer",
    "models",
    "read_manifest",
    "shard_rows",
]


def __getattr__(name: str) -> Any:
    """These load on first use, since people with a model and a loop of their own need nothing in them."""
    if name in ("data", "export", "models", "plan", "tasks", "train"):
        return importlib.import_module(f"zerojax.{name}")
    if name == "Task":
        return importlib.import_module("zerojax.tasks").Task
    raise AttributeError(f"module 'zerojax' has no attribute {name!r}")
