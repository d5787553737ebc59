"""The engine: a model, a loss and a config, made into a sharded training step."""

from zerojax.engine.engine import Engine
from zerojax.engine.initialize import initialize
from zerojax.engine.summary import Summary
from zerojax.loss import Loss
from zerojax.pipeline.parts import BlockSums, Unit
from zerojax.pipeline.protocol import Pipeline

__all__ = ["BlockSums", "Engine", "Loss", "Pipeline", "Summary", "Unit", "initialize"]
