"""What a layer keeps for its backward pass, under each setting of `remat`."""

import jax

# Computing these again costs less than storing and reading their results, since they fuse into whatever uses them.
_ARITHMETIC = "add sub mul div neg max min square one_minus_square integer_pow rsqrt logistic tanh"
_LOGIC = "and or not eq ne lt le gt ge select_n"
_COPIES = "convert_element_type broadcast_in_dim reshape squeeze transpose slice split concatenate tile iota"
# A gathered weight is never kept: stacked by the scan, those would be the whole model on each device.
_CHEAP = frozenset([*_ARITHMETIC.split(), *_LOGIC.split(), *_COPIES.split(), "sharding_constraint"])

POLICIES = {
    "none": lambda primitive, *_, **__: primitive.name not in _CHEAP,
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}
