"""Products that are known to be symmetric, such as XXᵀ, of which only the upper triangle has to be computed."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from zerojax.sharding.mesh import platform_of

SymmetricProduct = Callable[[jax.Array, jax.Array], jax.Array]
"""`(left, right) -> left · rightᵀ` in float32, for two factors [..., rows, columns]."""

_MOST_BANDS = 4  # which take 5/8 of a product's work
# Thinner ones multiply too slowly. TPUs have none: their compiler takes seconds over each large product.
_THINNEST_BAND = {"cpu": 128, "gpu": 1024}


def in_bands(left: jax.Array, right: jax.Array) -> jax.Array:
    """The symmetric product through XLA: a few bands of rows, each from the diagonal on."""
    size = left.shape[-2]
    bands = min(_MOST_BANDS, size // _THINNEST_BAND.get(platform_of(jax.sharding.get_abstract_mesh()), size))
    if bands < 2:
        return product(left, right, transposed=True)
    rows = []
    for start, stop in itertools.pairwise(size * band // bands for band in range(bands + 1)):
        band = product(left[..., start:stop, :], right[..., start:, :], transposed=True)
        rows.append(jnp.pad(band, [(0, 0)] * (band.ndim - 1) + [(start, 0)]))
    return mirrored(jnp.concatenate(rows, -2))


def mirrored(upper: jax.Array) -> jax.Array:
    """The symmetric matrices with these upper triangles. What lies below the diagonal is ignored."""
    row, column = (jax.lax.broadcasted_iota(jnp.int32, upper.shape, upper.ndim + dim) for dim in (-2, -1))
    return jnp.where(row <= column, upper, upper.mT)


def product(left: jax.Array, right: jax.Array, *, transposed: bool = False) -> jax.Array:
    """left · right, or left · rightᵀ, in float32."""
    # Left alone, TPUs and GPUs multiply float32 in fewer bits.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    formula = "...ik,...jk->...ij" if transposed else "...ik,...kj->...ij"
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)
