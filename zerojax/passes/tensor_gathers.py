"""Runs the common kinds of `gather` in forms that stay split, and that XLA can partition within a pipeline's stage."""

import functools
import math

import jax
import jax.numpy as jnp

from zerojax.graph.graph import Op
from zerojax.graph.products import is_look_up
from zerojax.kernels.lookup import look_up
from zerojax.sharding.axes import PIPELINE, axis_size
from zerojax.sharding.hints import per_shard


def run_gather(op: Op, source: jax.Array, indices: jax.Array, *, has_rows_first: bool) -> jax.Array:
    """The result of a `gather`. `has_rows_first` says whether the first dim of the indices is the batch's rows."""
    if not (source.size and indices.size):
        return op.apply(source, indices)[0]
    if is_look_up(op) and has_rows_first:
        return _look_up(op, source, indices)
    if _picks_one_each(op):
        return _pick(op, source, indices)
    if _is_small_and_of_weights(op):
        return per_shard(functools.partial(jax.lax.gather_p.bind, **op.params), jax.P(), jax.P())(source, indices)
    return op.apply(source, indices)[0]


def _look_up(op: Op, table: jax.Array, indices: jax.Array) -> jax.Array:
    ids = indices[..., 0].astype(int)
    return _or_fill(op, look_up(table, jnp.clip(ids, 0, len(table) - 1)), ids[..., None], len(table))


def _is_small_and_of_weights(gather: Op) -> bool:
    """Whether it is like the look-up of learned positions, within pipeline stages.

    Each device then runs it whole, since the stages would run in lock-op if XLA had to partition it.
    """
    has_stages = axis_size(jax.sharding.get_abstract_mesh(), PIPELINE) > 1
    table, ids = gather.inputs
    return has_stages and bool(table.sources) and math.prod(ids.shape) <= max(table.shape)


def _picks_one_each(op: Op) -> bool:
    """Whether it is a `take_along_axis` of one element along the last dim, as a cross-entropy takes its label's."""
    if not op.inputs[0].is_float:
        return False
    (source, indices), numbers = op.inputs, op.params["dimension_numbers"]
    others = tuple(index for index, size in enumerate(source.shape[:-1]) if size > 1)
    batched = tuple(index for index in numbers.operand_batching_dims if source.shape[index] > 1)
    in_order = list(numbers.start_indices_batching_dims) == sorted(numbers.start_indices_batching_dims)
    has_one_each = math.prod(indices.shape) == math.prod(op.outputs[0].shape) == math.prod(source.shape[:-1])
    is_last = numbers.start_index_map == (source.ndim - 1,)
    return is_last and bool(others) and batched == others and in_order and has_one_each


def _pick(op: Op, source: jax.Array, indices: jax.Array) -> jax.Array:
    """As a masked sum, which XLA partitions without gathering the logits."""
    dim, size = source.ndim - 1, source.shape[-1]
    ids = indices.reshape(*source.shape[:dim], 1).astype(int)
    is_wanted = jax.lax.broadcasted_iota(ids.dtype, source.shape, dim) == jnp.clip(ids, 0, size - 1)
    picked = jnp.where(is_wanted, source, 0).sum(dim, keepdims=True)
    return _or_fill(op, picked, ids, size).reshape(op.outputs[0].shape)


def _or_fill(gather: Op, taken: jax.Array, ids: jax.Array, size: int) -> jax.Array:
    """What was `taken` at clipped `ids`, with the gather's fill value where it has one and they are out of range."""
    if gather.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    return jnp.where((ids >= 0) & (ids < size), taken, jnp.asarray(gather.params["fill_value"], taken.dtype))
