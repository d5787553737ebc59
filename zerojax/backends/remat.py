"""What a layer keeps for its backward pass: under each setting of `remat`, or by the kinds of its results."""

import math
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
import jax.numpy as jnp

from zerojax.graph.dims import CUDNN_ATTENTION
from zerojax.graph.operations import read_costly_name
from zerojax.graph.products import RANKINGS
from zerojax.params.trees import PyTree

# Computing these again costs less than storing and reading their results, since they fuse into whatever uses them.
_ARITHMETIC = "add sub mul div neg max min square one_minus_square integer_pow rsqrt logistic tanh"
_LOGIC = "and or not eq ne lt le gt ge select_n shift_left shift_right_logical bitcast_convert_type"
_COPIES = (
    "convert_element_type broadcast_in_dim reshape squeeze transpose slice split concatenate tile iota stack unstack"
)
# A gathered weight is never kept: stacked by the scan, those would be the whole model on each device. Nor are the keys
# that attention gathers from other context shards. The gather of a frozen weight stays a `custom_jvp_call` with float8.
_GATHERS = "sharding_constraint all_gather custom_jvp_call"
_CHEAP = frozenset(f"{_ARITHMETIC} {_LOGIC} {_COPIES} {_GATHERS}".split())


def is_costly(primitive_name: str) -> bool:
    return primitive_name not in _CHEAP


POLICIES: dict[str, Any] = {
    "none": lambda primitive, *_, **__: is_costly(primitive.name),
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}
_LAYER_INPUT = "layer_input"


class Kind(NamedTuple):
    """Results that take the same arithmetic to compute again, such as those of an MLP's gate and its up projection."""

    label: str
    flops_per_byte: float
    size: int = 0  # tells apart the kinds that agree in the rest


Remat = str | frozenset[Kind]
"""One of the `POLICIES`, or the kinds of results to keep."""


def kind_of(primitive: Any, *avals: Any, **params: Any) -> Kind | None:
    """That of an operation's results, if they take products to compute. The arguments are those of a policy."""
    if primitive.name == "name" and (named := read_costly_name(params["name"])):
        return Kind(named[0], named[1] / 2)  # kernels have 16-bit results
    if primitive.name in CUDNN_ATTENTION:
        return Kind("attention", avals[1].shape[1])
    if primitive.name == "dot_general":
        (left, right), dims = avals, params["dimension_numbers"]
        summed, batched = (max(1, math.prod(left.shape[dim] for dim in each[0])) for each in dims)
        size = left.size * right.size // (summed**2 * batched)
    elif primitive.name == "conv_general_dilated":
        summed, size = math.prod(avals[1].shape[dim] for dim in params["dimension_numbers"].rhs_spec[1:]), avals[0].size
    else:
        return None
    return Kind("products", 2 * summed / jnp.dtype(params["preferred_element_type"] or avals[0].dtype).itemsize, size)


def remat_policy(remat: Remat, offload: bool = False) -> Any:
    """The policy for `jax.checkpoint`. With `offload`, it keeps what `layer_input` has marked in host memory."""
    to_host = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[_LAYER_INPUT],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def policy(primitive: Any, *avals: Any, **params: Any) -> Any:
        if offload and primitive.name == "name" and params["name"] == _LAYER_INPUT:
            return to_host(primitive, *avals, **params)
        # JAX rounds what it keeps with `reduce_precision`, which fails on complex numbers.
        if primitive.name in ("fft", "complex") or any(map(_is_complex, avals)):
            return False
        if primitive.name in RANKINGS:  # computed again with other rounding, a near tie could fall the other way
            return True
        if isinstance(remat, str):
            return POLICIES[remat](primitive, *avals, **params)
        return kind_of(primitive, *avals, **params) in remat

    return policy


def _is_complex(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.complexfloating)


def layer_input(x: PyTree, offload: bool) -> PyTree:
    """Marks the arrays of `x`, inside a layer's checkpoint. Scalars and vectors are not worth a transfer."""
    return jax.tree.map(
        lambda leaf: jax.ad_checkpoint.checkpoint_name(leaf, _LAYER_INPUT) if offload and leaf.ndim > 1 else leaf, x
    )
