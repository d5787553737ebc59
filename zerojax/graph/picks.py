"""The `gather` with which a cross-entropy takes its label's logit, in a form that fuses and that can be split."""

import math

import jax
import jax.numpy as jnp

from zerojax.graph.graph import Op


def picks_one_each(op: Op) -> bool:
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


def pick(op: Op, source: jax.Array, indices: jax.Array) -> jax.Array:
    """As a masked sum, with the dims of `source`. XLA partitions it without gathering the logits."""
    dim, size = source.ndim - 1, source.shape[-1]
    ids = indices.reshape(*source.shape[:dim], 1).astype(int)
    is_wanted = jnp.arange(size) == jnp.clip(ids, 0, size - 1)
    picked = jnp.where(is_wanted, source, 0).sum(dim, keepdims=True)
    return or_fill(op, picked, ids, size)


def or_fill(gather: Op, taken: jax.Array, ids: jax.Array, size: int) -> jax.Array:
    """What was `taken` at clipped `ids`, with the gather's fill value where it has one and they are out of range."""
    if gather.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    return jnp.where((ids >= 0) & (ids < size), taken, jnp.asarray(gather.params["fill_value"], taken.dtype))
