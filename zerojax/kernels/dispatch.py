"""On one device: sorts tokens by expert, runs the experts that the device holds, and adds up their results.

An assignment is one token's choice of one expert. A device with a part of the experts cannot know beforehand how many
assignments it gets, so it takes them in rounds. One round holds an even share and a margin, and it runs as many rounds
as it needs. No token is dropped, and memory does not depend on the routing. A round communicates nothing, so devices
may differ in their number of rounds.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.compiler.loops import loop
from zerojax.params.trees import PyTree
from zerojax.sharding.placement import round_up

Experts = Callable[[PyTree, jax.Array, jax.Array, jax.Array], jax.Array]
"""`(weights, inputs [rows, width] sorted by expert, each row's factor, each expert's number of rows) -> outputs`."""

MARGIN = 1.25
_LATER_ROUNDS = 0.01  # in a layer on average, as a plan counts them. Balanced routing stays within the margin


class _Order(NamedTuple):
    """All the assignments, sorted by expert. Those to other devices' experts come last."""

    sources: jax.Array  # the assignment at each position, as token * active + choice
    places: jax.Array  # [tokens, active]: the position of each assignment
    bounds: jax.Array  # [experts + 1]: the position at which each expert's assignments start, and the last ones end


class _Round(NamedTuple):
    """The assignments of one round, sorted by expert. An index past the end of an array stands for none."""

    sources: jax.Array  # [rows]: the assignment in each row
    places: jax.Array  # [tokens, active]: the row of each assignment
    sizes: jax.Array  # [experts]: the last also has the rows that are left over


def run_experts(
    experts: Experts, weights: PyTree, x: jax.Array, choices: jax.Array, factors: jax.Array, held: int, parts: int
) -> jax.Array:
    """For each token of `x`, the sum of the results of those of its experts that are here, times their `factors`.

    Args:
        choices: [tokens, active]. The experts that are here are numbered from 0 to `held`; others are passed over.
        parts: how many devices share out the experts.
    """
    keys = jnp.where((choices >= 0) & (choices < held), choices, held).ravel()
    sources = jnp.argsort(keys)
    bounds = (keys < jnp.arange(held + 1)[:, None]).sum(1)
    order = _Order(sources, jnp.argsort(sources).reshape(choices.shape), bounds)
    most = len(x) * min(choices.shape[1], held)
    rows = math.ceil(MARGIN * choices.size / parts)
    if (rows := round_up(rows, 128) if rows > 128 else rows) >= most:
        return _one_round(experts, _round_of(order, 0, most), weights, x, factors)
    return _in_rounds(experts, rows, order, weights, x, factors)


def _round_of(order: _Order, number: jax.Array | int, rows: int) -> _Round:
    start, count = number * rows, order.bounds[-1]
    positions = start + jnp.arange(rows)
    sources = jnp.where(positions < count, order.sources.at[positions].get(mode="clip"), order.places.size)
    is_inside = (order.places >= start) & (order.places < jnp.minimum(start + rows, count))
    sizes = jnp.diff(jnp.clip(order.bounds[:-1] - start, 0, rows), append=rows)
    return _Round(sources, jnp.where(is_inside, order.places - start, rows), sizes.astype(jnp.int32))


def _one_round(experts: Experts, order: _Round, weights: PyTree, x: jax.Array, factors: jax.Array) -> jax.Array:
    tokens = order.sources[:, None] // factors.shape[1]
    by_row = _move(factors.reshape(-1, 1), order.sources[:, None], order.places.reshape(-1, 1))
    outputs = experts(weights, _move(x, tokens, order.places), by_row, order.sizes)
    return _move(outputs, order.places, tokens)


@jax.custom_vjp
def _move(array: jax.Array, indices: jax.Array, inverse: jax.Array) -> jax.Array:
    """Row i is the sum of the rows `indices[i]` of `array`. With `inverse`, the gradient is a gather too."""
    taken = array.at[indices].get(mode="fill", fill_value=0)
    return taken.sum(1, dtype=jnp.float32).astype(array.dtype)


_move.defvjp(
    lambda array, indices, inverse: (_move(array, indices, inverse), (inverse, indices)),
    lambda swapped, d_result: (_move(d_result, *swapped), None, None),
)


def _add_later_rounds(order: _Order, rows: int, function: Callable[[_Round], PyTree], first: PyTree) -> PyTree:
    def add(number: jax.Array, totals: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, totals, function(_round_of(order, number + 1, rows)))

    return loop((order.bounds[-1] - 1) // rows, _LATER_ROUNDS, add, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _in_rounds(experts: Experts, rows: int, order: _Order, *inputs: PyTree) -> jax.Array:
    """The first round keeps its residuals as any code does. The backward pass computes the later ones again."""
    first = _one_round(experts, _round_of(order, 0, rows), *inputs)
    return _add_later_rounds(order, rows, lambda current: _one_round(experts, current, *inputs), first)


def _forward(experts: Experts, rows: int, order: _Order, *inputs: PyTree) -> tuple[jax.Array, Any]:
    first, pull_back = jax.vjp(functools.partial(_one_round, experts, _round_of(order, 0, rows)), *inputs)
    total = _add_later_rounds(order, rows, lambda current: _one_round(experts, current, *inputs), first)
    return total, (pull_back, order, inputs)


def _backward(experts: Experts, rows: int, kept: tuple[Any, ...], d_result: jax.Array) -> tuple[Any, ...]:
    pull_back, order, inputs = kept

    def gradients(current: _Round) -> tuple[Any, ...]:
        return jax.vjp(functools.partial(_one_round, experts, current), *inputs)[1](d_result)

    return None, *_add_later_rounds(order, rows, gradients, pull_back(d_result))


_in_rounds.defvjp(_forward, _backward)
