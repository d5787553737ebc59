"""Exports a run from its checkpoints, and from the files that the trainer leaves for that."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import jax
import numpy as np

from zerojax import hub
from zerojax.checkpoint.manifest import WEIGHTS
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.errors import ConfigError
from zerojax.hosts import Hosts
from zerojax.tasks import Task, saved_task

DTYPES = ("float32", "bfloat16", "float16")

_ASSETS = ".for-export"
_ORIGIN = "zerojax.json"


def export(
    run_dir: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    step: int | None = None,
    dtype: str = "float32",
    overwrite: bool = False,
) -> int:
    """Writes the model of a trainer's run, by default at its newest checkpoint, and returns that step.

    One process does it, a parameter at a time. An earlier export of the same run is replaced; any other
    contents of `out_dir` need `overwrite`.
    """
    run, out = Path(run_dir).expanduser(), Path(out_dir).expanduser()
    if dtype not in DTYPES:
        raise ConfigError(f"an export's dtype should be one of {', '.join(DTYPES)}; got {dtype!r}")
    if not has_assets(run):
        raise ConfigError(f"{run} is not a run of python -m zerojax.train; give the folder that was its run.dir")
    check_target(run, out, overwrite)
    checkpoints = hub.read_json(run / "config.json")["checkpoint"]["dir"] or run / "checkpoints"
    reader = CheckpointReader.open(checkpoints, step, Hosts((jax.process_index(),)), seconds=1)
    records = reader.manifest.arrays[WEIGHTS]

    def read(path: str) -> np.ndarray:
        whole = tuple((0, size) for size in records[path].shape)
        return reader.read({WEIGHTS: {path: {whole: True}}})[WEIGHTS][path][whole]

    out.mkdir(parents=True, exist_ok=True)
    (out / _ORIGIN).write_text(json.dumps({"run": _identity(run), "step": reader.manifest.step}) + "\n")
    saved_task(reader.manifest.config).export(records, read, run / _ASSETS, out, dtype)
    return reader.manifest.step


def check_target(run: Path, out: Path, overwrite: bool = False) -> None:
    if out.resolve() in (run.resolve(), (run / _ASSETS).resolve()) or (out.exists() and not out.is_dir()):
        raise ConfigError(f"cannot export to {out}, which is a file or the run's own folder; name a new folder")
    is_own = (out / _ORIGIN).exists() and hub.read_json(out / _ORIGIN).get("run") == _identity(run)
    if out.exists() and any(out.iterdir()) and not (is_own or overwrite):
        raise ConfigError(f"{out} is not empty; name a new folder, or run python -m zerojax.export with --overwrite")


def _identity(run: Path) -> str:
    """An export is often published, so it does not spell out a path."""
    return hashlib.sha256(os.fsencode(run.resolve())).hexdigest()[:16]


def has_assets(run: Path) -> bool:
    return (run / _ASSETS).is_dir()


def write_assets(run: Path, task: Task) -> None:
    """Keeps the task's files, such as a tokenizer, with the run, so that an export needs nothing else."""
    with tempfile.TemporaryDirectory(prefix=".assets-", dir=run) as scratch:
        draft, assets = Path(scratch), run / _ASSETS
        task.write_assets(draft)
        assets.mkdir(exist_ok=True)
        for stale in {*hub.CONFIGS, *hub.TOKENIZER} - {file.name for file in draft.iterdir()}:
            (assets / stale).unlink(missing_ok=True)
        for file in draft.iterdir():
            file.replace(assets / file.name)
