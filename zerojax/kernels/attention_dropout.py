"""Attention with dropout on its weights, in plain XLA operations, since the fused kernels here have none."""

import functools

import jax
import jax.numpy as jnp

from zerojax.kernels.attention_mask import AttentionMask

_BLOCK_LENGTH = 256  # queries. The backward pass recomputes a block, so memory is linear in the length.


def attend_with_dropout(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, rate: float, key: jax.Array
) -> jax.Array:
    """`causal_attention`, in which each weight is dropped with probability `rate` after the softmax."""
    rows, length, heads, head_width = queries.shape
    blocks = -(-length // _BLOCK_LENGTH)
    size = -(-length // blocks)
    grouped = queries.reshape(rows, length, keys.shape[2], -1, head_width) * head_width**-0.5

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_block(first: jax.Array) -> jax.Array:
        own = jax.lax.dynamic_slice_in_dim(grouped, first, size, 1)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", own, keys, preferred_element_type=jnp.float32)
        visible = mask.for_queries(mask.start + first, size).mask(size, keys.shape[1])
        weights = jax.nn.softmax(scores, where=visible[:, None, None])
        is_kept = jax.random.bernoulli(jax.random.fold_in(key, first), 1 - rate, weights.shape)
        weights = jnp.where(is_kept, weights / (1 - rate), 0).astype(values.dtype)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights, values, preferred_element_type=jnp.float32).astype(values.dtype)

    # The last block ends with the queries, so it may overlap the one before.
    outputs = jax.lax.map(one_block, jnp.minimum(size * jnp.arange(blocks), length - size))
    outputs, before_last = outputs.swapaxes(0, 1).reshape(rows, -1, heads, head_width), (blocks - 1) * size
    return jnp.concatenate([outputs[:, :before_last], outputs[:, before_last - length :]], axis=1)
