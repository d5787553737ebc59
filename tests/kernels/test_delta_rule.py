import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import normal
from zerojax.kernels.delta_rule import gated_delta_rule


def a_position_at_a_time(queries, keys, values, log_decays, rates):
    def step(memory, inputs):
        query, key, value, log_decay, rate = inputs
        memory = jnp.exp(log_decay)[..., None, None] * memory
        error = value - jnp.einsum("bhk,bhkv->bhv", key, memory)
        memory = memory + jnp.einsum("bh,bhk,bhv->bhkv", rate, key, error)
        return memory, jnp.einsum("bhk,bhkv->bhv", query, memory)

    first = jnp.zeros((len(keys), *keys.shape[2:], values.shape[3]), keys.dtype)
    inputs = [x.swapaxes(0, 1) for x in (queries, keys, values, log_decays, rates)]
    return jax.lax.scan(step, first, inputs)[1].swapaxes(0, 1)


@pytest.mark.parametrize("decay", [0.01, 30], ids=["a long memory", "decays that underflow"])
def test_the_chunks_give_the_recurrence_in_float64_at_qwens_head_width(decay):
    wide, narrow = (2, 150, 2, 128), (2, 150, 2)
    x = normal(0, queries=wide, keys=wide, values=wide, log_decays=narrow, rates=narrow, weights=wide)
    keys = x["keys"] + 1  # alike, so that each write undoes much of those before it
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    inputs = x["queries"], keys, x["values"], -decay * np.abs(x["log_decays"]), 1 / (1 + np.exp(-x["rates"]))

    def with_gradients(function, dtype):
        result, pull_back = jax.vjp(function, *(jnp.asarray(each, dtype) for each in inputs))
        return [result, *pull_back(jnp.asarray(x["weights"], dtype))]

    with jax.enable_x64():
        expected = jax.device_get(jax.jit(lambda: with_gradients(a_position_at_a_time, "float64"))())
    for ours, theirs in zip(jax.jit(lambda: with_gradients(gated_delta_rule, "float32"))(), expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 2e-4 * np.linalg.norm(theirs)
