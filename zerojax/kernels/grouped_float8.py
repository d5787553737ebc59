"""A grouped product in float8, scaled as `zerojax.kernels.float8` scales a dense one.

The gradient of the rows is a float8 product too. That of the matrices stays in the compute dtype, since it sums over
rows, and a GPU multiplies float8 arrays only along their last dim.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.kernels.float8 import NARROWEST, quantize
from zerojax.kernels.grouped import KERNELS, GroupedTrial, grouped_trial, proven_product, unbatched
from zerojax.kernels.selection import kernel_platform, permits, stand_in
from zerojax.kernels.trials import Sample
from zerojax.sharding.axes import TENSOR

experts_in_float8 = jax.make_user_context(False)
"""Whether the loss that is being traced runs under `precision.float8`. No pass can see inside the experts' layer."""


def expert_product(kernel: str, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, split: int | None) -> jax.Array:
    """`proven_product`, in float8 if the step asks for that and the kernel passes its trial.

    `split` is the dim of the `matrices` of which this device has only its share of the tensor axis.
    """
    shape = [size * (jax.lax.axis_size(TENSOR) if dim == split else 1) for dim, size in enumerate(matrices.shape)]
    is_wanted = experts_in_float8.value and min(shape[1:]) >= NARROWEST and not stand_in.value
    if is_wanted and (kernel_platform() == "cpu" or permits(float8_trial(kernel, matrices.shape, rows.dtype))):
        return float8_product(kernel, rows, matrices, sizes, split)
    return proven_product(kernel, rows, matrices, sizes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 4))
def float8_product(
    kernel: str, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, split: int | None = None
) -> jax.Array:
    return _by_transposed(kernel, rows, matrices.mT, sizes, TENSOR if split == 1 else None)


def _backward(kernel: str, split: int | None, inputs: tuple[jax.Array, ...], d_result: jax.Array) -> tuple[Any, ...]:
    rows, matrices, sizes = inputs
    return (
        _by_transposed(kernel, d_result, matrices, sizes, TENSOR if split == 2 else None),
        unbatched(KERNELS[kernel].outer)(rows, d_result, sizes),
        None,
    )


float8_product.defvjp(lambda kernel, *inputs: (float8_product(kernel, *inputs), inputs[:3]), _backward)


def _by_transposed(kernel: str, rows: jax.Array, matrices: jax.Array, sizes: jax.Array, axis: str | None) -> jax.Array:
    """`rows` [m, k] times `matrices` [groups, n, k], where the mesh `axis` may split k."""
    left, right = (quantize(x.astype(jnp.float32), (x.ndim - 1,), jnp.float8_e4m3fn, axis) for x in (rows, matrices))
    unscaled = jnp.bfloat16 if rows.dtype == jnp.bfloat16 else jnp.float32  # float16 would overflow
    result = unbatched(KERNELS[kernel].product, transposed=True, dtype=unscaled)(left.values, right.values, sizes)
    groups = (sizes.cumsum()[:-1] <= jnp.arange(len(rows))[:, None]).sum(1)
    return (result * left.scales[:, None] * right.scales[groups]).astype(rows.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Float8Trial(GroupedTrial):
    cost = "which multiplies in the compute dtype"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        """Float8 holds these values exactly, so that its rounding does not hide an error."""
        for *operands, sizes in super().samples(random):
            yield *(x.astype(jnp.float8_e5m2).astype(self.dtype) for x in operands), sizes

    def kernel(self, *arguments: Any) -> jax.Array:
        return float8_product(self.choice, *arguments)

    def tolerance(self, platform: str) -> float:
        return 0.03  # GPUs sum float8 products in fewer bits than float32's


def float8_trial(kernel: str, shape: tuple[int, ...], dtype: np.dtype) -> GroupedTrial:
    plain = grouped_trial(kernel, shape, dtype)
    return dataclasses.replace(_Float8Trial(**vars(plain)), name=f"float8 {plain.name}")
