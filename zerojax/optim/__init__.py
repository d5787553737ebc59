"""The optimizer: rules and groups, Muon, clipping and schedules."""

from zerojax.optim.clipping import clip_by_global_norm
from zerojax.optim.standalone import make_optimizer

__all__ = ["clip_by_global_norm", "make_optimizer"]
