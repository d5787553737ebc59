"""The norm's Pallas kernel for TPUs."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from zerojax.kernels import powers

_BLOCK_ELEMENTS = 256 * 1024  # 1 MiB of float32: two buffers and the temporaries fit every TPU's VMEM
_MAX_COLUMNS = 2048
_LANES = 128
_SUBLANES = 16  # the rows in a bfloat16 tile, which is a multiple of those in a float32 tile


def tiling(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The three dims in which the kernel views an array, and those of a block.

    A TPU tiles the last two dims, so a reshape that keeps them copies nothing.
    """
    count, (rows, columns) = math.prod(shape[:-2]), (1, 1, *shape)[-2:]
    block_columns = min(columns, _MAX_COLUMNS)
    padded_columns = pl.cdiv(block_columns, _LANES) * _LANES
    block_rows = min(rows, _BLOCK_ELEMENTS // padded_columns // _SUBLANES * _SUBLANES)
    padded_rows = pl.cdiv(block_rows, _SUBLANES) * _SUBLANES
    block_count = min(count, _BLOCK_ELEMENTS // (padded_rows * padded_columns))
    return (count, rows, columns), (block_count, block_rows, block_columns)


@functools.partial(jax.jit, static_argnames=("p", "interpret"))
def total(x: jax.Array, p: float, *, interpret: bool = False) -> jax.Array:
    """Σ|x|ᵖ, or max|x|, of a non-empty array on one device, read once in blocks."""
    if x.dtype not in (jnp.float32, jnp.bfloat16):
        x = x.astype(jnp.float32)  # Mosaic cannot load other floating-point dtypes
    shape, block = tiling(x.shape)
    x, block_columns = x.reshape(shape), block[2]
    partials = pl.pallas_call(
        functools.partial(_kernel, shape=x.shape, p=p),
        out_shape=jax.ShapeDtypeStruct((1, block_columns), powers.term_dtype(p)),
        grid=tuple(pl.cdiv(size, step) for size, step in zip(x.shape, block, strict=True)),
        in_specs=[pl.BlockSpec(block_shape=block, index_map=lambda *index: index)],
        out_specs=pl.BlockSpec(block_shape=(1, block_columns), index_map=lambda *_: (0, 0)),
        interpret=interpret,
        name="power_sum",
    )(x)
    return powers.reduce(partials, p)


def _kernel(x_ref: jax.Ref, out_ref: jax.Ref, *, shape: tuple[int, ...], p: float) -> None:
    # A TPU runs the grid sequentially, so every input block can accumulate into one output block.
    @pl.when(sum(pl.program_id(dim) for dim in range(3)) == 0)
    def _() -> None:
        out_ref[...] = jnp.zeros(out_ref.shape, out_ref.dtype)

    values = powers.terms(x_ref[...], p)
    for dim, (size, step) in enumerate(zip(shape, values.shape, strict=True)):
        if size % step:  # the last block extends past the array, where its values are undefined
            position = pl.program_id(dim) * step + jax.lax.broadcasted_iota(jnp.int32, values.shape, dim)
            values = jnp.where(position < size, values, 0)
    columns = powers.reduce(powers.reduce(values, p, axis=0), p, axis=0)
    out_ref[...] = powers.combine(out_ref[...], columns[None], p)
