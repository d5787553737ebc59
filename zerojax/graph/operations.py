"""Lets one of zerojax's own functions appear in a graph as a single operation."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from zerojax.runtime.compat import is_tracing

PREFIX = "zerojax_"
ATTENTION, EXPERTS = f"{PREFIX}attention", f"{PREFIX}experts"

T = TypeVar("T")


def as_operation(name: str, function: Callable[..., T]) -> Callable[..., T]:
    """`function` of arrays. A graph that is traced from its caller has one operation of this `name` for each call."""

    def named(*arrays: Any) -> T:
        return function(*arrays)

    named.__name__ = name
    return jax.jit(named) if is_tracing() else function
