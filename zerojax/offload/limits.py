"""JAX's limit on the pinned host memory of GPUs, which it reads from the environment as it starts."""

import os
import sys

from zerojax.config.schema import ZeroConfig
from zerojax.errors import ConfigError
from zerojax.runtime.compat import backend_has_started
from zerojax.sharding.memory import number_from_environment

PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_GIB = 2**30


def pinned_limit() -> int:
    """The most bytes of host memory that JAX pins for GPUs."""
    return int(number_from_environment(PINNED_LIMIT, 64) * _GIB)


def lift_pinned_limit(config: ZeroConfig, *, offloads_layers: bool = False) -> None:
    """For offload, lets JAX pin all of the host's memory, unless the user has set a limit or JAX has read it already.

    JAX pins only what is used.
    """
    offloads = config.offload_optimizer or config.offload_params or offloads_layers
    if offloads and sys.platform == "linux" and not backend_has_started():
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
