"""The reduction that every norm backend computes: Σ|x|ᵖ, or max|x| for p = ∞, in float32.

The maximum is taken over the bit patterns of |x| as integers. These sort in the same order as the floats, with NaN
largest, whereas a floating-point maximum drops NaNs on some platforms.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def term_dtype(p: float) -> DTypeLike:
    return jnp.int32 if p == math.inf else jnp.float32


def terms(x: jax.Array, p: float) -> jax.Array:
    """Returns each element's contribution, for `combine` and `reduce`. Zero contributes nothing."""
    x = x.astype(jnp.float32)
    if p == math.inf:
        return jax.lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF
    return x * x if p == 2 else jnp.abs(x) if p == 1 else jnp.abs(x) ** p


def combine(a: jax.Array, b: jax.Array, p: float) -> jax.Array:
    return jnp.maximum(a, b) if p == math.inf else a + b


def reduce(terms: jax.Array, p: float, axis: int | None = None) -> jax.Array:
    return jnp.max(terms, axis) if p == math.inf else jnp.sum(terms, axis)


def as_float(term: jax.Array, p: float) -> jax.Array:
    return jax.lax.bitcast_convert_type(term, jnp.float32) if p == math.inf else term


def total(x: jax.Array, p: float) -> jax.Array:
    """Reduces all of `x` to one term. This is the XLA backend, and each kernel's `total` gives the same result."""
    return reduce(terms(x, p), p) if x.size else jnp.zeros((), term_dtype(p))
