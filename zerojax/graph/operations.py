"""Lets one of zerojax's own functions appear in a graph as a single operation."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from zerojax.runtime.compat import is_tracing

PREFIX = "zerojax_"
ATTENTION, EXPERTS = f"{PREFIX}attention", f"{PREFIX}experts"
ROW_SUM, REFERENCE = f"{PREFIX}row_sum", f"{PREFIX}reference"
SUMMED_TILES = f"{PREFIX}summed_tiles"  # the scope of a scan

T = TypeVar("T")


def as_operation(name: str, function: Callable[..., T]) -> Callable[..., T]:
    """`function` of arrays. A graph that is traced from its caller has one operation of this `name` for each call."""

    def named(*arrays: Any) -> T:
        return function(*arrays)

    named.__name__ = name
    return jax.jit(named) if is_tracing() else function


def as_sum_over_rows(total: jax.Array, *by_rows: jax.Array) -> jax.Array:
    """`total`, declared to be a sum of terms that each read one row of these arrays, however it was computed."""
    return as_operation(ROW_SUM, lambda total, *_: total)(total, *map(jax.lax.stop_gradient, by_rows))


def as_reference(model: T) -> T:
    """A copy that has the weights which the run began with, and no adapters. Its loss must have `has_reference`."""

    def mark(leaf: Any) -> Any:
        is_weight = isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
        return as_operation(REFERENCE, jax.lax.stop_gradient)(leaf) if is_weight else leaf

    return jax.tree.map(mark, model)


def costly_name(label: str, flops_per_element: float) -> str:
    """A `checkpoint_name` for a kernel's results, from which `layers.remat: auto` learns what keeping them saves."""
    return f"{PREFIX}{label}:{flops_per_element:.0f}"


def read_costly_name(name: Any) -> tuple[str, int] | None:
    label, _, flops = str(name).partition(":")
    return (label.removeprefix(PREFIX), int(flops)) if label.startswith(PREFIX) and flops else None
