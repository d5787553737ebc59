"""Causal grouped-query attention: cuDNN's fused kernel where a GPU has it, XLA elsewhere."""

import jax
import jax.numpy as jnp

from zerojax.kernels.gpus import compute_capability
from zerojax.sharding.mesh import platform_of


def causal_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array | None = None
) -> jax.Array:
    """Each position attends to itself and those before it. Softmax is taken in float32.

    `queries` and the result are [rows, length, heads, head_width]; `keys` and `values` are
    [rows, key_length, kv_heads, head_width]. `visible` [rows or 1, length, key_length], if given, says
    instead which keys each query sees.
    """
    if _cudnn_takes(queries):
        mask = None if visible is None else jnp.broadcast_to(visible[:, None], (len(queries), 1, *visible.shape[1:]))
        return jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, is_causal=mask is None, implementation="cudnn"
        )
    rows, length, heads, head_width = queries.shape
    # The heads of a group become more queries of one head, so keys and values are never repeated.
    grouped = queries.reshape(rows, length, keys.shape[2], -1, head_width) * head_width**-0.5
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, keys, preferred_element_type=jnp.float32)
    mask = jnp.tri(length, dtype=bool) if visible is None else visible[:, None, None]
    weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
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
