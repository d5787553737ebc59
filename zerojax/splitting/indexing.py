"""Runs the common kinds of `gather` in forms that stay split, and that XLA can partition within a pipeline's stage."""

import functools
import math

import jax
import jax.numpy as jnp

from zerojax.kernels.lookup import look_up
from zerojax.sharding.axes import PIPELINE, axis_size
from zerojax.sharding.hints import per_shard
from zerojax.splitting.dataflow import Step


def run_gather(step: Step, source: jax.Array, indices: jax.Array, rows: int) -> jax.Array:
    """The result of a `gather`, in a loss on `rows` rows."""
    if step.reads_an_empty_array:
        return step.apply(source, indices)[0]
    if step.is_look_up and step.inputs[1].shape[:-1][:1] == (rows,):
        return _look_up(step, source, indices)
    if _picks_one_each(step):
        return _pick(step, source, indices)
    if _is_small_and_of_weights(step):
        return per_shard(functools.partial(step.eqn.primitive.bind, **step.eqn.params), jax.P(), jax.P())(
            source, indices
        )
    return step.apply(source, indices)[0]


def _look_up(step: Step, table: jax.Array, indices: jax.Array) -> jax.Array:
    ids = indices[..., 0].astype(int)
    return _or_fill(step, look_up(table, jnp.clip(ids, 0, len(table) - 1)), ids[..., None], len(table))


def _is_small_and_of_weights(gather: Step) -> bool:
    """Whether it is like the look-up of learned positions, within pipeline stages.

    Each device then runs it whole, since the stages would run in lock-step if XLA had to partition it.
    """
    has_stages = axis_size(jax.sharding.get_abstract_mesh(), PIPELINE) > 1
    table, ids = gather.inputs
    return has_stages and bool(table.sources) and math.prod(ids.shape) <= max(table.shape)


def _picks_one_each(step: Step) -> bool:
    """Whether it is a `take_along_axis` of one element along the last dim, as a cross-entropy takes its label's."""
    if not jnp.issubdtype(step.inputs[0].aval.dtype, jnp.floating):
        return False
    (source, indices), numbers = step.inputs, step.eqn.params["dimension_numbers"]
    others = tuple(index for index, size in enumerate(source.shape[:-1]) if size > 1)
    batched = tuple(index for index in numbers.operand_batching_dims if source.shape[index] > 1)
    in_order = list(numbers.start_indices_batching_dims) == sorted(numbers.start_indices_batching_dims)
    has_one_each = math.prod(indices.shape) == math.prod(step.outputs[0].shape) == math.prod(source.shape[:-1])
    is_last = numbers.start_index_map == (len(source.shape) - 1,)
    return is_last and bool(others) and batched == others and in_order and has_one_each


def _pick(step: Step, source: jax.Array, indices: jax.Array) -> jax.Array:
    """As a masked sum, which XLA partitions without gathering the logits."""
    dim, size = source.ndim - 1, source.shape[-1]
    ids = indices.reshape(*source.shape[:dim], 1).astype(int)
    is_wanted = jax.lax.broadcasted_iota(ids.dtype, source.shape, dim) == jnp.clip(ids, 0, size - 1)
    picked = jnp.where(is_wanted, source, 0).sum(dim, keepdims=True)
    return _or_fill(step, picked, ids, size).reshape(step.outputs[0].shape)


def _or_fill(gather: Step, taken: jax.Array, ids: jax.Array, size: int) -> jax.Array:
    """What was `taken` at clipped `ids`, with the gather's fill value where it has one and they are out of range."""
    if gather.eqn.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    return jnp.where((ids >= 0) & (ids < size), taken, jnp.asarray(gather.eqn.params["fill_value"], taken.dtype))
