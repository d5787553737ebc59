"""Causal grouped-query attention: cuDNN's fused kernel where a GPU has it, XLA elsewhere."""

import jax
import jax.numpy as jnp

from zerojax.kernels.gpus import compute_capability
from zerojax.sharding.mesh import platform_of


def causal_attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """Each position attends to itself and those before it. Softmax is taken in float32.

    `queries` and the result are [rows, length, heads, head_width]; `keys` and `values` are
    [rows, length, kv_heads, head_width].
    """
    if _cudnn_takes(queries):
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=True, implementation="cudnn")
    rows, length, heads, head_width = queries.shape
    # The heads of a group become more queries of one head, so keys and values are never repeated.
    grouped = queries.reshape(rows, length, keys.shape[2], -1, head_width) * head_width**-0.5
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    mixed = jnp.einsum("bhgqk,bkhd->bhgqd", weights.astype(values.dtype), values)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(rows, length, heads, head_width)


def _cudnn_takes(queries: jax.Array) -> bool:
    _, length, _, head_width = queries.shape
    return (
        platform_of(jax.sharding.get_abstract_mesh()) == "gpu"
        and compute_capability() >= 8.0
        and queries.dtype in (jnp.bfloat16, jnp.float16)
        and head_width % 8 == 0
        and head_width <= 128
        and length % 2 == 0
    )
