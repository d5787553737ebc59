"""An MLP in tiles, with its value and gradients against NumPy, at the lengths that select each branch.

| choice | branches |
|---|---|
| tiles | none up to 32768 positions on a context shard; the fewest; more, if they divide; the fewest with padding |
| layout | one device; rows split; positions split over the context or tensor axis; positions that do not divide |
| dtype | float32; bfloat16 and float16, whose tiles' gradients add up in float32 |
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import collectives, normal
from zerojax.config.schema import MeshConfig
from zerojax.models import in_tiles
from zerojax.sharding.hints import shard_tokens
from zerojax.sharding.mesh import make_mesh

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def mlp(up, down, x):
    return jnp.tanh(x @ up) @ down


def numpy_results(up, down, x, d_y):
    hidden = np.tanh(x @ up)
    d_hidden, positions = d_y @ down.T * (1 - hidden**2), ([0, 1], [0, 1])
    return hidden @ down, np.tensordot(x, d_hidden, positions), np.tensordot(hidden, d_y, positions), d_hidden @ up.T


def check(rows, length, dtype=np.float32):
    """Compares the value and every gradient with NumPy's. Returns the length that the MLP saw, and the program."""
    arrays = normal(0, up=(3, 4), down=(4, 2), x=(rows, length, 3), d_y=(rows, length, 2))
    arrays, lengths = [(array / 2).astype(dtype) for array in arrays.values()], set()

    def watched(up, down, x):
        lengths.add(x.shape[1])
        return mlp(up, down, x)

    def results(up, down, x, d_y):
        y, pull_back = jax.vjp(lambda up, down, x: in_tiles(watched, (up, down), shard_tokens(x)), up, down, x)
        return y, *pull_back(d_y)

    compiled = jax.jit(results).lower(*arrays).compile()
    expected_results = numpy_results(*(array.astype(np.float64) for array in arrays))
    for name, actual, expected in zip(("y", "up", "down", "x"), compiled(*arrays), expected_results, strict=True):
        assert actual.dtype == dtype
        bound = max(2 * float(jnp.finfo(dtype).eps), 1e-5) * np.abs(expected).max()
        np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=bound, err_msg=name)
    (seen,) = lengths
    return seen, compiled.as_text()


@pytest.mark.parametrize(
    ("length", "dtype", "tile"),
    [
        pytest.param(32768, np.float32, 32768, id="the longest without tiles"),
        pytest.param(32769, np.float32, 10923, id="three tiles"),
        pytest.param(32770, jnp.bfloat16, 6554, id="five tiles that divide"),
        pytest.param(32771, np.float16, 10924, id="three tiles with padding"),
    ],
)
def test_any_number_of_tiles_gives_numpys_value_and_gradients(length, dtype, tile):
    assert check(2, length, dtype)[0] == tile


@pytest.mark.parametrize(
    ("axes", "rows", "length", "tile"),
    [
        pytest.param({"context": 4}, 1, 4 * 32771, 4 * 10924, id="padded on each context shard"),
        slow({"context": 2}, 2, 2 * 32768, 2 * 32768, id="short on each context shard"),
        slow({"tensor": 2}, 2, 32772, 2 * 5462, id="rows split, and positions over the tensor axis"),
        slow({"context": 2, "tensor": 2}, 1, 2 * 32774, 4 * 5463, id="padded over both axes"),
        slow({"tensor": 2}, 2, 32769, 32769, id="positions that do not divide"),
    ],
)
def test_each_layout_gives_numpys_value_and_gradients_and_moves_no_activation(axes, rows, length, tile):
    with jax.set_mesh(make_mesh(MeshConfig(**axes), jax.devices()[:4])):
        seen, hlo = check(rows, length)
    assert seen == tile
    assert {kind for kind, _ in collectives(hlo)} == {"all-reduce"}


def test_the_tiles_gradients_add_up_in_float32():
    """In bfloat16, 256 + 1 is 256. In whichever order they come, two ones would be lost so."""
    x = np.zeros((1, 32770, 1), jnp.bfloat16)
    x[0, ::6554, 0] = 1, 0, 256, 0, 1
    grad = jax.jit(jax.grad(lambda weight: in_tiles(jnp.multiply, [weight], x).sum()))(jnp.ones(1, jnp.bfloat16))
    assert float(grad[0]) == 258


def test_padding_brings_no_nan_from_a_function_without_a_derivative_at_zero():
    scale, x = normal(0, scale=3, x=(1, 32771, 3)).values()

    def normalized(scale, x):
        return scale * x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    grad = jax.jit(jax.grad(lambda scale, x: in_tiles(normalized, [scale], x).sum()))(scale, x)
    expected = np.sum(x / np.linalg.norm(np.float64(x), axis=-1, keepdims=True), axis=(0, 1))
    np.testing.assert_allclose(grad, expected, atol=1e-5 * np.abs(expected).max())
