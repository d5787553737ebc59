"""Exports a run from its checkpoints."""

import contextlib
import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zerojax.checkpoint import directory
from zerojax.checkpoint.arrays import MODEL_STATE
from zerojax.checkpoint.forms import saved_weights
from zerojax.checkpoint.manifest import STATE, Manifest
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError, ZerojaxError
from zerojax.export.sources import ASSETS, assets_of, check_not_diverged, open_checkpoint
from zerojax.export.target import check_target, write_origin
from zerojax.files import hub
from zerojax.files.paths import local_folder
from zerojax.models import adapters_writer
from zerojax.models.assets import OTHER_TENSORS
from zerojax.models.folder_writer import check_dtype, tensors, unknown_to_transformers, write_folder, write_plain
from zerojax.models.llama import parameter_shapes
from zerojax.params.weights import Weights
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
    adapters: bool = False,
) -> int:
    """Writes the model of a trainer's run, by default at its newest checkpoint, and returns that step.

    `run_dir` may also be any folder of checkpoints, or one step's folder. One process does it, a parameter at a time.
    An earlier export of the same run is replaced; any other contents of `out_dir` need `overwrite`. With `adapters`,
    it writes only what LoRA has trained.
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
    return export_checkpoint(
        reader, Path(run_dir).expanduser(), out, dtype, overwrite=overwrite, ema=ema, adapters=adapters
    )


def export_checkpoint(
    reader: CheckpointReader,
    run: Path,
    out: Path,
    dtype: str = "float32",
    *,
    overwrite: bool = False,
    ema: bool = False,
    adapters: bool = False,
) -> int:
    check_target(run, reader.lineage, out, overwrite)
    weights, step = saved_weights(reader, ema=ema), reader.manifest.step
    if adapters:
        adapters_writer.check_has_adapters(weights)
    built_in = _built_in_model(reader.manifest, weights)
    model = built_in if built_in and fits_transformers(built_in) else None
    for_peft = adapters_writer.for_peft(model, weights, dtype) if model and adapters else None
    with assets_of(reader, run, model) if model else contextlib.nullcontext() as assets, _naming_in_disk_errors(out):
        out.mkdir(parents=True, exist_ok=True)
        write_origin(run, reader.lineage, out)
        if for_peft and assets:
            adapters_writer.write_peft(*for_peft, assets, out)
        elif model and assets:
            write_folder(tensors(model, weights.own, weights, dtype), assets, out, dtype)
        elif adapters:
            adapters_writer.write_by_path(adapters_writer.by_path(weights, dtype), weights, step, out)
        else:
            names = [name for name in reader.manifest.arrays[STATE] if name.startswith(MODEL_STATE)]
            state = {name.removeprefix(MODEL_STATE): reader.read_whole(STATE, name) for name in names}
            write_plain(dataclasses.replace(weights, adapters={}) if built_in else weights, state, out, dtype)
    return step


def _built_in_model(manifest: Manifest, weights: Weights) -> ModelConfig | None:
    """Its config, if the checkpoint has just that model's parameters."""
    if saved_kind(manifest) == Task.kind:
        return None
    model = ModelConfig.model_validate(manifest.architecture or manifest.config.get("model"))
    return (
        model
        if model.is_translated or parameter_shapes(model) == {path: weights.shapes[path] for path in weights.own}
        else None
    )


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
