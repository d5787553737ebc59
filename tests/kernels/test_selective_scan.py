import jax
import jax.numpy as jnp
import numpy as np

from tests.common import normal
from zerojax.kernels.selective_scan import selective_scan


def a_position_at_a_time(x, steps, rates, writes, reads):
    def step(state, inputs):
        x, step, write, read = inputs
        state = jnp.exp(step[..., None] * rates) * state + jnp.einsum("bc,bc,bs->bcs", step, x, write)
        return state, jnp.einsum("bcs,bs->bc", state, read)

    inputs = [each.swapaxes(0, 1) for each in (x, steps, writes, reads)]
    return jax.lax.scan(step, jnp.zeros((len(x), *rates.shape)), inputs)[1].swapaxes(0, 1)


def test_several_chunks_give_the_recurrence_and_its_gradients():
    wide, narrow = (2, 150, 5), (2, 150, 16)
    x = normal(0, x=wide, steps=wide, rates=(5, 16), writes=narrow, reads=narrow, weights=wide)
    inputs = x["x"], 0.1 * np.abs(x["steps"]), -np.exp(2 * x["rates"]), x["writes"], x["reads"]

    def with_gradients(function):
        result, pull_back = jax.vjp(jax.jit(function), *inputs)
        return [result, *pull_back(x["weights"])]

    for ours, theirs in zip(*map(with_gradients, (selective_scan, a_position_at_a_time)), strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)
