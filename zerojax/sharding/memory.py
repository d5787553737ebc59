"""How much of a device's memory JAX can use, and how much of that a step may take."""

import os

import jax
from jax.sharding import Mesh

from zerojax.errors import ConfigError

GPU_SHARE = "XLA_CLIENT_MEM_FRACTION"
_STEP_SHARE = 0.95  # the rest is for batches that wait, and for gaps between the allocator's blocks


def device_capacity(mesh: Mesh) -> int | None:
    """The bytes that JAX can use on one of this process's devices. CPUs state no limit."""
    try:
        return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    except (IndexError, jax.errors.JaxRuntimeError):  # devices that only a compiler knows
        return None


def step_limit(limit_gib: float | None, capacity: int | None) -> int | None:
    """The bytes that a step is to take at most on a device."""
    if limit_gib is None:
        return capacity and int(_STEP_SHARE * capacity)
    return int(min(limit_gib * 2**30, capacity or 2**60))


def gpu_share() -> float:
    """The share of a GPU's memory that JAX reserves."""
    variable = GPU_SHARE if os.environ.get(GPU_SHARE) else "XLA_PYTHON_CLIENT_MEM_FRACTION"  # its older name
    if not 0 < (share := number_from_environment(variable, 0.75)) <= 1:
        raise ConfigError(f"{variable} should be a number between 0 and 1, such as 0.9; got {share:g}")
    return share


def number_from_environment(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise ConfigError(f"{variable} should be a number; got {os.environ[variable]!r}") from None
