"""Exports a model that zerojax knows only as arrays by path."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zerojax.checkpoint.arrays import MODEL_STATE
from zerojax.checkpoint.manifest import STATE, WEIGHTS, Manifest
from zerojax.errors import ConfigError


def write_tensors(manifest: Manifest, read: Callable[[str], np.ndarray], out: Path, dtype: str) -> None:
    """Writes the parameters in `dtype` to `model.safetensors`, and the model's other state to `state.safetensors`."""

    def parameter(path: str) -> np.ndarray:
        weight = read(path)
        if dtype == "float16" and np.abs(weight).max(initial=0) > np.finfo(np.float16).max:
            raise ConfigError(f"{path} has values beyond float16's range; export as bfloat16 or float32")
        return np.array(weight, jnp.dtype(dtype), order="C")

    names = [name for name in manifest.arrays[STATE] if name.startswith(MODEL_STATE)]
    files = {
        "state.safetensors": {name.removeprefix(MODEL_STATE): np.array(read(name), order="C") for name in names},
        "model.safetensors": {path: parameter(path) for path in manifest.arrays[WEIGHTS]},
    }
    with tempfile.TemporaryDirectory(prefix=".export-", dir=out) as draft:
        (ordinary := Path(draft, "mode")).touch()  # safetensors makes files that only their owner can read
        for name, tensors in files.items():
            safetensors.numpy.save_file(tensors, Path(draft, name))
            shutil.copymode(ordinary, Path(draft, name))
        for name in files:
            Path(draft, name).replace(out / name)
