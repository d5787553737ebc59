"""Products that are known to be symmetric, such as XXᵀ, of which only the upper triangle has to be computed."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.kernels.selection import permits
from zerojax.kernels.trials import Sample, Trial, normal, shortened
from zerojax.sharding.mesh import platform_of

SymmetricProduct = Callable[[jax.Array, jax.Array], jax.Array]
"""`(left, right) -> left · rightᵀ` in float32, for two factors [..., rows, columns]."""

_MOST_HALVINGS = 2  # which leave 5/8 of a product's work
# Smaller ones multiply too slowly. TPUs have none: their compiler takes seconds over each large product.
_SMALLEST_BLOCK = {"cpu": 128, "gpu": 1024}


def by_kernel(left: jax.Array, right: jax.Array) -> jax.Array:
    """The symmetric product through the kernel for Hopper GPUs, if that passes its trial."""
    trial = symmetric_trial(left.shape, left.dtype)
    return trial.kernel(left, right) if permits(trial) else in_blocks(left, right)


def in_blocks(left: jax.Array, right: jax.Array, *, halvings: int = _MOST_HALVINGS) -> jax.Array:
    """The symmetric product through XLA.

    The upper right quarter is a plain product. The two quarters on the diagonal are symmetric again, and are taken
    as one stack, so that each halving gives the compiler only one more product.
    """
    *stack, size, depth = left.shape
    if not halvings or size < 2 * _SMALLEST_BLOCK.get(platform_of(jax.sharding.get_abstract_mesh()), size):
        return product(left, right, transposed=True)
    padding = [(0, 0)] * len(stack) + [(0, size % 2), (0, 0)]
    left, right = (jnp.pad(factor, padding).reshape(*stack, 2, -1, depth) for factor in (left, right))
    corner = product(left[..., 0, :, :], right[..., 1, :, :], transposed=True)
    first, second = jnp.unstack(in_blocks(left, right, halvings=halvings - 1), axis=-3)
    return jnp.block([[first, corner], [corner.mT, second]])[..., :size, :size]


def product(left: jax.Array, right: jax.Array, *, transposed: bool = False) -> jax.Array:
    """left · right, or left · rightᵀ, in float32."""
    # Left alone, TPUs and GPUs multiply float32 in fewer bits.
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    formula = "...ik,...jk->...ij" if transposed else "...ik,...kj->...ij"
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SymmetricTrial(Trial):
    shape: tuple[int, ...]

    cost = "which computes at least 5/8 of each of Muon's symmetric products instead of about half"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        left = normal(random, self.shape, self.dtype)
        yield left, np.where(random.random(self.shape[-1]) < 0.5, left, -left)

    def kernel(self, *arguments: Any) -> jax.Array:
        from zerojax.kernels.symmetric_gpu import in_tiles  # Pallas is slow to import

        return in_tiles(*arguments)

    def plain(self, *arguments: Any) -> jax.Array:
        return product(*arguments, transposed=True)

    def tolerance(self, platform: str) -> float:
        return 1e-3  # the factors are exact, and the sums are in float32


def symmetric_trial(shape: tuple[int, ...], dtype: np.dtype) -> SymmetricTrial:
    """Its factors have several tiles, and more steps than the kernel's pipeline has stages."""
    sample = 2, *(shortened(size, 256) for size in shape[-2:])
    return SymmetricTrial(name="Mosaic symmetric product", dtype=dtype, shape=sample)
