"""Exports a run from its checkpoints, and from the files that the trainer leaves for that."""

import hashlib
import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

from zerojax import hub
from zerojax.checkpoint.manifest import WEIGHTS
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config import Config
from zerojax.config.schema import ModelConfig
from zerojax.data.documents import DocumentReader
from zerojax.errors import ConfigError
from zerojax.hosts import Hosts
from zerojax.models import conventions
from zerojax.models.exporting import DTYPES, write_model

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
    write_model(ModelConfig.model_validate(reader.manifest.config["model"]), records, read, run / _ASSETS, out, dtype)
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


def write_assets(run: Path, config: Config, reader: DocumentReader) -> None:
    """Keeps the model's `config.json` and tokenizer with the run, so that an export needs nothing else."""
    tokenizer = reader.tokenizer
    with tempfile.TemporaryDirectory(prefix=".assets-", dir=run) as scratch:
        draft = Path(scratch)
        tokenizer.save(draft)
        if config.data.chat_template and reader.template:
            (draft / "chat_template.jinja").write_text(reader.template, "utf-8")
        settings = conventions.to_hugging_face(config.model, config.data.sequence_length)
        if config.model.pretrained:
            source = hub.fetch(config.model.pretrained, hub.CONFIGS)
            settings = hub.read_json(source / "config.json")
            if config.data.sequence_length > (settings.get("max_position_embeddings") or math.inf):
                settings["max_position_embeddings"] = config.data.sequence_length
            if (source / "generation_config.json").exists() and not config.data.tokenizer:
                shutil.copyfile(source / "generation_config.json", draft / "generation_config.json")
        if config.data.tokenizer or not config.model.pretrained:
            settings |= {"bos_token_id": next(iter(tokenizer.first), None), "eos_token_id": tokenizer.eos}
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        (run / _ASSETS).mkdir(exist_ok=True)
        for name in {*hub.CONFIGS, *hub.TOKENIZER} - {file.name for file in draft.iterdir()}:
            (run / _ASSETS / name).unlink(missing_ok=True)
        for file in draft.iterdir():
            file.replace(run / _ASSETS / file.name)
