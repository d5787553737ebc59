"""The share of a GPU's memory that JAX reserves, which it reads from the environment."""

import os

from zerojax.errors import ConfigError

GPU_SHARE = "XLA_CLIENT_MEM_FRACTION"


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
