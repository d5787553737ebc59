"""The symmetric product as a Pallas kernel for Hopper GPUs, in Mosaic GPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_TILE = 128  # rows and columns of the result that one block sums: 128 registers for each thread of a warpgroup
_DEPTH = 64  # columns of the factors in one step: 128 bytes, which is the widest swizzle
_STAGES = 3  # steps in shared memory at once: 96 KiB, so that two blocks fit on a multiprocessor


@functools.partial(jax.jit, static_argnames="interpret")
def in_tiles(left: jax.Array, right: jax.Array, *, interpret: Any = None) -> jax.Array:
    """left · rightᵀ in float32, for 16-bit factors [..., rows, columns] whose product is symmetric.

    Each block computes one tile of the result. Those below the diagonal return at once, and XLA mirrors the others
    in the pass that next reads the result.
    """
    *stack, size, depth = left.shape
    padding = [(0, 0), (0, -size % _TILE), (0, -depth % _DEPTH)]
    left, right = (jnp.pad(factor.reshape(-1, size, depth), padding) for factor in (left, right))
    count, tiles, steps = len(left), pl.cdiv(size, _TILE), pl.cdiv(depth, _DEPTH)

    def symmetric_kernel(left_ref: jax.Ref, right_ref: jax.Ref, out_ref: jax.Ref) -> None:
        matrix, row, column = map(jax.lax.axis_index, ("matrix", "row", "column"))

        def multiply(sum_ref: Any) -> jax.Array:
            def step(_: Any, left_tile: jax.Ref, right_tile: Any) -> None:
                plgpu.wgmma(sum_ref, left_tile, right_tile.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # for the step before, whose buffers the pipeline now refills

            plgpu.emit_pipeline(
                step,
                grid=(steps,),
                in_specs=[_band(row, left.dtype), _band(column, right.dtype)],
                max_concurrent_steps=_STAGES,
            )(left_ref.at[matrix], right_ref.at[matrix])
            return sum_ref[...]

        def store(tile: jax.Array, tile_ref: Any) -> None:
            tile_ref[...] = tile
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                tile_ref, out_ref.at[matrix, pl.ds(row * _TILE, _TILE), pl.ds(column * _TILE, _TILE)]
            )
            plgpu.wait_smem_to_gmem(0)

        @pl.when(row <= column)
        def _() -> None:
            tile = pl.run_scoped(multiply, plgpu.ACC(shape=(_TILE, _TILE), dtype=jnp.float32))
            staging = plgpu.SMEM(shape=(_TILE, _TILE), dtype=jnp.float32, transforms=_swizzled(jnp.float32))
            pl.run_scoped(functools.partial(store, tile), staging)

    upper = plgpu.kernel(
        symmetric_kernel,
        out_type=jax.ShapeDtypeStruct((count, tiles * _TILE, tiles * _TILE), jnp.float32),
        grid=(count, tiles, tiles),
        grid_names=("matrix", "row", "column"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(left, right)
    return _mirrored(upper[:, :size, :size]).reshape(*stack, size, size)


def _mirrored(upper: jax.Array) -> jax.Array:
    """The symmetric matrices with these upper triangles. What lies below the diagonal was never written."""
    row, column = (jax.lax.broadcasted_iota(jnp.int32, upper.shape, dim) for dim in (1, 2))
    return jnp.where(row <= column, upper, upper.mT)


def _band(index: jax.Array, dtype: Any) -> plgpu.BlockSpec:
    """A factor's rows for one tile, step by step. A product still reads its buffer while the next one is issued."""
    return plgpu.BlockSpec(
        block_shape=(_TILE, _DEPTH), index_map=lambda step: (index, step), transforms=_swizzled(dtype), delay_release=1
    )


def _swizzled(dtype: Any) -> tuple[Any, ...]:
    tile = (8, 128 // jnp.dtype(dtype).itemsize)
    return plgpu.TilingTransform(tiling=tile), plgpu.SwizzleTransform(swizzle=128)  # type: ignore[abstract]
