"""The norm's Triton kernel for NVIDIA GPUs. Importing it needs the `triton` extra."""

import functools
import inspect
import math

import jax
import jax_triton
import triton
import triton.language as tl

from zerojax.kernels import powers

TILE = 4096
_MAX_BLOCKS = 1056  # eight for each of an H100's multiprocessors
# jax-triton 0.3, the last release that supports Triton 3.6, calls this argument `out_shape`.
_OUT_KEYWORD = "out_type" if "out_type" in inspect.signature(jax_triton.triton_call).parameters else "out_shape"


@triton.jit
def power_sum_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.constexpr,
    iterations: tl.constexpr,
    p: tl.constexpr,  # 1, 2, or 0 for the maximum
    tile: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    accumulator = tl.zeros((tile,), dtype=tl.float32)
    for iteration in range(iterations):
        offsets = (block + iteration * tl.num_programs(0)).to(tl.int64) * tile + tl.arange(0, tile)
        x = tl.abs(tl.load(x_ptr + offsets, mask=offsets < size, other=0.0).to(tl.float32))
        if p == 0:
            accumulator = tl.maximum(accumulator, x, propagate_nan=tl.PropagateNan.ALL)
        elif p == 1:
            accumulator += x
        else:
            accumulator += x * x
    if p == 0:
        tl.store(out_ptr + block, tl.max(accumulator.to(tl.int32, bitcast=True), axis=0))
    else:
        tl.store(out_ptr + block, tl.sum(accumulator, axis=0))


def launch_arguments(size: int, p: float) -> tuple[int, dict[str, int]]:
    """The number of blocks and the kernel's constants, for an array of `size` elements."""
    tiles = math.ceil(size / TILE)
    blocks = min(tiles, _MAX_BLOCKS)
    return blocks, {
        "size": size,
        "iterations": math.ceil(tiles / blocks),
        "p": 0 if p == math.inf else int(p),
        "tile": TILE,
    }


@functools.partial(jax.jit, static_argnames=("p", "compute_capability"))
def total(x: jax.Array, p: float, *, compute_capability: int | None = None) -> jax.Array:
    """Σ|x|ᵖ, or max|x|, of a non-empty array on one device.

    `compute_capability`, such as 90, lets this lower on a machine with no GPU.
    """
    if p not in (1, 2, math.inf):
        return powers.total(x, p)
    blocks, constants = launch_arguments(x.size, p)
    partials = jax_triton.triton_call(
        x,
        kernel=power_sum_kernel,
        grid=(blocks,),
        num_warps=8,
        compute_capability=compute_capability,
        **{_OUT_KEYWORD: jax.ShapeDtypeStruct((blocks,), powers.term_dtype(p))},
        **constants,
    )
    return powers.reduce(partials, p)
