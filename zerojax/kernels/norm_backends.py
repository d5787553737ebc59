"""Chooses the kernel that reduces one device's shard for the norm."""

import dataclasses
import importlib
import typing
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from zerojax.config.schema import NormBackend
from zerojax.errors import ConfigError
from zerojax.kernels import powers
from zerojax.kernels.gpus import compute_capability, own_compute_capability
from zerojax.kernels.selection import is_interpreted, kernel_platform, permits
from zerojax.kernels.trials import Sample, Trial, shortened
from zerojax.sharding.mesh import platform_of

Kernel = Callable[[jax.Array, float], jax.Array]

_MIN_KERNEL_SIZE = 65536  # elements; XLA fuses smaller shards together, and a kernel costs a launch each
_GPU_SAMPLE = 5_000_001  # elements: more tiles than a GPU's kernel has blocks, and a part of one
_NAMES = {"norm_tpu": "Pallas norm", "norm_gpu": "Mosaic norm", "norm_triton": "Triton norm"}

_mosaic_capability: list[float] = []


def choose_kernel(backend: str, mesh: Mesh | AbstractMesh) -> Kernel:
    """Returns the function `(shard, p) -> Σ|shard|ᵖ` for `backend` on the devices of `mesh`."""
    if backend not in typing.get_args(NormBackend):
        raise ConfigError(f"unknown norm backend {backend!r}; use one of {', '.join(typing.get_args(NormBackend))}")
    if backend == "triton" and (lack := lack_of_triton()):
        raise ConfigError(
            f"the triton norm backend needs jax-triton ({lack}); install zerojax's triton extra "
            "on Python 3.12 or later, or use the backend 'auto'"
        )
    if backend == "triton" and (platform := platform_of(mesh)) != "gpu":
        raise ConfigError(f"the triton norm backend needs an NVIDIA GPU, not a {platform}; use the backend 'auto'")
    return powers.total if backend == "xla" else _FirstProven(backend, mesh.abstract_mesh, compute_capability(mesh))


@dataclasses.dataclass(frozen=True)
class _FirstProven:
    """Reduces a shard with the first of a backend's kernels that passes its trial, or else with XLA."""

    backend: str
    mesh: AbstractMesh
    capability: float

    def __call__(self, x: jax.Array, p: float) -> jax.Array:
        if self.backend != "auto" or x.size >= _MIN_KERNEL_SIZE:
            for module, settings in self._kernels():
                trial = norm_trial(module, x.shape, x.dtype, p, **settings)
                if permits(trial, self.mesh):
                    return trial.total(x)
        return powers.total(x, p)

    def _kernels(self) -> Iterator[tuple[str, dict[str, Any]]]:
        platform, is_auto = kernel_platform(self.mesh), self.backend == "auto"
        if platform == "tpu" or (platform == "cpu" and self.backend == "pallas"):
            yield "norm_tpu", {"interpret": is_interpreted() or platform == "cpu"}
        elif self.backend == "pallas" or (is_auto and self.capability >= 9.0 and _claim_mosaic(self.capability)):
            yield "norm_gpu", {}
        if self.backend == "triton" or (is_auto and self.capability >= 8.0 and not lack_of_triton()):
            # Unless it is given a capability, jax-triton uses that of the first local GPU.
            yield "norm_triton", {"compute_capability": round(10 * self.capability) or None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormTrial(Trial):
    module: str
    settings: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...]
    p: float

    cost = "which also reads each array once, so that a step is hardly slower"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        yield ((2 * random.random(self.shape, np.float32) - 1).astype(self.dtype),)

    def total(self, x: jax.Array) -> jax.Array:
        return _load(self.module).total(x, p=self.p, **dict(self.settings))

    def kernel(self, *arguments: Any) -> jax.Array:
        return powers.as_float(self.total(*arguments), self.p)

    def plain(self, *arguments: Any) -> jax.Array:
        return powers.as_float(powers.total(arguments[0], self.p), self.p)

    def tolerance(self, platform: str) -> float:
        return 1e-4  # every dtype is summed in float32


def norm_trial(module: str, shape: tuple[int, ...], dtype: np.dtype, p: float, **settings: Any) -> NormTrial:
    """The trial of the kernel in `module` for shards of this shape."""
    shape = tuple(map(shortened, *_load(module).tiling(shape))) if module == "norm_tpu" else (_GPU_SAMPLE,)
    return NormTrial(name=_NAMES[module], dtype=dtype, module=module, settings=(*settings.items(),), shape=shape, p=p)


def _load(module: str) -> Any:
    # The import is lazy because Pallas is slow to import and Triton is optional.
    return importlib.import_module(f"zerojax.kernels.{module}")


def lack_of_triton() -> str | None:
    try:
        _load("norm_triton")
    except ImportError as error:
        return str(error)
    return None


def _claim_mosaic(capability: float) -> bool:
    """Whether Mosaic GPU can compile for `capability`.

    Mosaic GPU keeps the first architecture that a process compiles for, but the planner may compile for several.
    """
    if not _mosaic_capability:
        _mosaic_capability.append(local if (local := own_compute_capability()) >= 9.0 else capability)
    return _mosaic_capability == [capability]
