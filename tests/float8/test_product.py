"""One float8 product and its derivative, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import normal
from zerojax.float8.product import float8_dot

X, W, GRAD = normal(0, x=(24, 32), w=(32, 16), grad=(24, 16)).values()


def rounded(array, bits):
    """To so many significant bits, with no limit on the exponent."""
    fraction, exponent = np.frexp(np.float64(array))
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)


@jax.jit
def all_three(x, w, grad):
    y, pull_back = jax.vjp(lambda x, w: float8_dot(x, w, ([1], [0]), x.dtype), x, w)
    return y, *pull_back(grad)


def assert_near(actual, expected, tolerance):
    """Relative to each row's largest magnitude."""
    largest = np.abs(expected).max(-1, keepdims=True)
    assert np.all(np.abs(np.float64(actual) - expected) <= tolerance * largest)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-8), ("float16", 2**-10)])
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


def test_any_dims_may_be_summed():
    a, b = normal(1, a=(4, 3, 5, 2), b=(5, 6, 4)).values()
    actual = jax.jit(lambda a, b: float8_dot(a, b, ([2, 0], [0, 2]), a.dtype))(a, b)
    assert_near(actual, np.tensordot(rounded(a, 4), rounded(b, 4), ([2, 0], [0, 2])), 1e-5)
