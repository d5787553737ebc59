"""Loops whose length is known only as they run, labelled so that `zerojax.plan` can still count their work."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")

RARE_BRANCH = "rare_branch"
"""A `jax.named_scope` for a branch of a conditional that ordinary batches never take. A plan leaves its time out."""


def loop(trips: jax.Array, expected_trips: float, body: Callable[[jax.Array, T], T], carry: T) -> T:
    """`fori_loop` from 0 to `trips`. `expected_trips` is its mean length on the busiest device."""
    with jax.named_scope(f"trips_{expected_trips:.6f}"):
        return jax.lax.fori_loop(0, trips, body, carry)


def run_if(
    condition: jax.Array, function: Callable[[Any, T], T], inputs: Any, carry: T, *, probability: float = 1.0
) -> T:
    """`function(inputs, carry)` if `condition` holds, and otherwise `carry`.

    It is a loop of one trip or none, since XLA updates a loop's arrays in place but copies those that pass through a
    `cond`. XLA also hoists whatever does not change out of a loop, where it would run unconditionally, so the
    `inputs` are tied to the counter.
    """

    def body(counter: jax.Array, carry: T) -> T:
        return function(jax.lax.optimization_barrier((counter, inputs))[1], carry)

    return loop(condition.astype(jnp.int32), probability, body, carry)


def labelled_trips(name_stack: str) -> float:
    """The mean length of a traced `while` with this name stack, or 1 unless `loop` made it."""
    found = re.search(r"trips_([\d.]+)\)*$", name_stack)
    return float(found[1]) if found else 1.0


def expected_trips(instruction: str) -> float | None:
    """The mean length of a compiled `while` instruction, if `loop` made it."""
    found = re.search(r'trips_([\d.]+)\)*/while"', instruction)
    return float(found[1]) if found else None
