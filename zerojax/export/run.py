"""Exports a run from its checkpoints."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from zerojax.checkpoint import directory
from zerojax.checkpoint.arrays import AVERAGE, MODEL_STATE
from zerojax.checkpoint.manifest import STATE, WEIGHTS
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError, ZerojaxError
from zerojax.export.sources import ASSETS, assets_of, check_not_diverged, open_checkpoint, read_whole
from zerojax.export.target import check_target, write_origin
from zerojax.files import hub
from zerojax.files.paths import local_folder
from zerojax.models.assets import OTHER_TENSORS
from zerojax.models.folder_writer import check_dtype, tensors, unknown_to_transformers, write_folder, write_plain
from zerojax.tasks import BaseTask, Task, saved_kind

_log = logging.getLogger("zerojax")


def export(
    run_dir: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    step: int | None = None,
    dtype: str = "float32",
    overwrite: bool = False,
    ema: bool = False,
    best: bool = False,
) -> int:
    """Writes the model of a trainer's run, by default at its newest checkpoint, and returns that step.

    `run_dir` may also be the folder of the run's checkpoints, or one step's folder. One process does it, a parameter
    at a time. An earlier export of the same run is replaced; any other contents of `out_dir` need `overwrite`.
    With `ema`, it writes the moving average of the weights. With `best`, it takes the checkpoint with the lowest
    held-out loss. The newest checkpoint of a run that has diverged is exported only if `step` names it.
    """
    check_dtype(dtype)
    if best and step is not None:
        raise ConfigError("an export takes either a step or the best checkpoint; leave out --step or --best")
    out = local_folder(out_dir, "the export's folder")
    reader = open_checkpoint(run_dir, step, best=best)
    if step is None and not best and reader.folder != directory.resolve(run_dir):
        check_not_diverged(reader)
    return export_checkpoint(reader, Path(run_dir).expanduser(), out, dtype, overwrite, ema)


def export_checkpoint(
    reader: CheckpointReader, run: Path, out: Path, dtype: str = "float32", overwrite: bool = False, ema: bool = False
) -> int:
    check_target(run, reader.lineage, out, overwrite)
    records = reader.manifest.arrays[WEIGHTS]
    averaged = {path for path in records if ema and AVERAGE + path in reader.manifest.arrays[STATE]}
    if ema and not averaged:
        raise ConfigError(f"{reader.folder} has no moving average, since its run had no ema.decay; leave out --ema")

    def read(path: str) -> np.ndarray:
        item, name = (STATE, AVERAGE + path) if path in averaged else (WEIGHTS if path in records else STATE, path)
        return read_whole(reader, item, name)

    model = None if saved_kind(reader.manifest) == Task.kind else _model_for_transformers(reader)
    with assets_of(reader, run) if model else contextlib.nullcontext(None) as assets, _naming_in_disk_errors(out):
        out.mkdir(parents=True, exist_ok=True)
        write_origin(run, reader.lineage, out)
        if model and assets:
            write_folder(tensors(model, records, read, dtype), assets, out, dtype)
        else:
            names = [name for name in reader.manifest.arrays[STATE] if name.startswith(MODEL_STATE)]
            write_plain(records, read, {name.removeprefix(MODEL_STATE): read(name) for name in names}, out, dtype)
    return reader.manifest.step


def _model_for_transformers(reader: CheckpointReader) -> ModelConfig | None:
    model = ModelConfig.model_validate(reader.manifest.config["model"])
    return model if fits_transformers(model) else None


def fits_transformers(model: ModelConfig) -> bool:
    """Warns if it does not."""
    if unknown := unknown_to_transformers(model):
        _log.warning("transformers has no place for %s, so the export holds the weights by their own paths", unknown)
    return not unknown


@contextlib.contextmanager
def _naming_in_disk_errors(folder: Path) -> Iterator[None]:
    """A failed write names no file, and safetensors and tokenizers do not even raise an `OSError` for one."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ZerojaxError) or not (isinstance(error, OSError) or "os error" in str(error).lower()):
            raise
        raise OSError(f"cannot write in {folder}: {error}") from None


def write_assets(run: Path, task: BaseTask) -> None:
    """Keeps the task's files, such as a tokenizer, with the run, so that an export needs nothing else."""
    for left_by_a_kill in run.glob(".assets-????????"):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    with _naming_in_disk_errors(run), tempfile.TemporaryDirectory(prefix=".assets-", dir=run) as scratch:
        draft, assets = Path(scratch), run / ASSETS
        task.write_assets(draft)
        assets.mkdir(exist_ok=True)
        hub.move_files(draft, assets, [OTHER_TENSORS])
