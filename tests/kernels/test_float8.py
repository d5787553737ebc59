"""One float8 product and its derivative, against NumPy in float64.

It has no blocks. Its products are in bfloat16 if both operands and the result are, and otherwise in float32.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import normal
from zerojax.kernels.float8 import float8_dot

X, W, GRAD = normal(0, x=(24, 32), w=(32, 16), grad=(24, 16)).values()
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-8, "float16": 2**-10}


def rounded(array, bits):
    """To so many significant bits, with no limit on the exponent."""
    fraction, exponent = np.frexp(np.float64(array))
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)


@functools.partial(jax.jit, static_argnames="summed")
def all_three(x, w, grad, summed=((1,), (0,))):
    y, pull_back = jax.vjp(lambda x, w: float8_dot(x, w, summed, grad.dtype), x, w)
    return y, *pull_back(grad)


def assert_near(actual, expected, tolerance):
    """Relative to each row's largest magnitude."""
    largest = np.abs(expected).max(-1, keepdims=True)
    assert np.all(np.abs(np.float64(actual) - expected) <= tolerance * largest)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES.items())
def test_operands_keep_four_bits_and_gradients_three(dtype, tolerance):
    x, w, grad = (jnp.asarray(array, dtype) for array in (X, W, GRAD))
    results = all_three(x, w, grad)
    assert {result.dtype for result in results} == {x.dtype}
    x, w, grad = rounded(x, 4), rounded(w, 4), rounded(grad, 3)
    for actual, expected in zip(results, (x @ w, grad @ w.T, x.T @ grad), strict=True):
        assert_near(actual, expected, tolerance)


def test_tokens_far_apart_in_size_do_not_disturb_each_other():
    sizes = np.float32(10.0 ** np.arange(-12, 12))[:, None]
    x, grad = X * sizes, GRAD / sizes
    x[5], grad[7] = 0, 0
    y, dx, dw = all_three(x, W, grad)
    halves = [all_three(x[rows], W, grad[rows]) for rows in (slice(12), slice(12, 24))]
    assert_near(y, rounded(x, 4) @ rounded(W, 4), 1e-5)
    assert_near(dx, rounded(grad, 3) @ rounded(W, 4).T, 1e-5)
    assert_near(dw, rounded(x, 4).T @ rounded(grad, 3), 1e-5)
    assert_near(halves[0][2] + halves[1][2], dw, 1e-6)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_overflow_reaches_the_results(bad):
    spoiled = np.zeros_like(GRAD)
    spoiled[3, 4] = bad
    assert not any(np.isfinite(result).all() for result in all_three(X, W, GRAD + spoiled)[1:])
    assert not np.isfinite(all_three(X + np.tile(spoiled, 2), W, GRAD)[0][3]).any()


@pytest.mark.parametrize(
    ("dtypes", "result"),
    [(("bfloat16", "bfloat16"), "float32"), (("bfloat16", "float32"), "float32"), (("float32", "float16"), "bfloat16")],
    ids=str,
)
def test_mixed_dtypes_round_each_result_only_to_its_own(dtypes, result):
    x, w, grad = (jnp.asarray(array, dtype) for array, dtype in zip((X, W, GRAD), (*dtypes, result), strict=True))
    results = all_three(x, w, grad)
    assert [each.dtype for each in results] == [result, *dtypes]
    x, w, grad = rounded(x, 4), rounded(w, 4), rounded(grad, 3)
    for actual, expected in zip(results, (x @ w, grad @ w.T, x.T @ grad), strict=True):
        assert_near(actual, expected, TOLERANCES[actual.dtype.name])


@pytest.mark.parametrize(
    ("formula", "summed"),
    [
        pytest.param("abcd,cea->bde", ((2, 0), (0, 2)), id="two summed dims out of order"),
        pytest.param("abc,cde->abde", ((2,), (0,)), id="two dims of rows and two of columns"),
        pytest.param("a,ba->b", ((0,), (1,)), id="no rows"),
        pytest.param("ab,b->a", ((1,), (0,)), id="no columns"),
    ],
)
def test_any_dims_may_be_summed(formula, summed):
    dims, sizes = re.split(",|->", formula), {"a": 4, "b": 3, "c": 5, "d": 2, "e": 6}
    x, w, grad = normal(1, **{each: [sizes[dim] for dim in each] for each in dims}).values()
    results = all_three(x, w, grad, summed=summed)
    x, w, grad = rounded(x, 4), rounded(w, 4), rounded(grad, 3)
    expected_results = (
        np.einsum(formula, x, w),
        np.einsum("{2},{1}->{0}".format(*dims), grad, w),
        np.einsum("{0},{2}->{1}".format(*dims), x, grad),
    )
    for actual, expected in zip(results, expected_results, strict=True):
        assert_near(actual, expected, 1e-5)
