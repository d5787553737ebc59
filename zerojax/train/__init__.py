"""`python -m zerojax.train`: runs a task, with metrics and checkpoints, on one host or many."""

from zerojax.config import ConfigSource
from zerojax.engine import Engine
from zerojax.train.console import guarded_console
from zerojax.train.settings import trainer_config

__all__ = ["train"]


def train(*sources: ConfigSource, timeout: float = 300) -> Engine | None:
    """Does what the command does with these files, dicts and settings, in this process.

    Returns the engine, or None if the run was already finished. With several processes, start
    `jax.distributed` first; each waits `timeout` seconds for the others.
    """
    from zerojax.train.loop import run  # Grain takes seconds to import

    with guarded_console():
        return run(trainer_config(sources), timeout)
