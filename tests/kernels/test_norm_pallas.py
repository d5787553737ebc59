"""The norm's two Pallas kernels in their interpreters, against NumPy, with the blocks that each shape selects.

| kernel | choice | branches |
|---|---|---|
| TPU | columns, rows, stack | each in one block; in several that divide it; with a last one that overhangs |
| TPU | dtype | float32 and bfloat16 are read in place; others are converted |
| GPU | tiles | none; whole ones; a remainder; more than there are blocks; too many to index |
| GPU | order | 1, 2 and ∞; XLA takes the others |
| GPU | dtype | float32, bfloat16 and float16 are read in place; others are converted |
"""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from tests.common import normal
from zerojax import global_norm
from zerojax.kernels import norm_gpu, norm_tpu, powers

TILE, BLOCKS = 4096, 1056
ON_TPU = functools.partial(norm_tpu.total, interpret=True)
ON_GPU = functools.partial(norm_gpu.total, interpret=InterpretGPUParams())

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def values(shape, dtype):
    """The last is the largest in magnitude, so that a maximum too depends on the last block."""
    x = np.array(normal(0, x=shape)["x"] * 4)
    x.flat[-1] = -32
    return x.astype(dtype)


def check(kernel, x, p):
    magnitudes = np.abs(x.astype(np.float64))
    expected = magnitudes.max() if p == math.inf else np.sum(magnitudes**p)
    np.testing.assert_allclose(powers.as_float(kernel(x, p), p), expected, rtol=2e-6)


def check_nan(kernel, x, p):
    x.flat[x.size // 2] = np.nan
    assert np.isnan(powers.as_float(kernel(x, p), p))


def grid(kernel, x, p):
    """The number of blocks along each dim, or None if no kernel is launched."""
    found = re.search(r"\bgrid=\(([\d, ]+)\)", str(kernel.trace(x, p).jaxpr))
    return found and tuple(map(int, re.findall(r"\d+", found[1])))


@pytest.mark.parametrize(
    ("shape", "dtype", "p", "blocks"),
    [
        pytest.param((), jnp.float32, 1, (1, 1, 1), id="a scalar"),
        pytest.param((128, 2048), jnp.float32, 2, (1, 1, 1), id="the largest single block"),
        pytest.param((4096,), jnp.bfloat16, 2, (1, 1, 2), id="columns that divide"),
        pytest.param((2049,), jnp.float32, math.inf, (1, 1, 2), id="columns overhang"),
        pytest.param((4096, 5), jnp.float16, 2, (1, 2, 1), id="rows that divide"),
        pytest.param((2049, 5), jnp.bfloat16, 1, (1, 2, 1), id="rows overhang"),
        pytest.param((673, 257), jnp.float32, 3.5, (1, 2, 1), id="rows rounded down to whole sublanes"),
        pytest.param((2, 128, 2, 3), jnp.float8_e4m3fn, 1, (2, 1, 1), id="a stack that divides"),
        pytest.param((129, 2, 3), jnp.bfloat16, math.inf, (2, 1, 1), id="the stack overhangs"),
        pytest.param((9, 1, 2049), jnp.float32, 1, (2, 1, 2), id="the stack and columns overhang"),
        pytest.param((2, 129, 2049), jnp.float32, 2, (2, 2, 2), id="rows and columns overhang in a stack"),
    ],
)
def test_the_tpu_kernel_gives_float64s_value_in_any_blocks(shape, dtype, p, blocks):
    x = values(shape, dtype)
    assert grid(norm_tpu.total, x, p) == blocks
    assert "tpu_custom_call" in norm_tpu.total.trace(x, p).lower(lowering_platforms=("tpu",)).as_text()
    check(ON_TPU, x, p)
    check_nan(ON_TPU, x, p)


@pytest.mark.parametrize(
    ("shape", "dtype", "p", "blocks"),
    [
        pytest.param((TILE - 1,), jnp.float32, 2, None, id="less than a tile"),
        pytest.param((TILE,), jnp.float32, 3.5, None, id="another order"),
        pytest.param((TILE,), jnp.float16, 2, (1,), id="one tile"),
        pytest.param((2, TILE + 1), jnp.float32, 1, (2,), id="a remainder"),
        pytest.param((2, TILE), jnp.bfloat16, math.inf, (2,), id="the maximum in a tile"),
        slow((TILE + 1,), jnp.float8_e4m3fn, math.inf, (1,), id="the maximum in the remainder, converted"),
    ],
)
def test_the_gpu_kernel_gives_float64s_value_in_a_tile_for_each_block(shape, dtype, p, blocks):
    x = values(shape, dtype)
    assert grid(norm_gpu.total, x, p) == blocks
    assert ("@mosaic_gpu" in norm_gpu.total.trace(x, p).lower(lowering_platforms=("cuda",)).as_text()) == bool(blocks)
    check(ON_GPU, x, p)
    check_nan(ON_GPU, x, p)


@pytest.mark.parametrize(
    ("size", "dtype", "p"),
    [
        pytest.param((2 * BLOCKS + 1) * TILE + 1, jnp.bfloat16, 2, id="two turns or three"),
        slow((BLOCKS + 1) * TILE, jnp.float32, math.inf, id="one turn or two"),
    ],
)
def test_the_gpu_kernel_gives_float64s_value_when_blocks_take_turns(size, dtype, p):
    x = values(size, dtype)
    assert grid(norm_gpu.total, x, p) == (BLOCKS,)
    check(ON_GPU, x, p)


@pytest.mark.parametrize(("size", "blocks"), [(2**31 - 1, (BLOCKS,)), (2**31, None)])
def test_the_gpu_kernel_leaves_to_xla_what_32_bits_cannot_index(size, blocks):
    assert grid(norm_gpu.total, jax.ShapeDtypeStruct((size,), jnp.bfloat16), 2) == blocks


@pytest.mark.parametrize("p", [1, 2, 3.5, math.inf])
def test_the_norm_of_each_order_has_float64s_gradient(p):
    """All backends share one derivative, which has no blocks."""
    leaves = [values((3, 5), dtype) / 2**index for index, dtype in enumerate((np.float32, jnp.bfloat16, np.float16))]
    norm, grads = jax.jit(jax.value_and_grad(lambda leaves: global_norm(leaves, ord=p, backend="pallas")))(leaves)
    wide = np.array([leaf.astype(np.float64) for leaf in leaves])
    exact = np.linalg.norm(wide.ravel(), p)
    np.testing.assert_allclose(norm, exact, rtol=2e-6)
    for leaf, grad, expected in zip(leaves, grads, np.sign(wide) * (np.abs(wide) / exact) ** (p - 1), strict=True):
        limits = jnp.finfo(leaf.dtype)
        assert grad.dtype == leaf.dtype
        tolerances = {"rtol": max(float(limits.eps), 1e-5), "atol": float(limits.smallest_subnormal)}
        np.testing.assert_allclose(np.asarray(grad, np.float64), expected, **tolerances)
