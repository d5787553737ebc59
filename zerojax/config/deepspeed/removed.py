"""Keys that DeepSpeed itself has removed. A config that has one relies on behaviour that no longer exists."""

from collections.abc import Mapping
from typing import Any

from zerojax.errors import ConfigError, format_problems

_TOP_LEVEL = (
    "graph_harvesting",
    "sparse_attention",
    "nebula",
    "compression_training",
    "amp",
    "quantize_training",
    "sparse_gradients",
    "eigenvalue",
    "elasticity",
    "curriculum_learning",
    "progressive_layer_drop",
)
_IN_ZERO = ("mics_shard_size", "mics_hierarchical_params_gather", "zeropp_loco_param")
_REMOVED = (*_TOP_LEVEL, *(f"{zero}.{key}" for zero in ("zero_optimization", "zero") for key in _IN_ZERO))


def refuse_removed_keys(layers: list[tuple[str, Mapping[str, Any]]]) -> None:
    """Raises if any of the `(origin, mapping)` layers has a removed key, whatever its value."""
    found = {
        f"{origin}: '{removed}' was removed from DeepSpeed and zerojax does not have it; delete the key": None
        for origin, layer in layers
        for parts in (key.split(".") for key in _two_levels(layer))
        for removed in (parts[0], ".".join(parts[:2]))
        if removed in _REMOVED
    }
    if found:
        raise ConfigError(format_problems(found))


def _two_levels(layer: Mapping[str, Any]) -> list[str]:
    nested = [f"{key}.{inner}" for key, value in layer.items() if isinstance(value, Mapping) for inner in value]
    return [*map(str, layer), *nested]
