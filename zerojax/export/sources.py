"""Finds what an export is made from: a checkpoint, and the task's assets, such as its tokenizer."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from zerojax.checkpoint import best_step, directory
from zerojax.checkpoint.manifest import STATE, WEIGHTS
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config import load_config
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.models.assets import ATTACHED
from zerojax.models.engine_export import write_model_assets
from zerojax.params.spec import FROZEN
from zerojax.runtime.hosts import Hosts
from zerojax.tasks import resolve_task

ASSETS = ".for-export"  # in `run.dir`
_RUINED = 2.0**64  # the square of such a weight overflows
_log = logging.getLogger("zerojax")


def open_checkpoint(source: directory.PathLike, step: int | None, *, best: bool = False) -> CheckpointReader:
    """`source` is a run's folder, a folder of checkpoints, or one step's folder."""
    root = directory.resolve(source)
    if (root / directory.MANIFEST).exists() and (named := root.name.partition(".")[0]).isdecimal():
        reader = CheckpointReader(root, directory.open_folder(root), Hosts((jax.process_index(),)))
        if best or step not in (None, reader.manifest.step):
            wanted = "the best" if best else f"step {step}"
            raise ConfigError(f"{source} is the checkpoint of step {named}; give {root.parent} to export {wanted}")
        return reader
    elsewhere = None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        elsewhere = json.loads((root / "config.json").read_bytes())["checkpoint"]["dir"]
    for folder in filter(None, (elsewhere, root / "checkpoints", root)):
        if directory.checkpoint_steps(folder):
            return CheckpointReader.open_alone(folder, find_best(folder) if best else step)
    if elsewhere or (root / ASSETS).exists():
        raise ConfigError(
            f"{elsewhere or root / 'checkpoints'} holds no complete checkpoint of the run in {source}; "
            "if the checkpoints have moved, give their folder"
        )
    raise ConfigError(
        f"{source} is not a run of python -m zerojax.train, and holds no checkpoint; give the run.dir, or the "
        "directory that was saved to"
    )


def find_best(checkpoints: directory.PathLike) -> int:
    if (step := best_step(checkpoints)) is None:
        raise ConfigError(
            f"no checkpoint in {checkpoints} is marked as the best, which takes a finite held-out loss and "
            "checkpoint.keep_best; export the newest instead, or choose one with --step"
        )
    return step


def check_not_diverged(reader: CheckpointReader) -> None:
    """Raises for ruined weights. That takes two signs, since a large weight or one bad batch may mean nothing."""
    manifest = reader.manifest
    trained = (reader.read_whole(WEIGHTS, path) for path, how in manifest.training.items() if how.group != FROZEN)
    has_count = "skipped_in_a_row" in manifest.arrays[STATE]
    skips = int(reader.read_whole(STATE, "skipped_in_a_row")) if has_count else 0
    overflows = manifest.has_blown_up and not all((np.abs(weight) < _RUINED).all() for weight in trained)
    signs = {
        "a weight is huge or not finite": manifest.has_blown_up + overflows,
        "its held-out loss is not finite": manifest.held_out.get("loss", 0) is None,
        f"its last {'step was' if skips == 1 else f'{skips} steps were'} skipped": skips,
    }
    if sum(signs.values()) > 1:
        raise ConfigError(
            f"the run has diverged by step {manifest.step}, so that step is not exported: "
            f"{', and '.join(sign for sign in signs if signs[sign])}; choose a step with "
            f"python -m zerojax.export {reader.folder.parent} OUT_DIR --step N, or go back with run.resume_from"
        )


def as_attachments(run: Path) -> dict[str, bytes]:
    """The assets in a run's folder, for its checkpoints to carry."""
    files = (file for file in (run / ASSETS).rglob("*") if file.is_file())
    return {ATTACHED + file.relative_to(run / ASSETS).as_posix(): file.read_bytes() for file in sorted(files)}


@contextlib.contextmanager
def assets_of(reader: CheckpointReader, run: Path, model: ModelConfig) -> Iterator[Path]:
    """A folder with the checkpoint's assets. If it has none, the run's folder or the config serves."""
    attached = reader.attachments(ATTACHED)
    around = [Path(reader.folder).parents[1]] if reader.folder.parent.name == "checkpoints" else []
    if not attached and (kept := [folder / ASSETS for folder in (run, *around) if (folder / ASSETS).is_dir()]):
        yield kept[0]
        return
    with tempfile.TemporaryDirectory(prefix="zerojax-assets-") as scratch:
        for name, contents in attached.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(contents)
        if not attached:
            _rebuild_assets(reader, model, Path(scratch))
        yield Path(scratch)


def _rebuild_assets(reader: CheckpointReader, model: ModelConfig, folder: Path) -> None:
    if "data" not in reader.manifest.trainer_record:
        write_model_assets(folder, model)
        return
    _log.warning("%s holds no tokenizer, so the one that its config names is used", reader.folder)
    resolve_task(load_config(reader.manifest.config))[1].write_assets(folder)
