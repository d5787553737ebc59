"""Runs the common kinds of `gather` in forms that stay split, and that XLA can partition within a pipeline's stage."""

import functools
import math

import jax
import jax.numpy as jnp

from zerojax.graph.graph import Op
from zerojax.graph.picks import or_fill, pick, picks_one_each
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
    if picks_one_each(op):
        return pick(op, source, indices).reshape(op.outputs[0].shape)
    if _is_small_and_of_weights(op):
        return per_shard(functools.partial(jax.lax.gather_p.bind, **op.params), jax.P(), jax.P())(source, indices)
    return op.apply(source, indices)[0]


def _look_up(op: Op, table: jax.Array, indices: jax.Array) -> jax.Array:
    ids = indices[..., 0].astype(int)
    return or_fill(op, look_up(table, jnp.clip(ids, 0, len(table) - 1)), ids[..., None], len(table))


def _is_small_and_of_weights(gather: Op) -> bool:
    """Whether it is like the look-up of learned positions, within pipeline stages.

    Each device then runs it whole, since the stages would run in lock-step if XLA had to partition it.
    """
    has_stages = axis_size(jax.sharding.get_abstract_mesh(), PIPELINE) > 1
    table, ids = gather.inputs
    return has_stages and bool(table.sources) and math.prod(ids.shape) <= max(table.shape)
