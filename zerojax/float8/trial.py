"""The trial that float8 products pass on an accelerator before a step uses them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.float8.product import float8_dot
from zerojax.kernels.trials import Sample, Trial, normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Float8Trial(Trial):
    name: str = "float8 product"
    is_hand_written: bool = False

    operands = "activations", "weights"
    cost = "which multiplies in the compute dtype, at up to twice the time"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        """Float8 holds these values exactly, so that its rounding does not hide an error."""
        yield tuple(normal(random, shape, jnp.float8_e5m2).astype(self.dtype) for shape in ((384, 512), (512, 256)))

    def kernel(self, *arguments: Any) -> jax.Array:
        activations, weights = arguments
        return float8_dot(activations, weights, summed=((1,), (0,)), dtype=self.dtype)

    def plain(self, *arguments: Any) -> jax.Array:
        return jnp.matmul(*arguments)

    def tolerance(self, platform: str) -> float:
        return 0.03  # GPUs sum float8 products in fewer bits than float32's
