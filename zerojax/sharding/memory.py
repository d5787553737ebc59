"""The limits that JAX puts on a GPU's memory and on pinned host memory. It reads both from the environment."""

import os
import sys

from zerojax.compat import backend_has_started
from zerojax.config.schema import ZeroConfig
from zerojax.errors import ConfigError

PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
GPU_SHARE = "XLA_CLIENT_MEM_FRACTION"

_GIB = 2**30


def gpu_share() -> float:
    """The share of a GPU's memory that JAX reserves."""
    variable = GPU_SHARE if os.environ.get(GPU_SHARE) else "XLA_PYTHON_CLIENT_MEM_FRACTION"  # its older name
    if not 0 < (share := _number(variable, 0.75)) <= 1:
        raise ConfigError(f"{variable} should be a number between 0 and 1, such as 0.9; got {share:g}")
    return share


def pinned_limit() -> int:
    """The most bytes of host memory that JAX pins for GPUs."""
    return int(_number(PINNED_LIMIT, 64) * _GIB)


def lift_pinned_limit(config: ZeroConfig) -> None:
    """For offload, lets JAX pin all of the host's memory, unless the user has set a limit or JAX has read it already.

    JAX pins only what is used.
    """
    if (config.offload_optimizer or config.offload_params) and sys.platform == "linux" and not backend_has_started():
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        os.environ.setdefault(PINNED_LIMIT, str(max(64, memory // _GIB)))


def pinned_advice(size: int) -> str:
    """The setting under which `size` bytes can be pinned, with room for the allocator's rounding and for transfers."""
    return f"{PINNED_LIMIT}={2 * size // _GIB}"


def check_pinned_limit(size: int) -> None:
    """Raises unless JAX can pin `size` bytes for a GPU."""
    if size > pinned_limit():
        raise ConfigError(
            f"offload needs {size / _GIB:.1f} GiB of pinned host memory for each GPU, and JAX stops at "
            f"{pinned_limit() // _GIB}; set {pinned_advice(size)} in the environment before JAX starts"
        )


def _number(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise ConfigError(f"{variable} should be a number; got {os.environ[variable]!r}") from None
