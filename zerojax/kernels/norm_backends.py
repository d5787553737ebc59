"""Chooses the kernel that reduces one device's shard for the norm."""

import concurrent.futures
import functools
import importlib
import typing
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from zerojax.config.schema import NormBackend
from zerojax.errors import ConfigError
from zerojax.kernels import powers
from zerojax.kernels.gpus import compute_capability, own_compute_capability
from zerojax.sharding.mesh import platform_of

Kernel = Callable[[jax.Array, float], jax.Array]

_MIN_KERNEL_SIZE = 65536  # elements; XLA fuses smaller shards together, and a kernel costs a launch each

_mosaic_capability: list[float] = []


def choose_kernel(backend: str, mesh: Mesh | AbstractMesh) -> Kernel:
    """Returns the function `(shard, p) -> Σ|shard|ᵖ` for `backend` on the devices of `mesh`."""
    platform = platform_of(mesh)
    if backend not in typing.get_args(NormBackend):
        raise ConfigError(f"unknown norm backend {backend!r}; use one of {', '.join(typing.get_args(NormBackend))}")
    if backend == "pallas":
        return _pallas
    if backend == "triton":
        return _triton(platform, compute_capability(mesh))
    if backend == "auto" and platform == "tpu":
        return _for_large_shards(_load("norm_tpu"))
    if backend == "auto" and platform == "gpu":
        return _proven_gpu_kernel(compute_capability(mesh))
    return powers.total


def _load(module: str) -> Callable[..., jax.Array]:
    # The import is lazy because Pallas is slow to import and Triton is optional.
    return importlib.import_module(f"zerojax.kernels.{module}").total


@functools.cache
def _load_for(module: str, capability: float) -> Kernel:
    """Loads a kernel for a GPU architecture. Unless it is given one, jax-triton uses that of the first local GPU."""
    options = {"compute_capability": round(10 * capability)} if module == "norm_triton" and capability else {}
    return functools.partial(_load(module), **options)


def _pallas(x: jax.Array, p: float) -> jax.Array:
    on_tpu, on_gpu = (functools.partial(_load(module), p=p) for module in ("norm_tpu", "norm_gpu"))
    return jax.lax.platform_dependent(x, tpu=on_tpu, cuda=on_gpu, default=functools.partial(on_tpu, interpret=True))


def _triton(platform: str, capability: float) -> Kernel:
    try:
        kernel = _load_for("norm_triton", capability)
    except ImportError as error:
        raise ConfigError(
            f"the triton norm backend needs jax-triton ({error}); install zerojax's triton extra "
            "on Python 3.12 or later, or use the backend 'auto'"
        ) from None
    if platform != "gpu":
        raise ConfigError(f"the triton norm backend needs an NVIDIA GPU, not a {platform}; use the backend 'auto'")
    return kernel


@functools.cache
def _for_large_shards(kernel: Kernel) -> Kernel:
    return lambda x, p: kernel(x, p) if x.size >= _MIN_KERNEL_SIZE else powers.total(x, p)


@functools.cache
def _proven_gpu_kernel(capability: float) -> Kernel:
    """Returns the first kernel that supports such GPUs. If this process has such a GPU, the kernel is tested on it."""
    for module, oldest_gpu in (("norm_gpu", 9.0), ("norm_triton", 8.0)):
        if capability < oldest_gpu or (module == "norm_gpu" and not _claim_mosaic(capability)):
            continue
        try:
            kernel = _load_for(module, capability)
            if own_compute_capability() == capability:
                # A new thread escapes any trace or mesh context that the caller is in.
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    pool.submit(_check_kernel, kernel).result()
            return _for_large_shards(kernel)
        except ImportError:
            continue
        except Exception as error:
            warnings.warn(f"zerojax's {module} kernel does not work here and is left out: {error}", stacklevel=2)
    return powers.total


def _claim_mosaic(capability: float) -> bool:
    """Whether Mosaic GPU can compile for `capability`.

    Mosaic GPU keeps the first architecture that a process compiles for, but the planner may compile for several.
    """
    if not _mosaic_capability:
        _mosaic_capability.append(own if (own := own_compute_capability()) >= 9.0 else capability)
    return _mosaic_capability == [capability]


def _check_kernel(kernel: Kernel) -> None:
    x = np.linspace(-1, 2, 5_000_001, dtype=np.float32)
    np.testing.assert_allclose(kernel(jax.device_put(x), 2.0), np.sum(x.astype(np.float64) ** 2), rtol=1e-4)
