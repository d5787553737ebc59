"""Brings a part of an array to the devices, wherever the array is kept."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.params.spec import ParamSpec
from zerojax.sharding.placement import Placement


def read_rows(array: jax.Array, placement: Placement | None, start: Any, size: int) -> jax.Array:
    """`size` indices of the first dim from `start` on, on the devices. Without a `placement` it is there already."""
    shape = placement.shape if placement else array.shape
    if shape and shape[0] != size:
        array, placement = jax.lax.dynamic_slice_in_dim(array, start, size), placement and placement.rows(size)
    return placement.fetch(array) if placement else array


def read_layer(stack: ParamSpec, master: jax.Array, index: Any, dtype: np.dtype) -> jax.Array:
    """One layer of a stack's `master` weights, on the devices and in `dtype`."""
    placement, dtype = stack.placements.master, stack.dtype_in_step(dtype)
    layer = read_rows(master, placement, index, 1)
    if dtype == jnp.bfloat16:  # a TPU's compiler would move a bare cast out of the loop
        layer = jax.lax.reduce_precision(layer, exponent_bits=8, mantissa_bits=7)
    return placement.rows(1).constrain(layer.astype(dtype))[0]


@jax.custom_vjp
def with_grad_sink(weight: jax.Array, grad_sink: jax.Array) -> jax.Array:
    """`weight`, whose gradient goes to `grad_sink`. The values of `grad_sink` are never read."""
    return weight


with_grad_sink.defvjp(lambda weight, grad_sink: (weight, None), lambda _, grad: (None, grad))
