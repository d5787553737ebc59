"""The norm's Triton kernel against NumPy, with the blocks that each size selects.

| choice | branches |
|---|---|
| tiles | part of one; whole ones; a last one that overhangs; more than there are blocks |
| order | 1, 2 and ∞; XLA takes the others |
| dtype | float32, bfloat16 and float16 |
"""

import itertools
import json
import math

import jax
import numpy as np
import pytest

from tests.common import ROOT, finish, start_python

pytestmark = pytest.mark.triton

TILE, BLOCKS = 4096, 1056
DTYPES, ORDERS = ("float32", "bfloat16", "float16"), (1, 2, math.inf)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("p", ORDERS)
def test_the_kernel_lowers_for_cuda(p, dtype):
    from zerojax.kernels import norm_triton

    traced = norm_triton.total.trace(jax.ShapeDtypeStruct((3001, 4099), dtype), p, compute_capability=90)
    assert "triton_kernel_call" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_xla_takes_other_orders():
    from zerojax.kernels import norm_triton

    np.testing.assert_allclose(norm_triton.total(np.float32([3, -4]), 3.5), 3**3.5 + 4**3.5, rtol=2e-6)


def check(cases):
    """Compares the norms in Triton's interpreter with NumPy's. Returns the blocks and turns that each size takes."""
    status, output = finish(start_python("-m", "tests.kernels.interpret_triton", json.dumps(cases), cwd=ROOT))
    assert status == 0, output
    results = json.loads(output.splitlines()[-1])
    for case, (ours, exact, *_) in zip(cases, results, strict=True):
        np.testing.assert_allclose(ours, exact, rtol=2e-6, equal_nan=True, err_msg=str(case))
    return {case[0]: tuple(result[2:]) for case, result in zip(cases, results, strict=True)}


def test_the_kernel_gives_float64s_value_in_a_tile_for_each_block():
    launches = {1: (1, 1), TILE - 1: (1, 1), TILE: (1, 1), TILE + 1: (2, 1), 3 * TILE: (3, 1)}
    assert check(list(itertools.product(launches, DTYPES, ORDERS, (False, True)))) == launches


@pytest.mark.slow
def test_the_kernel_gives_float64s_value_when_blocks_take_turns():
    size = BLOCKS * TILE + 1
    assert check([(size, dtype, p, False) for dtype, p in zip(DTYPES, ORDERS, strict=True)]) == {size: (BLOCKS, 2)}
