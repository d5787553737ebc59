"""Chooses the kernel that reduces one device's shard for the norm."""

import concurrent.futures
import functools
import importlib
import typing
import warnings
from collections.abc import Callable

import jax
import numpy as np

from zerojax.config.schema import NormBackend
from zerojax.errors import ConfigError
from zerojax.kernels import powers
from zerojax.kernels.gpus import compute_capability

Kernel = Callable[[jax.Array, float], jax.Array]

_SMALLEST_FOR_KERNEL = 65536  # elements; XLA fuses smaller shards together, and a kernel costs a launch each


def choose_kernel(backend: str, platform: str) -> Kernel:
    """The function `(shard, p) -> Σ|shard|ᵖ` for `backend` on `platform`."""
    if backend not in typing.get_args(NormBackend):
        raise ConfigError(f"unknown norm backend {backend!r}; use one of {', '.join(typing.get_args(NormBackend))}")
    if backend == "pallas":
        return _pallas
    if backend == "triton":
        return _triton(platform)
    if backend == "auto" and platform == "tpu":
        return _for_large_shards(_load("norm_tpu"))
    if backend == "auto" and platform == "gpu":
        return _proven_gpu_kernel()
    return powers.total


def _load(module: str) -> Callable[..., jax.Array]:
    # On demand: Pallas takes a while to import, and Triton is optional.
    return importlib.import_module(f"zerojax.kernels.{module}").total


def _pallas(x: jax.Array, p: float) -> jax.Array:
    on_tpu, on_gpu = (functools.partial(_load(module), p=p) for module in ("norm_tpu", "norm_gpu"))
    return jax.lax.platform_dependent(x, tpu=on_tpu, cuda=on_gpu, default=functools.partial(on_tpu, interpret=True))


def _triton(platform: str) -> Kernel:
    try:
        kernel = _load("norm_triton")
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
def _proven_gpu_kernel() -> Kernel:
    """The first kernel that gives the right answer on this GPU, with this driver and these libraries."""
    for module, oldest_gpu in (("norm_gpu", 9.0), ("norm_triton", 8.0)):
        if compute_capability() < oldest_gpu:
            continue
        try:
            kernel = _load(module)
            # In a thread of its own, which is outside the trace and the mesh that the caller may be in.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                pool.submit(_try_out, kernel).result()
            return _for_large_shards(kernel)
        except ImportError:
            continue
        except Exception as error:
            warnings.warn(f"zerojax's {module} kernel does not work here and is left out: {error}", stacklevel=2)
    return powers.total


def _try_out(kernel: Kernel) -> None:
    x = np.linspace(-1, 2, 5_000_001, dtype=np.float32)
    np.testing.assert_allclose(kernel(jax.device_put(x), 2.0), np.sum(x.astype(np.float64) ** 2), rtol=1e-4)
