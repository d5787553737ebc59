"""The names that other people's code gives to the axes of a mesh."""

from typing import Any

from jax.sharding import PartitionSpec

ROW_NAMES = frozenset(["data", "batch", "dp", "fsdp", "replica", "devices"])
TENSOR_NAMES = frozenset(["tensor", "model", "tp", "mp", "mdl"])


def names_by_dim(spec: PartitionSpec) -> list[tuple[Any, ...]]:
    """The axes that each entry of `spec` names."""
    entries = (None if entry is PartitionSpec.UNCONSTRAINED else entry for entry in spec.partitions)
    return [() if entry is None else as_names(entry) for entry in entries]


def names_in(spec: PartitionSpec) -> set[Any]:
    return set().union(*names_by_dim(spec), spec.unreduced, spec.reduced)


def as_names(names: Any) -> tuple[Any, ...]:
    """JAX takes one name wherever it takes several."""
    return tuple(names) if isinstance(names, tuple | list) else (names,)
