"""The engine: a model, a loss and a config, made into a sharded training step."""

from zerojax.engine.engine import Engine
from zerojax.engine.initialize import initialize
from zerojax.engine.loss import Loss
from zerojax.engine.protocol import Pipeline, Unit
from zerojax.engine.summary import Summary

__all__ = ["Engine", "Loss", "Pipeline", "Summary", "Unit", "initialize"]
