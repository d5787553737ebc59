import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import normal
from zerojax.kernels.attention import causal_attention


def plain(queries, keys, values):
    return jax.nn.dot_product_attention(queries, keys, values, is_causal=True, implementation="xla")


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_heads_attend_as_in_jaxs_own_attention(kv_heads):
    arrays = normal(0, q=(2, 9, 4, 8), k=(2, 9, kv_heads, 8), v=(2, 9, kv_heads, 8)).values()
    np.testing.assert_allclose(jax.jit(causal_attention)(*arrays), jax.jit(plain)(*arrays), atol=1e-5)


@pytest.mark.gpu
def test_cudnn_is_used_and_agrees_with_xla():
    arrays = normal(0, q=(2, 256, 8, 64), k=(2, 256, 2, 64), v=(2, 256, 2, 64)).values()
    narrow = [jnp.asarray(array, jnp.bfloat16) for array in arrays]
    assert "cudnn" in jax.jit(causal_attention).lower(*narrow).compile().as_text()
    ours, theirs = (
        jax.grad(lambda *xs, f=f: jnp.sum(f(*xs).astype(jnp.float32) ** 2), (0, 1, 2))(*narrow)
        for f in (causal_attention, plain)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert np.linalg.norm(np.float32(a) - np.float32(b)) < 0.03 * np.linalg.norm(np.float32(b))
