"""The form of a parameter that stays gathered from a step's first microbatch to its last.

Its gradient may stay unreduced too. The parameter then gets a dim of copies, sharded as the rows are, so that each
device has one whole copy and adds up the gradient of its own rows. The sum over that dim is the step's one reduction.
"""

import dataclasses

import jax
import jax.numpy as jnp

from zerojax.params.spec import ParamSpec
from zerojax.sharding.axes import Dim, axes_of, axis_size
from zerojax.sharding.zero import ZeroPlacements, place


def copies_dim(param: ParamSpec) -> Dim:
    """The meaning of its dim of copies."""
    return Dim.EXPERT_COPIES if Dim.EXPERTS in param.dims else Dim.ROWS


def count_copies(param: ParamSpec) -> int:
    mesh = param.placements.master.sharding.mesh
    return axis_size(mesh, *axes_of(copies_dim(param), mesh))


def held_form(param: ParamSpec, is_unreduced: bool) -> ParamSpec:
    """Its record during the microbatches. A dim of copies comes first, or in a stack after that of the layers."""
    mesh, shape, dims, at = param.placements.master.sharding.mesh, param.shape, param.dims, int(param.is_stacked)
    if is_unreduced:
        shape, dims = (*shape[:at], count_copies(param), *shape[at:]), (*dims[:at], copies_dim(param), *dims[at:])
    gathered = place(shape, dims, mesh, (), ())
    placements = ZeroPlacements.all_like(gathered) if is_unreduced else param.placements._replace(working=gathered)
    return dataclasses.replace(param, shape=shape, dims=dims, placements=placements)


def hold(weight: jax.Array, stored: ParamSpec, form: ParamSpec) -> jax.Array:
    """`weight`, gathered into that `form`."""
    weight = held_form(stored, False).placements.resident.constrain(weight)
    if form.shape == stored.shape:
        return weight
    copies = jnp.repeat(jnp.expand_dims(weight, at := int(form.is_stacked)), form.shape[at], at)
    return form.placements.resident.constrain(copies)


def release(gradient: jax.Array, stored: ParamSpec) -> jax.Array:
    """The gradient of a held parameter, reduced to the shards on which it is updated."""
    total = gradient.sum(int(stored.is_stacked)) if gradient.ndim > len(stored.shape) else gradient
    return stored.placements.update.constrain(total)
