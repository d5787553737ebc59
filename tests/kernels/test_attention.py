import chex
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


def attention_in_float64(q, k, v, visible, cotangent):
    """The output, and the gradients of q, k and v by the chain rule. `visible` is [rows, length, length]."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5
    q, k, v = np.float64(q), np.float64(k).repeat(group, axis=2), np.float64(v).repeat(group, axis=2)
    weights = np.exp(np.where(visible[:, None], scale * np.einsum("bqhd,bkhd->bhqk", q, k), -np.inf))
    weights /= weights.sum(-1, keepdims=True)
    d_weights = np.einsum("bqhd,bkhd->bhqk", cotangent, v)
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))

    def summed_over_queries(factors, x):
        per_head = np.einsum("bhqk,bqhd->bkhd", factors, x)
        return per_head.reshape(*per_head.shape[:2], -1, group, x.shape[3]).sum(3)

    d_q = np.einsum("bhqk,bkhd->bqhd", d_scores, k)
    gradients = d_q, summed_over_queries(d_scores, q), summed_over_queries(weights, cotangent)
    return np.einsum("bhqk,bkhd->bqhd", weights, v), gradients


@pytest.mark.parametrize(
    ("length", "packed", "window"), [(257, True, 70), (256, False, None), (301, True, None), (385, False, 200)]
)
def test_rows_long_enough_for_bands_give_the_values_and_gradients_of_numpy(length, packed, window):
    wide, narrow = (2, length, 4, 8), (2, length, 2, 8)
    q, k, v, cotangent = normal(0, q=wide, k=narrow, v=narrow, cotangent=wide).values()
    # In the first row a document spans the two bands. In the second, one starts where the second band does.
    starts = [[40, 200], [1, length // 2]] if packed else [[], []]
    ids = np.int32([np.searchsorted(row, np.arange(length), "right") for row in starts])
    distance = np.arange(length)[:, None] - np.arange(length)
    visible = (ids[:, :, None] == ids[:, None]) & (distance >= 0) & (distance < (window or length))
    mask = AttentionMask(0, (ids, ids) if packed else None, window)

    @jax.jit
    def ours(q, k, v):
        output, backward = jax.vjp(lambda *arrays: causal_attention(*arrays, mask), q, k, v)
        return output, backward(cotangent)

    with jax.default_matmul_precision("highest"):
        chex.assert_trees_all_close(ours(q, k, v), attention_in_float64(q, k, v, visible, cotangent), atol=2e-5)


@pytest.mark.sampled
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
    attention_mask = AttentionMask(jnp.int32(start), (own, ids) if packed else None, window)
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda xs, f=f: jnp.sum(f(*xs) * weights)))((q, k, v))
        for f in (
            lambda *xs: attend(*xs, attention_mask, interpret=True),
            lambda *xs: jax.nn.dot_product_attention(*xs, mask=mask[:, None]),
        )
    )
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=1e-4)
