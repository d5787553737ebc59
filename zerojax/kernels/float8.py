"""A matrix product in float8, with both products of its backward pass.

An operand has one scale for each vector that the product sums over: an activation for each token, and a weight for each
output. No scale of the forward pass therefore depends on which tokens are multiplied together.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zerojax.kernels.trials import Sample, Trial, normal

NARROWEST = 64  # inputs and outputs of a matrix that is worth float8

_FORWARD, _GRADIENT = jnp.float8_e4m3fn, jnp.float8_e5m2
_EXPONENT_BITS = 0x7F800000
_SMALLEST = 2.0**-100  # stands for the largest magnitude among zeros


class _Quantized(NamedTuple):
    values: jax.Array  # in float8
    scales: jax.Array  # in float32, without the dims that share a scale


def float8_dot(lhs: jax.Array, rhs: jax.Array, summed: Sequence[Sequence[int]], dtype: DTypeLike) -> jax.Array:
    """`jnp.tensordot(lhs, rhs, summed)` in float8, with a result in `dtype`."""
    count = len(summed[0])
    lhs, rhs = jnp.moveaxis(lhs, summed[0], range(-count, 0)), jnp.moveaxis(rhs, summed[1], range(count))
    # Before its scales are applied, a result would overflow float16.
    unscaled = jnp.bfloat16 if lhs.dtype == rhs.dtype == dtype == jnp.bfloat16 else jnp.float32
    return _dot(lhs.astype(jnp.float32), rhs.astype(jnp.float32), count, unscaled).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _dot(lhs: jax.Array, rhs: jax.Array, count: int, unscaled: DTypeLike) -> jax.Array:
    """[rows..., summed...] times [summed..., columns...], with `count` summed dims."""
    return _forward(lhs, rhs, count, unscaled)[0]


def _forward(lhs: jax.Array, rhs: jax.Array, count: int, unscaled: DTypeLike) -> tuple[jax.Array, Any]:
    summed = tuple(range(lhs.ndim - count, lhs.ndim)), tuple(range(count))
    left, right = quantize(lhs, summed[0], _FORWARD), quantize(rhs, summed[1], _FORWARD)
    result = jax.lax.dot_general(
        left.values, right.values, dimension_numbers=(summed, ((), ())), preferred_element_type=unscaled
    )
    return _times_rows(result, left.scales) * right.scales, (left, right)


def _backward(count: int, unscaled: DTypeLike, operands: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """These products sum over the dims along which the other operand's scales vary, so the gradient takes those on."""
    left, right = operands
    rows, columns = tuple(range(left.scales.ndim)), tuple(range(left.scales.ndim, grad.ndim))

    def dot(lhs: jax.Array, rhs: jax.Array, lhs_dims: Sequence[int], rhs_dims: Sequence[int]) -> jax.Array:
        # The highest precision turns off cuBLAS's fast accumulation, which loses small terms of a long sum.
        dims = (lhs_dims, rhs_dims), ((), ())
        return jax.lax.dot_general(lhs, rhs, dims, precision="highest", preferred_element_type=unscaled)

    by_row = quantize(grad * right.scales, columns, _GRADIENT)
    by_column = quantize(_times_rows(grad, left.scales), rows, _GRADIENT)
    return (
        _times_rows(dot(by_row.values, right.values, columns, range(count, right.values.ndim)), by_row.scales),
        dot(left.values, by_column.values, rows, rows).astype(jnp.float32) * by_column.scales,
    )


_dot.defvjp(fwd=_forward, bwd=_backward)


def quantize(array: jax.Array, dims: tuple[int, ...], dtype: DTypeLike, axis: str | None = None) -> _Quantized:
    """A scale is a power of two, so it changes how a value is rounded only if the value underflows.

    An infinity or a NaN makes its scale infinite, and so reaches the result. If `array` is one device's shard, `axis`
    is the mesh axis that splits the `dims`.
    """
    largest = jnp.maximum(jnp.abs(array).max(dims), _SMALLEST)
    largest = jax.lax.pmax(largest, axis) if axis else largest
    rounded_down = (largest.view(jnp.int32) & _EXPONENT_BITS).view(jnp.float32)
    scales = rounded_down * 2.0 ** (2 - jnp.finfo(dtype).maxexp)  # the format's last binade is incomplete
    return _Quantized((array * jnp.expand_dims(1 / scales, dims)).astype(dtype), scales)


def _times_rows(array: jax.Array, scales: jax.Array) -> jax.Array:
    return array.astype(jnp.float32) * jnp.expand_dims(scales, range(scales.ndim, array.ndim))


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
