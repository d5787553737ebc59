"""The norm's Pallas kernel for NVIDIA GPUs from Hopper on, in Mosaic GPU."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from zerojax.kernels import powers

_TILE = 4096  # 32 elements for each thread of a warpgroup: eight 16-byte loads of float32 in flight
_MAX_BLOCKS = 1056  # eight for each of an H100's multiprocessors


@functools.partial(jax.jit, static_argnames=("p", "interpret"))
def total(x: jax.Array, p: float, *, interpret: Any = None) -> jax.Array:
    """Σ|x|ᵖ, or max|x|, of an array on one device.

    Block b reads tiles b, b + blocks, ... from global memory straight into registers and writes one
    partial result. XLA reduces the last, incomplete tile.
    """
    if x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        x = x.astype(jnp.float32)
    flat = x.reshape(-1)
    tiles = flat.size // _TILE
    # Mosaic GPU indexes in 32 bits, and cannot raise to an arbitrary power.
    if tiles == 0 or flat.size >= 2**31 or p not in (1, 2, math.inf):
        return powers.total(x, p)
    blocks = min(tiles, _MAX_BLOCKS)

    def power_sum_kernel(x_ref: jax.Ref, out_ref: jax.Ref) -> None:
        block = jax.lax.axis_index("block")

        def tile(iteration: jax.Array | int) -> jax.Array:
            return powers.terms(x_ref[pl.ds((block + iteration * blocks) * _TILE, _TILE)], p)

        iterations = jax.lax.div(tiles - 1 - block, jnp.int32(blocks)) + 1
        accumulator = jax.lax.fori_loop(
            1, iterations, lambda iteration, accumulator: powers.combine(accumulator, tile(iteration), p), tile(0)
        )
        out_ref[block] = powers.reduce(accumulator, p)

    partials = plgpu.kernel(
        power_sum_kernel,
        out_type=jax.ShapeDtypeStruct((blocks,), powers.term_dtype(p)),
        grid=(blocks,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(flat)
    return powers.combine(powers.reduce(partials, p), powers.total(flat[tiles * _TILE :], p), p)
