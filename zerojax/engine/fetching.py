"""Casts a stack's weights, or fetches them from host memory, one layer at a time."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.offload import read_rows
from zerojax.engine.protocol import Pipeline
from zerojax.engine.state import Blueprint
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays


def fetching_layers(plan: Blueprint, masters: Arrays, loss: Pipeline) -> Pipeline:
    """The same loss, taking each layer from its master weights as it runs it, wherever those are.

    The stack in the compute dtype then only collects the gradient, and the compiler never makes it.
    """
    layouts = {path: layout for path, layout in plan.layouts.items() if loss.stacks(path) and not layout.working}
    places = {path: layout.master for path, layout in layouts.items() if not layout.master.axes[0]}
    is_offloaded = any(place.host for place in places.values())
    if not is_offloaded and all(masters[path].dtype == plan.compute_dtype for path in places):
        return loss

    def fetch(stand_ins: Arrays, index: jax.Array) -> Arrays:
        def layer(path: str, place: Placement) -> jax.Array:
            master = read_rows(masters[path], place, index, 1)
            if plan.compute_dtype == jnp.bfloat16:  # a TPU's compiler would move a bare cast out of the loop
                master = jax.lax.reduce_precision(master, exponent_bits=8, mantissa_bits=7)
            return place.rows(1).constrain(master.astype(plan.compute_dtype))[0]

        return stand_ins | {path: _in_place_of(stand_ins[path], layer(path, place)) for path, place in places.items()}

    def remat(model: Any) -> str:
        asked = loss.remat_of(model)
        return "dots" if is_offloaded and asked == "none" else asked

    return dataclasses.replace(loss, fetch=fetch, remat=remat)


@jax.custom_vjp
def _in_place_of(stand_in: jax.Array, weight: jax.Array) -> jax.Array:
    return weight


_in_place_of.defvjp(lambda stand_in, weight: (weight, None), lambda _, grad: (grad, None))
