"""`python -m zerojax.train`: runs a task, with metrics and checkpoints, on one host or many."""

from collections.abc import Sequence

from zerojax.config import ConfigSource
from zerojax.engine.engine import Engine
from zerojax.tasks import Task, TaskSource
from zerojax.train.console import guarded_console
from zerojax.train.loggers import Logger
from zerojax.train.settings import trainer_config

__all__ = ["Task", "train"]


def train(
    *sources: ConfigSource, task: TaskSource = None, loggers: Sequence[Logger | str] = (), timeout: float = 300
) -> Engine | None:
    """Does what the command does with these files, dicts and settings, in this process.

    Returns the engine, or None if the run was already finished.

    Args:
        task: a `Task`, a function that returns one, or the `module:name` of either. By default, the built-in one.
        loggers: functions of `(step, metrics)` that the first process calls for each step and each evaluation.
        timeout: how many seconds each of several processes waits for the others. Start `jax.distributed` first.
    """
    from zerojax.train.loop import run  # Grain takes seconds to import

    with guarded_console():
        return run(trainer_config(sources, has_task=task is not None), timeout, task, loggers)
