"""Writes weights as safetensors: a built-in model's as a folder that transformers loads, and any other's by path."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.files import hub
from zerojax.models import conventions, lora
from zerojax.models.assets import OTHER_TENSORS
from zerojax.models.tensor_names import locate
from zerojax.models.weight_files import INDEX, ONE_FILE

DTYPES = ("float32", "bfloat16", "float16")

OTHER_PARAMETERS = "zerojax/other_parameters.safetensors"  # in a folder, where no server takes it for a shard

_FILE_BYTES = 2**31
_SHARDS = "model-?????-of-?????.safetensors"


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise ConfigError(f"an export's dtype should be one of {', '.join(DTYPES)}; got {dtype!r}")


def unknown_to_transformers(config: ModelConfig) -> str:
    """The keys that are set and for which the model's class in transformers has no place. Usually there are none."""
    return " and ".join(f"model.{key}" for key in ("shared_experts", "routing_bias") if getattr(config, key))


def write_plain(
    paths: Iterable[str], read: Callable[[str], np.ndarray], state: Mapping[str, np.ndarray], out: Path, dtype: str
) -> None:
    """Writes the parameters in `dtype` to `model.safetensors`, and the model's other state to `state.safetensors`."""
    files = {
        "state.safetensors": {name: np.array(array, order="C") for name, array in state.items()},
        ONE_FILE: {path: _narrowed(read(path), dtype, path) for path in paths},
    }
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as draft:
        (ordinary := Path(draft, "mode")).touch()  # safetensors makes files that only their owner can read
        for name, arrays in files.items():
            safetensors.numpy.save_file(arrays, Path(draft, name))
            shutil.copymode(ordinary, Path(draft, name))
        for name in files:
            Path(draft, name).replace(out / name)


def write_folder(named: Iterator[tuple[str, np.ndarray]], assets: Path, out: Path, dtype: str) -> None:
    """Writes the tensors that `tensors` gives, beside a copy of the files in `assets`.

    It holds one parameter and one file's tensors at a time. `config.json` comes last, so a folder that has
    one is whole. Files of an earlier model in `out` are replaced, and others are left alone.
    """
    settings = hub.read_json(assets / "config.json") | {"dtype": dtype, "torch_dtype": dtype}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as name:
        draft = Path(name)
        shutil.copytree(assets, draft, dirs_exist_ok=True)
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        if conventions.is_multimodal(settings):
            named = ((f"language_model.{key}", tensor) for key, tensor in named)
        _write_tensors(itertools.chain(named, _taken_from(draft / OTHER_TENSORS)), draft)
        for file in draft.rglob("*.safetensors"):
            shutil.copymode(draft / "config.json", file)  # safetensors makes files that only their owner can read
        hub.move_files(draft, out, ["config.json", INDEX, ONE_FILE, _SHARDS, OTHER_PARAMETERS])


def _taken_from(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors in `file`, if it exists, which is then deleted."""
    if file.exists():
        with safetensors.safe_open(file, "numpy") as opened:
            yield from ((key, opened.get_tensor(key)) for key in opened.keys())  # noqa: SIM118
        file.unlink()


def tensors(
    config: ModelConfig, paths: Iterable[str], read: Callable[[str], np.ndarray], dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """The parameters at `paths` by their names in transformers, with adapters merged."""
    for path in paths:
        if lora.is_adapter(path) or path != (location := locate(path, config)).paths[0]:
            continue
        shares = [lora.merged(read, share, config.lora) for share in location.paths]
        weight = np.concatenate(shares, -1) if len(shares) > 1 else shares[0]
        for name, part in zip(location.names, weight.reshape(-1, *weight.shape[len(location.stack) :]), strict=True):
            yield name, _narrowed(part.T if location.is_transposed else part, dtype, path)


def _narrowed(weight: np.ndarray, dtype: str, path: str) -> np.ndarray:
    if dtype == "float16" and np.abs(weight).max(initial=0) > np.finfo(np.float16).max:
        raise ConfigError(f"{path} has values beyond float16's range; export as bfloat16 or float32")
    return np.array(weight, jnp.dtype(dtype), order="C")


def _write_tensors(named: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    files: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        safetensors.numpy.save_file(held, folder / str(len(files)), metadata={"format": "pt"})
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
