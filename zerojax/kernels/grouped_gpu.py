"""Pallas kernels for Hopper GPUs, in Mosaic GPU: the gradient of a grouped product's matrices, and a float8 product.

JAX has a kernel for the first, `transposed_ragged_dot`, but skips the test of its values, which fails.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_TILE = 128  # rows and columns of the result that one block sums: 128 registers for each thread of a warpgroup
_DEPTH = 64  # rows of the factors in one step
_STAGES = 3  # steps in shared memory at once: 96 KiB, so that two blocks fit on a multiprocessor
_EDGE_STEPS = 2  # a group has less than a step's rows before its whole steps, and less than a step's after them


def grouped_outer(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
    """leftᵀ · right over each group's rows, summed in float32. The factors have 16 bits, and dims that 128 divides.

    The kernel reads in place the steps that lie wholly within a group. XLA gathers the group's other rows, its edges,
    and fills them up with zeros. So the kernel masks nothing, and never sees a row of another group.
    """
    ends = sizes.cumsum(dtype=jnp.int32)
    starts = ends - sizes.astype(jnp.int32)
    first_steps = -(-starts // _DEPTH)
    step_counts = jnp.maximum(ends // _DEPTH - first_steps, 0)
    edges = starts[:, None] + jnp.arange(_EDGE_STEPS * _DEPTH)  # [groups, rows]
    edges += jnp.where(edges < first_steps[:, None] * _DEPTH, 0, step_counts[:, None] * _DEPTH)
    edges = jnp.where(edges < ends[:, None], edges, len(left)).ravel()
    left_edges, right_edges = (factor.at[edges].get(mode="fill", fill_value=0) for factor in (left, right))
    return plgpu.kernel(
        _grouped_outer_kernel,
        out_type=jax.ShapeDtypeStruct((len(sizes), left.shape[1], right.shape[1]), left.dtype),
        grid=(len(sizes), left.shape[1] // _TILE, right.shape[1] // _TILE),
        grid_names=("group", "row", "column"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(first_steps, step_counts, left, right, left_edges, right_edges)


def _grouped_outer_kernel(
    first_steps: jax.Ref,
    step_counts: jax.Ref,
    left: jax.Ref,
    right: jax.Ref,
    left_edges: jax.Ref,
    right_edges: jax.Ref,
    out: jax.Ref,
) -> None:
    """Each block computes one tile of one group's matrix."""
    group, row, column = map(jax.lax.axis_index, ("group", "row", "column"))

    def multiply(sum_ref: Any) -> jax.Array:
        def step(_: Any, left_tile: Any, right_tile: jax.Ref) -> None:
            plgpu.wgmma(sum_ref, left_tile.transpose((1, 0)), right_tile)
            plgpu.wgmma_wait(1)  # for the step before, whose buffers the pipeline now refills

        def add(*factors: jax.Ref, first: jax.Array, count: Any) -> None:
            bands = [_band(first, row), _band(first, column)]
            plgpu.emit_pipeline(step, grid=(count,), in_specs=bands, max_concurrent_steps=_STAGES)(*factors)
            plgpu.wgmma_wait(0)  # for the last step, whose buffers are free from here on

        add(left, right, first=first_steps[group], count=step_counts[group])
        add(left_edges, right_edges, first=group * _EDGE_STEPS, count=_EDGE_STEPS)
        return sum_ref[...]

    _store(pl.run_scoped(multiply, plgpu.ACC((_TILE, _TILE), jnp.float32)), out.at[group, _tile(row), _tile(column)])


def _band(first: jax.Array, index: jax.Array) -> plgpu.BlockSpec:
    """A factor's columns for one tile, step by step. A product still reads its buffer while the next one is issued."""
    return plgpu.BlockSpec(
        (_DEPTH, _TILE), lambda step: (first + step, index), transforms=_swizzled(jnp.bfloat16), delay_release=1
    )


def widening_product(rows: jax.Array, matrices: jax.Array, sizes: jax.Array, dtype: Any) -> jax.Array:
    """Float8 `rows` [m, k] times their groups' `matrices` [groups, n, k], in `dtype`. 128 divides all three dims.

    Each tile of rows is multiplied once for each group that has rows in it, and every such result is stored. XLA then
    picks each row's own, so the kernel masks nothing.
    """
    ends, count = sizes.cumsum(dtype=jnp.int32), len(rows) // _TILE
    own_groups = (ends[:-1] <= jnp.arange(len(rows))[:, None]).sum(1, dtype=jnp.int32)
    # From one visit to the next, either the tile or the group goes up by one, so a visit's number is their sum.
    visits = jnp.arange(count + len(sizes) - 1, dtype=jnp.int32)
    first_visits = jnp.minimum(ends[:-1] // _TILE, count - 1) + jnp.arange(1, len(sizes))
    groups = (first_visits <= visits[:, None]).sum(1, dtype=jnp.int32)
    by_visit = plgpu.kernel(
        _widening_kernel,
        out_type=jax.ShapeDtypeStruct((len(visits) * _TILE, matrices.shape[1]), dtype),
        grid=(len(visits), matrices.shape[1] // _TILE),
        grid_names=("visit", "column"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(groups, rows, matrices)
    return by_visit[jnp.arange(len(rows)) + own_groups * _TILE]


def _widening_kernel(groups: jax.Ref, rows: jax.Ref, matrices: jax.Ref, out: jax.Ref) -> None:
    visit, column = map(jax.lax.axis_index, ("visit", "column"))
    group = groups[visit]

    def multiply(sum_ref: Any) -> jax.Array:
        def step(_: Any, left_tile: jax.Ref, right_tile: Any) -> None:
            plgpu.wgmma(sum_ref, left_tile, right_tile.transpose((1, 0)))
            plgpu.wgmma_wait(1)  # for the step before, whose buffers the pipeline now refills

        def along(index: jax.Array) -> plgpu.BlockSpec:
            return plgpu.BlockSpec(
                (_TILE, _TILE), lambda step: (index, step), transforms=_swizzled(rows.dtype), delay_release=1
            )

        steps, specs = rows.shape[1] // _TILE, [along(visit - group), along(column)]
        plgpu.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=_STAGES)(rows, matrices.at[group])
        plgpu.wgmma_wait(0)
        return sum_ref[...]

    _store(pl.run_scoped(multiply, plgpu.ACC((_TILE, _TILE), jnp.float32)), out.at[_tile(visit), _tile(column)])


def _store(tile: jax.Array, target: Any) -> None:
    def through(tile_ref: Any) -> None:
        tile_ref[...] = tile.astype(target.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile_ref, target)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, plgpu.SMEM((_TILE, _TILE), target.dtype, transforms=_swizzled(target.dtype)))


def _tile(index: jax.Array) -> Any:
    return pl.ds(index * _TILE, _TILE)


def _swizzled(dtype: Any) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
