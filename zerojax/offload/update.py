"""The optimizer's update for state that is kept in host memory.

A piece is a slice of a parameter's first dim: some layers of a stack, or some rows of a table. Each parameter has a
loop of its own, which reads a piece, updates it and writes it back in place. The loops run one after another, and on a
skipped step they make no trips.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from zerojax.compiler.loops import loop, run_if
from zerojax.offload.fetch import read_rows
from zerojax.optim.optimizer import Optimizer, OptimizerState
from zerojax.params.spec import ParamSpec, as_tuples
from zerojax.params.trees import Arrays
from zerojax.sharding.placement import Placement
from zerojax.sharding.zero import ZeroPlacements

_PIECE_ELEMENTS = 2**22  # on a device

T = TypeVar("T")
_WeightsAndMoments = tuple[jax.Array, ...]


def update_in_pieces(
    optimizer: Optimizer,
    masters: Arrays,
    state: OptimizerState,
    grads: Arrays,
    rescale: Callable[[jax.Array], jax.Array],
    applied: jax.Array,
    loss: jax.Array,
) -> tuple[Arrays, OptimizerState]:
    """Does what `zerojax.optim.optimizer.update_all` does, for an optimizer that can update its parameters apart."""
    leaves, structure = jax.tree.flatten(state.groups)
    owners = [slot.owner for slot in optimizer.slots(state.groups)]
    updated = {}
    for path, param in optimizer.params.items():
        positions = [position for position, owner in enumerate(owners) if owner == path]
        before = masters[path], *(leaves[position] for position in positions)
        updated[path], *moments = _update_param(optimizer, param, before, grads[path], rescale, state.applied, applied)
        for position, moment in zip(positions, moments, strict=True):
            leaves[position] = moment
    count = jnp.where(applied, optax.safe_increment(state.applied), state.applied)
    return updated, OptimizerState(count, jax.tree.unflatten(structure, leaves))


def _update_param(
    optimizer: Optimizer,
    param: ParamSpec,
    arrays: _WeightsAndMoments,
    grad: jax.Array,
    rescale: Callable[[jax.Array], jax.Array],
    count: jax.Array,
    applied: jax.Array,
) -> _WeightsAndMoments:
    path = param.paths[0]
    stored = [param.placements.master, *[param.placements.moments] * len(arrays[1:])]

    def update_piece(start: Any, size: int, arrays: _WeightsAndMoments) -> _WeightsAndMoments:
        assert optimizer.for_params
        piece, scales = _piece_of(param, start, size)
        inner = optimizer.for_params({path: piece})
        old = [read_rows(array, placement, start, size) for array, placement in zip(arrays, stored, strict=True)]
        weight = {path: piece.placements.update.constrain(old[0])}
        before = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(inner.init, weight)), [count, *old[1:]])
        updates, after = inner.update({path: rescale(read_rows(grad, None, start, size))}, before, weight)
        new = [weight[path] + scales * updates[path], *jax.tree.leaves(after.groups)]
        if param.update.is_per_layer:
            new = [jnp.where(scales != 0, value, was) for value, was in zip(new, old, strict=True)]
        return tuple(write_rows(*each, start) for each in zip(arrays, stored, new, strict=True))

    return over_pieces(param, update_piece, arrays, applied)


def over_pieces(param: ParamSpec, update: Callable[[Any, int, T], T], arrays: T, applied: jax.Array) -> T:
    """Runs `update(start, size, arrays)` for each piece of `param`, if the step is `applied`."""
    rows = _rows_in_a_piece(param)
    pieces, left_over = divmod(param.shape[0] if param.shape else 1, rows)
    arrays = loop(jnp.where(applied, pieces, 0), pieces, lambda i, now: update(i * rows, rows, now), arrays)
    if left_over:
        arrays = run_if(applied, lambda _, now: update(pieces * rows, left_over, now), (), arrays)
    return arrays


def _piece_of(param: ParamSpec, start: Any, size: int) -> tuple[ParamSpec, jax.Array]:
    """The record of a piece, and its `lr_scale`.

    Which layers the piece holds is known only as the loop runs, so the record's own scales are all 1.
    """
    update, placement = param.update, param.placements.update
    placement = placement.rows(size) if param.shape else placement
    scales, since = (read_rows(jnp.asarray(values), None, start, size) for values in (update.scales, update.since))
    ones = as_tuples(np.ones(placement.shape[: np.ndim(update.lr_scale)]))
    update = dataclasses.replace(update, shape=placement.shape, lr_scale=ones, since=since)  # type: ignore[arg-type]
    placements = ZeroPlacements.all_like(placement)
    return dataclasses.replace(param, shape=placement.shape, update=update, placements=placements), scales


def _rows_in_a_piece(param: ParamSpec) -> int:
    """A piece has all the rows if they lie on different devices, or if the update rule needs them together."""
    shape, update, placement = param.shape, param.update, param.placements.update
    is_matrix_dim = update.matrix and 0 in update.matrix.dims
    needs_whole_norm = update.group == "lamb" and not update.is_per_layer
    if len(shape) < 2 or placement.axes[0] or is_matrix_dim or needs_whole_norm:
        return shape[0] if shape else 1
    rows = max(1, _PIECE_ELEMENTS // math.prod(placement.sharding.shard_shape(placement.stored_shape)[1:]))
    return min(shape[0], 2 ** (rows.bit_length() - 1))  # a TPU moves whole tiles


def write_rows(array: jax.Array, placement: Placement, piece: jax.Array, start: Any) -> jax.Array:
    is_whole = piece.shape == placement.shape
    placement = placement if is_whole else placement.rows(len(piece))
    piece = placement.pack(piece) if placement.host else placement.constrain(piece)
    return piece if is_whole else jax.lax.dynamic_update_slice_in_dim(array, piece, start, 0)
