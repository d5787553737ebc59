"""Brings a part of an array to the devices, wherever the array is kept."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.params.spec import ParamSpecs
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays

LayerReader = Callable[[Arrays, jax.Array], Arrays]
"""From a layer's slice of each stacked parameter, and the layer's index, to the weights to compute with."""


def read_rows(array: jax.Array, placement: Placement | None, start: Any, size: int) -> jax.Array:
    """`size` indices of the first dim from `start` on, on the devices. Without a `placement` it is there already."""
    shape = placement.shape if placement else array.shape
    if shape and shape[0] != size:
        array, placement = jax.lax.dynamic_slice_in_dim(array, start, size), placement and placement.rows(size)
    return placement.fetch(array) if placement else array


def layer_reader(stacked: ParamSpecs, masters: Arrays, dtype: np.dtype) -> LayerReader | None:
    """Reads each layer from its master weights as it runs, and casts it to `dtype`. None if that would save nothing.

    The stack in the compute dtype then only collects the gradient, and the compiler never makes it.
    """
    placements = {
        path: param.placements.master
        for path, param in stacked.items()
        if not param.placements.working and not param.placements.master.axes[0] and not param.stays_float32
    }
    if not any(placement.host or masters[path].dtype != dtype for path, placement in placements.items()):
        return None

    def read(path: str, index: jax.Array) -> jax.Array:
        master = read_rows(masters[path], placements[path], index, 1)
        if dtype == jnp.bfloat16:  # a TPU's compiler would move a bare cast out of the loop
            master = jax.lax.reduce_precision(master, exponent_bits=8, mantissa_bits=7)
        return placements[path].rows(1).constrain(master.astype(dtype))[0]

    return lambda layer, index: layer | {path: with_grad_sink(read(path, index), layer[path]) for path in placements}


@jax.custom_vjp
def with_grad_sink(weight: jax.Array, grad_sink: jax.Array) -> jax.Array:
    """`weight`, whose gradient goes to `grad_sink`. The values of `grad_sink` are never read."""
    return weight


with_grad_sink.defvjp(lambda weight, grad_sink: (weight, None), lambda _, grad: (None, grad))
