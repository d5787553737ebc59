"""Loggers besides the run's own files: the user's functions, and Weights & Biases."""

import contextlib
import importlib.util
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from zerojax.config.schema import WandbConfig
from zerojax.errors import ConfigError
from zerojax.params.construction import signature_mismatch
from zerojax.runtime.user_code import import_named
from zerojax.train.side_output import warning_on_failure

Logger = Callable[[int, dict[str, float]], object]
"""Takes a step and its metrics, whose names start with `train/` or `eval/`."""


def find_loggers(given: Sequence[Logger | str], wandb: WandbConfig | None) -> list[Logger]:
    """Imports and checks the user's loggers, and checks that Weights & Biases is there if it is wanted."""
    if wandb and not importlib.util.find_spec("wandb"):
        raise ConfigError("report.wandb needs the wandb package; install it with pip install 'zerojax[wandb]'")
    listed = [given] if isinstance(given, str) or callable(given) else given
    loggers = [import_named(each, "--logger") if isinstance(each, str) else each for each in listed]
    for logger in loggers:
        if not callable(logger) or isinstance(logger, type) or signature_mismatch(logger, 2):
            raise ConfigError(f"a logger should be a function of (step, metrics); got {logger!r}")
    return loggers


@contextlib.contextmanager
def weights_and_biases(config: WandbConfig, folder: Path, settings: Mapping[str, Any]) -> Iterator[Logger]:
    """A logger to one W&B run, which a resumed run continues. `settings` is the whole config as JSON."""
    import wandb

    id_file = folder / "wandb" / "run-id"
    id_file.parent.mkdir(exist_ok=True)
    if not (id_file.exists() and id_file.read_text()):
        id_file.write_text(uuid.uuid4().hex[:12])
    try:
        run = wandb.init(
            project=config.project,
            entity=config.entity,
            name=config.name or folder.resolve().name,
            tags=config.tags,
            id=id_file.read_text(),
            resume=None if config.offline else "allow",
            mode="offline" if config.offline else None,
            dir=folder,
            config=dict(settings),
            reinit="create_new",
            settings=wandb.Settings(console="off"),  # it would wrap the streams that the trainer guards
        )
    except Exception as error:
        raise ConfigError(
            f"Weights & Biases did not start ({error}); run wandb login, or set report.wandb.offline=true"
        ) from None
    # W&B drops lines whose own step goes back, as after a resume, so the trainer's step is a metric.
    run.define_metric("*", step_metric="step")

    def weights_and_biases(step: int, metrics: dict[str, float]) -> None:
        run.log({"step": step, **metrics})

    status = 1
    try:
        yield weights_and_biases
        status = 0
    finally:
        with warning_on_failure("to Weights & Biases"):
            run.finish(status)
