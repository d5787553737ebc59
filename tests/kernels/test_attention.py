"""The plain path of attention, which works in blocks of queries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zerojax
from tests.common import normal
from tests.kernels.reference import Problem
from zerojax.kernels import attention_xla
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_heads_attend_as_in_jaxs_own_attention(kv_heads):
    arrays = normal(0, q=(2, 9, 4, 8), k=(2, 9, kv_heads, 8), v=(2, 9, kv_heads, 8)).values()
    expected = jax.jit(lambda *xs: jax.nn.dot_product_attention(*xs, is_causal=True))(*arrays)
    np.testing.assert_allclose(jax.jit(causal_attention)(*arrays), expected, atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
def test_any_length_and_mask_give_the_values_and_gradients_of_numpy(seed):
    random = np.random.default_rng(seed)
    length, before, after = (int(n) for n in (random.integers(257, 1100), *random.integers(300, size=2) * (seed % 2)))
    problem = Problem(
        length,
        before + length + after,
        start=before,
        ids=[None, "sorted", "sorted", "unsorted", None][seed % 5],
        window=int(random.integers(2, length)) if random.random() < 0.6 else None,
        causal=seed % 4 != 2,
        rows=2,
        heads=4,
        kv_heads=2,
        dtype="bfloat16" if seed % 7 == 3 else "float32",
    )
    problem.check(causal_attention)


@pytest.mark.slow
@pytest.mark.parametrize("is_windowed", [True, False])
def test_a_window_applies_only_where_a_traced_flag_says(is_windowed):
    def attend(queries, keys, values, mask):
        return causal_attention(
            queries, keys, values, mask._replace(window=40, is_windowed=mask.start == 1 - is_windowed)
        )

    Problem(1300, window=40 if is_windowed else None).check(attend)


def test_the_memory_of_both_passes_is_linear_in_the_length():
    def temporaries(length):
        x, ids = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32), jax.ShapeDtypeStruct((1, length), jnp.int32)
        gradient = jax.grad(lambda xs, ids: zerojax.attention(*xs, segments=ids).sum())
        return jax.jit(gradient).lower((x, x, x), ids).compile().memory_analysis().temp_size_in_bytes

    short, long = temporaries(8192), temporaries(32768)
    assert long < 4.2 * short
    assert long < 32768**2 * 2 * 4 / 10  # a tenth of one matrix of scores


@pytest.mark.parametrize(("window", "share"), [(None, 5 / 8), (257, 1 / 4)])
def test_blocks_that_the_mask_hides_are_not_scored(monkeypatch, window, share):
    pairs, attend_at_once = [], attention_xla._attend_at_once

    def counting(queries, keys, values, mask):
        jax.debug.callback(lambda: pairs.append(queries.shape[1] * keys.shape[1]))
        return attend_at_once(queries, keys, values, mask)

    monkeypatch.setattr(attention_xla, "_attend_at_once", counting)
    x = np.ones((1, 2048, 1, 8), np.float32)
    jax.jit(lambda x: causal_attention(x, x, x, AttentionMask(window=window)))(x).block_until_ready()
    jax.effects_barrier()
    assert sum(pairs) == share * 2048**2
