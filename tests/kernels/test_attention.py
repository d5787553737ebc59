import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import normal
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.attention_tpu import attend


def plain(queries, keys, values):
    return jax.nn.dot_product_attention(queries, keys, values, is_causal=True, implementation="xla")


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_heads_attend_as_in_jaxs_own_attention(kv_heads):
    arrays = normal(0, q=(2, 9, 4, 8), k=(2, 9, kv_heads, 8), v=(2, 9, kv_heads, 8)).values()
    np.testing.assert_allclose(jax.jit(causal_attention)(*arrays), jax.jit(plain)(*arrays), atol=1e-5)


@pytest.mark.parametrize(
    ("chunk", "packed", "window"), [(None, False, None), (None, True, 100), (1, True, None), (0, False, 70)]
)
def test_splash_interpreted_gives_the_values_and_gradients_of_a_plain_mask(chunk, packed, window):
    length, start = (384, 0) if chunk is None else (128, 128 * chunk)
    q, k, v, weights = normal(
        0, q=(2, length, 2, 64), k=(2, 384, 1, 64), v=(2, 384, 1, 64), w=(2, length, 2, 64)
    ).values()
    ids = np.cumsum(np.random.default_rng(0).random((2, 384)) < 0.01 * packed, axis=1) - 1
    own, back = ids[:, start : start + length], start + np.arange(length)[:, None] - np.arange(384)
    mask = (own[:, :, None] == ids[:, None]) & (back >= 0) & (back < (window or 384))
    sight = AttentionMask(jnp.int32(start), (own, ids) if packed else None, window)
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda xs, f=f: jnp.sum(f(*xs) * weights)))((q, k, v))
        for f in (
            lambda *xs: attend(*xs, sight, interpret=True),
            lambda *xs: jax.nn.dot_product_attention(*xs, mask=mask[:, None]),
        )
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), ours, theirs)
