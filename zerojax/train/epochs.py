"""Turns `run.epochs` into `run.steps`."""

import fractions
import math

from zerojax.config import Config
from zerojax.errors import ConfigError
from zerojax.tasks import TaskData


def with_steps(config: Config, data: TaskData, step: int, rows_seen: int) -> Config:
    """`config` with the steps that its epochs take, for a run at `step` that has seen `rows_seen` of this data."""
    assert config.run.epochs and config.batch.size
    if not data.has_epochs:
        raise ConfigError("run.epochs is set, and the task's data is endless; set run.steps, or leave out repeat()")
    rows = fractions.Fraction(str(config.run.epochs)) * data.training.size  # as floats, 1.1 x 100 is more than 110
    steps = max(1, step + math.ceil((rows - rows_seen) / config.batch.size))
    return config.model_copy(update={"run": config.run.model_copy(update={"steps": steps})})
