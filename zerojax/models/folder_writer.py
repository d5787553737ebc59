"""Writes weights as safetensors: a built-in model's as a folder that transformers loads, and any other's by path."""

import contextlib
import itertools
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zerojax.checkpoint import adapters_file
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.files import hub
from zerojax.models import conventions
from zerojax.models.assets import OTHER_TENSORS
from zerojax.models.tensor_names import locate
from zerojax.models.weight_files import INDEX, ONE_FILE
from zerojax.params.weights import Weights

DTYPES = ("float32", "bfloat16", "float16")

OTHER_PARAMETERS = "zerojax/other_parameters.safetensors"  # in a folder, where no server takes it for a shard

_FILE_BYTES = 2**31
_SHARDS = "model-?????-of-?????.safetensors"
MODEL_FILES = ("config.json", *hub.ADAPTERS, INDEX, ONE_FILE, _SHARDS, OTHER_PARAMETERS, adapters_file.FILE)
_NOTICEABLE = 0.05  # of what the adapters add


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise ConfigError(f"an export's dtype should be one of {', '.join(DTYPES)}; got {dtype!r}")


def unknown_to_transformers(config: ModelConfig) -> str:
    """The keys that are set and for which the model's class in transformers has no place. Usually there are none."""
    return " and ".join(f"model.{key}" for key in ("shared_experts", "routing_bias") if getattr(config, key))


def write_plain(weights: Weights, state: Mapping[str, np.ndarray], out: Path, dtype: str) -> None:
    """Writes the parameters in `dtype` to `model.safetensors`, and the model's other state to `state.safetensors`."""
    merger = _Merger(dtype)
    merged = {path: merger.narrowed(path, *next(weights.parts(path))) for path in weights.own}
    merger.warn()
    with drafting(out) as draft:
        save_file({name: np.array(array, order="C") for name, array in state.items()}, draft / "state.safetensors")
        save_file(merged, draft / ONE_FILE)
        for file in sorted(draft.iterdir(), reverse=True):
            file.replace(out / file.name)


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """A temporary folder in `out`."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as name:
        yield Path(name)


def save_file(arrays: dict[str, np.ndarray], file: Path, metadata: dict[str, str] | None = None) -> None:
    """With an ordinary file's permissions. safetensors makes files that only their owner can read."""
    file.touch()
    mode = file.stat().st_mode
    safetensors.numpy.save_file(arrays, file, metadata)
    file.chmod(mode)


def write_folder(named: Iterator[tuple[str, np.ndarray]], assets: Path, out: Path, dtype: str) -> None:
    """Writes the tensors that `tensors` gives, beside a copy of the files in `assets`.

    It holds one parameter and one file's tensors at a time. `config.json` comes last, so a folder that has
    one is whole. Files of an earlier model in `out` are replaced, and others are left alone.
    """
    settings = hub.read_json(assets / "config.json") | {"dtype": dtype, "torch_dtype": dtype}
    with drafting(out) as draft:
        shutil.copytree(assets, draft, dirs_exist_ok=True)
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        if conventions.is_multimodal(settings):
            named = ((f"language_model.{key}", tensor) for key, tensor in named)
        _write_tensors(itertools.chain(named, _taken_from(draft / OTHER_TENSORS)), draft)
        hub.move_files(draft, out, MODEL_FILES)


def _taken_from(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors in `file`, if it exists, which is then deleted."""
    if file.exists():
        with safetensors.safe_open(file, "numpy") as opened:
            yield from ((key, opened.get_tensor(key)) for key in opened.keys())  # noqa: SIM118
        file.unlink()


def tensors(
    config: ModelConfig, paths: Iterable[str], weights: Weights, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """The parameters at `paths` by their names in transformers, with adapters merged."""
    merger = _Merger(dtype)
    for path in paths:
        if path != (location := locate(path, config)).paths[0]:
            continue
        shares = (weights.parts(share, len(location.stack)) for share in location.paths)
        for name, *parts in zip(location.names, *shares, strict=True):
            weight = np.concatenate([merger.narrowed(path, *part) for part in parts], -1)
            yield name, np.ascontiguousarray(weight.T if location.is_transposed else weight)
    merger.warn()


def narrowed(weight: np.ndarray, dtype: str, path: str) -> np.ndarray:
    if dtype == "float16" and np.abs(weight).max(initial=0) > np.finfo(np.float16).max:
        raise ConfigError(f"{path} has values beyond float16's range; export as bfloat16 or float32")
    return np.array(weight, jnp.dtype(dtype), order="C")


class _Merger:
    """Adds adapters to their weights, and measures what rounding to `dtype` does to the result."""

    def __init__(self, dtype: str) -> None:
        self._dtype, self._changes, self._errors = dtype, 0.0, 0.0  # sums of squares

    def narrowed(self, path: str, weight: np.ndarray, change: np.ndarray | None) -> np.ndarray:
        merged = weight if change is None else weight + change
        result = narrowed(merged, self._dtype, path)
        if change is not None and self._dtype != "float32":
            self._changes += float(np.linalg.norm(change)) ** 2
            self._errors += float(np.linalg.norm(result.astype(np.float32) - merged)) ** 2
        return result

    def warn(self) -> None:
        if self._changes and (share := (self._errors / self._changes) ** 0.5) > _NOTICEABLE:
            warnings.warn(
                f"rounding the merged weights to {self._dtype} loses part of the fine-tune: the error is {share:.0%} "
                "of what the LoRA adapters add. To keep all of it, export in float32, or export the adapters alone "
                "with --adapters",
                stacklevel=1,
            )


def _write_tensors(named: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    files: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / str(len(files)), {"format": "pt"})
        files.append(list(held))
        held.clear()

    for name, tensor in named:
        if held and tensor.nbytes + sum(other.nbytes for other in held.values()) > _FILE_BYTES:
            flush()
        held[name] = tensor
        total += tensor.nbytes
    flush()
    where: dict[str, str] = {}
    for number, names in enumerate(files):
        file = f"model-{number + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else ONE_FILE
        (folder / str(number)).rename(folder / file)
        where |= dict.fromkeys(names, file)
    if len(files) > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": where}, indent=2))
