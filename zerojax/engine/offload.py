"""Streams what is kept in host memory through the devices, a piece at a time.

A piece is a run of indices along a leaf's first dim: some layers of a stack, or some rows of a table. Each leaf
has a loop of its own, which reads a piece, updates it and writes it back in place. The loops run one after
another, and on a skipped step they have no turns.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zerojax.engine.state import Blueprint, State
from zerojax.loops import loop
from zerojax.optim.optimizer import OptimizerState
from zerojax.optim.treatment import Treatment
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays

_PIECE_ELEMENTS = 2**22  # on a device


def update_in_pieces(
    plan: Blueprint, state: State, grads: Arrays, finish: Callable[[jax.Array], jax.Array], applied: jax.Array
) -> tuple[Arrays, OptimizerState]:
    """The trained weights and the optimizer's state after the update. `finish` makes a gradient final."""
    keyed, structure = jax.tree.flatten_with_path(state.optimizer.groups)
    params, slots = {}, [leaf for _, leaf in keyed]
    for path in plan.trained:
        own = [position for position, (keys, _) in enumerate(keyed) if keys[-2].key == path]  # {path: {name: array}}
        arrays = state.params[path], *(slots[position] for position in own)
        params[path], *stepped = _update_leaf(plan, path, arrays, grads[path], finish, state.optimizer.applied, applied)
        for position, slot in zip(own, stepped, strict=True):
            slots[position] = slot
    clock = jnp.where(applied, optax.safe_increment(state.optimizer.applied), state.optimizer.applied)
    return params, OptimizerState(clock, jax.tree.unflatten(structure, slots))


def _update_leaf(
    plan: Blueprint,
    path: str,
    arrays: tuple[jax.Array, ...],
    grad: jax.Array,
    finish: Callable[[jax.Array], jax.Array],
    clock: jax.Array,
    applied: jax.Array,
) -> tuple[jax.Array, ...]:
    """`arrays` are the weight and then its moments."""
    treatment, layout = plan.treatments[path], plan.layouts[path]
    places = [layout.master, *[layout.moments] * len(arrays[1:])]
    length, rows = treatment.shape[0] if treatment.shape else 1, _rows_at_once(treatment, layout.optimizer)

    def update(start: Any, size: int, current: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        where = layout.optimizer.rows(size) if size < length else layout.optimizer
        # The piece's optimizer has every layer's scale at 1, since which layers they are is known only as it runs.
        scales, since = (read_rows(jnp.asarray(x), None, start, size) for x in (treatment.scales, treatment.since))
        ones = (1.0,) * size if scales.ndim else 1.0
        piece = dataclasses.replace(treatment, shape=where.shape, lr_scale=ones, since=since)  # type: ignore[arg-type]
        assert plan.optimizer.for_leaves
        optimizer = plan.optimizer.for_leaves({path: piece}, {path: where})
        old = [read_rows(array, place, start, size) for array, place in zip(current, places, strict=True)]
        weight = {path: where.constrain(old[0])}
        before = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(optimizer.init, weight)), [clock, *old[1:]])
        updates, after = optimizer.update({path: finish(read_rows(grad, None, start, size))}, before, weight)
        new = [weight[path] + scales * updates[path], *jax.tree.leaves(after.groups)]
        if scales.ndim:
            new = [jnp.where(scales != 0, x, was) for x, was in zip(new, old, strict=True)]
        return tuple(_write(*three, start) for three in zip(current, places, new, strict=True))

    whole, left_over = divmod(length, rows)
    result = loop(applied * whole, whole, lambda turn, now: update(turn * rows, rows, now), arrays)
    if left_over:
        result = loop(applied * 1, 1, lambda _, now: update(whole * rows, left_over, now), result)
    return result


def _rows_at_once(treatment: Treatment, placement: Placement) -> int:
    """All of them if they lie on different devices, or if the rule needs them together."""
    shape, matrix = treatment.shape, treatment.matrix
    in_matrix = matrix and 0 in matrix.in_dims + matrix.out_dims
    if len(shape) < 2 or placement.axes[0] or in_matrix or (treatment.group == "lamb" and not treatment.scales.ndim):
        return shape[0] if shape else 1
    rows = max(1, _PIECE_ELEMENTS // math.prod(placement.sharding.shard_shape(placement.stored_shape)[1:]))
    return min(shape[0], 2 ** (rows.bit_length() - 1))  # a TPU moves whole tiles


def read_rows(array: jax.Array, placement: Placement | None, start: Any, size: int) -> jax.Array:
    """`size` indices of the first dim from `start` on, on the devices."""
    length = placement.shape[:1] if placement else array.shape[:1]
    if length not in ((), (size,)):
        array, placement = jax.lax.dynamic_slice_in_dim(array, start, size), placement and placement.rows(size)
    return placement.fetch(array) if placement else array


def _write(array: jax.Array, placement: Placement, piece: jax.Array, start: Any) -> jax.Array:
    is_whole = piece.shape == placement.shape
    placement = placement if is_whole else placement.rows(len(piece))
    piece = placement.pack(piece) if placement.host else placement.constrain(piece)
    return piece if is_whole else jax.lax.dynamic_update_slice_in_dim(array, piece, start, 0)
