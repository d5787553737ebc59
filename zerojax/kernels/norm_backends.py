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

_SMALLEST_FOR_KERNEL = 65536  # elements; XLA fuses smaller shards together, and a kernel costs a launch each

_mosaic_capability: list[float] = []


def choose_kernel(backend: str, mesh: Mesh | AbstractMesh) -> Kernel:
    """The function `(shard, p) -> Σ|shard|ᵖ` for `backend` on the devices of `mesh`."""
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
    # On demand: Pallas takes a while to import, and Triton is optional.
    return importlib.import_module(f"zerojax.kernels.{module}").total


@functools.cache
def _load_for(module: str, capability: float) -> Kernel:
    """jax-triton has to be told the architecture, or it asks this process's first GPU."""
    told = {"compute_capability": round(10 * capability)} if module == "norm_triton" and capability else {}
    return functools.partial(_load(module), **told)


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
    return lambda x, p: kernel(x, p) if x.size >= _SMALLEST_FOR_KERNEL else powers.total(x, p)


@functools.cache
def _proven_gpu_kernel(capability: float) -> Kernel:
    """The first kernel for such GPUs. If this process has one, the kernel must give the right answer on it."""
    for module, oldest_gpu in (("norm_gpu", 9.0), ("norm_triton", 8.0)):
        if capability < oldest_gpu or (module == "norm_gpu" and not _claim_mosaic(capability)):
            continue
        try:
            kernel = _load_for(module, capability)
            if own_compute_capability() == capability:
                # In a thread of its own, which is outside the trace and the mesh that the caller may be in.
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    pool.submit(_try_out, kernel).result()
            return _for_large_shards(kernel)
        except ImportError:
            continue
        except Exception as error:
            warnings.warn(f"zerojax's {module} kernel does not work here and is left out: {error}", stacklevel=2)
    return powers.total


def _claim_mosaic(capability: float) -> bool:
    """Mosaic GPU keeps to the first architecture that a process compiles for, and plans may be for several."""
    if not _mosaic_capability:
        _mosaic_capability.append(own if (own := own_compute_capability()) >= 9.0 else capability)
    return _mosaic_capability == [capability]


def _try_out(kernel: Kernel) -> None:
    x = np.linspace(-1, 2, 5_000_001, dtype=np.float32)
    np.testing.assert_allclose(kernel(jax.device_put(x), 2.0), np.sum(x.astype(np.float64) ** 2), rtol=1e-4)
