"""Draws a part of a random array, with the values that the whole would have there."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from zerojax.graph.graph import Op


def can_draw_in_part(op: Op) -> bool:
    """JAX's default generator hashes each element's index."""
    is_default = str(op.inputs[0].dtype) == "key<fry>" and jax.config.jax_threefry_partitionable
    return is_default and op.params["bit_width"] <= 32 and math.prod(op.params["shape"][:-1]) < 2**32


def bits_at(op: Op, keys: jax.Array, indices: Callable[[int], jax.Array]) -> jax.Array:
    """The results of a `random_bits` at the elements that have these `indices` along each of its dims."""
    shape, last = op.outputs[0].shape, indices(op.outputs[0].ndim - 1).astype(jnp.uint32)
    row = jnp.zeros_like(last)
    for dim in range(keys.ndim, len(shape) - 1):
        row = row * shape[dim] + indices(dim).astype(jnp.uint32)
    high, low = _wide_product(row, shape[-1])
    index = low + last
    data = jax.random.key_data(keys)
    halves = (jax.lax.broadcast_in_dim(data[..., half], last.shape, range(keys.ndim)) for half in range(2))
    first, second = threefry2x32_p.bind(*halves, high + (index < low), index)
    return (first ^ second).astype(op.outputs[0].dtype)


def _wide_product(array: jax.Array, factor: int) -> tuple[jax.Array, jax.Array]:
    """The high and low 32 bits."""
    (a, b), (c, d) = (array >> 16, array & 0xFFFF), divmod(factor, 2**16)
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16), array * jnp.uint32(factor)
