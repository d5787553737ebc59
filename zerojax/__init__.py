"""ZeRO sharding and distributed Muon for your own Flax model."""

from zerojax import models
from zerojax.checkpoint import Manifest, checkpoint_steps, read_manifest
from zerojax.config import Config, load_config
from zerojax.engine import Engine, Loss, Pipeline, Summary, Unit, initialize
from zerojax.errors import CheckpointError, ConfigError, DivergedError, PeerError, ZerojaxError
from zerojax.kernels.norm import global_norm
from zerojax.optim import clip_by_global_norm, make_optimizer
from zerojax.sharding import gather, shard_rows

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Config",
    "ConfigError",
    "DivergedError",
    "Engine",
    "Loss",
    "Manifest",
    "PeerError",
    "Pipeline",
    "Summary",
    "Unit",
    "ZerojaxError",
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
