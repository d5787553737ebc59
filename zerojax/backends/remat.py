"""What a layer keeps for its backward pass, under each setting of `remat`."""

from typing import Any

import jax
import jax.ad_checkpoint
import jax.numpy as jnp

from zerojax.params.trees import PyTree

# Computing these again costs less than storing and reading their results, since they fuse into whatever uses them.
_ARITHMETIC = "add sub mul div neg max min square one_minus_square integer_pow rsqrt logistic tanh"
_LOGIC = "and or not eq ne lt le gt ge select_n"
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


def remat_policy(remat: str, offload: bool) -> Any:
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
        is_complex = primitive.name in ("fft", "complex") or any(map(_is_complex, avals))
        return not is_complex and POLICIES[remat](primitive, *avals, **params)

    return policy


def _is_complex(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.complexfloating)


def layer_input(x: PyTree, offload: bool) -> PyTree:
    """Marks the arrays of `x`, inside a layer's checkpoint. Scalars and vectors are not worth a transfer."""
    return jax.tree.map(
        lambda leaf: jax.ad_checkpoint.checkpoint_name(leaf, _LAYER_INPUT) if offload and leaf.ndim > 1 else leaf, x
    )
