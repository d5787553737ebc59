import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.common import normal
from zerojax.kernels.cross_entropy import cross_entropy


@pytest.mark.parametrize(("rows", "length"), [(1, 1), (3, 13), (2, 16)])
def test_the_value_and_gradients_are_optaxs(rows, length):
    hidden, head, weights = normal(0, hidden=(rows, length, 8), head=(8, 11), weights=(rows, length)).values()
    targets, weights = np.random.default_rng(0).integers(11, size=(rows, length)), np.maximum(weights, 0)

    def plain(hidden, head, targets, weights):
        return jnp.sum(weights * optax.softmax_cross_entropy_with_integer_labels(hidden @ head, targets))

    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda a, b, f=f: 0.3 * f(a, b, targets, weights), (0, 1)))(hidden, head)
        for f in (cross_entropy, plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), ours, theirs)


def test_the_logits_are_never_all_held():
    rows, length, vocab = 2, 8192, 32000
    shapes = [
        ((rows, length, 64), jnp.float32),
        ((64, vocab), jnp.float32),
        ((rows, length), jnp.int32),
        ((rows, length), bool),
    ]
    compiled = jax.jit(jax.grad(cross_entropy, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * rows * length * vocab * 4
