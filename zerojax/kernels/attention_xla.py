"""Attention in plain XLA operations, a block of queries at a time, so that its memory is linear in the length.

JAX differentiates it as it is written, which makes it the reference for the kernels' gradients.
"""

import functools

import jax
import jax.numpy as jnp

from zerojax.kernels.attention_mask import AttentionMask, attend_in_pieces

_BLOCK_LENGTH = 256  # queries
_SPANS = 4  # how many numbers of keys a block can take. Each is compiled, and four leave 5/8 of causal scores


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    """Computes `causal_attention` for any shapes and dtypes."""
    rows, length, *rest = queries.shape
    if (blocks := -(-length // _BLOCK_LENGTH)) == 1:
        return _attend_at_once(queries, keys, values, mask)
    size = -(-length // blocks)
    before_last = (blocks - 1) * size  # the last block ends with the queries, so it may overlap the one before
    pieces = jnp.concatenate([queries[:, :before_last], queries[:, -size:]], axis=1).reshape(rows, blocks, size, *rest)
    starts = mask.start + jnp.minimum(size * jnp.arange(blocks), length - size)
    keys, values = keys.astype(jnp.float32), values.astype(jnp.float32)  # their gradients are sums over the blocks
    outputs = attend_in_pieces(_attend_to_span, pieces, starts, keys, values, mask).reshape(rows, -1, *rest)
    return jnp.concatenate([outputs[:, :before_last], outputs[:, before_last - length :]], axis=1)


def key_spans(mask: AttentionMask, length: int, key_length: int) -> list[int]:
    """The numbers of consecutive keys that a block of `length` queries may be given, in ascending order."""
    spans = {-(-key_length * part // _SPANS) for part in range(1, _SPANS + 1)} if mask.is_causal else {key_length}
    if not mask.window or mask.is_windowed is False:
        return sorted(spans)
    reach = min(key_length, length + (mask.window - 1) * (1 if mask.is_causal else 2))
    return sorted({min(span, reach) for span in spans} if mask.is_windowed is True else {*spans, reach})


def _attend_to_span(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    """Attends from one block to the shortest of `key_spans` that holds all the keys that it can see."""
    length, key_length = queries.shape[1], keys.shape[1]
    reach = jnp.where(mask.is_windowed, min(mask.window - 1, key_length), key_length) if mask.window else key_length
    first = jnp.maximum(mask.start - reach, 0)
    stop = jnp.minimum(mask.start + length + (0 if mask.is_causal else reach), key_length)
    spans = key_spans(mask, length, key_length)

    def with_span(span: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        start = jnp.minimum(first, key_length - span)
        keys, values = (jax.lax.dynamic_slice_in_dim(x, start, span, 1).astype(queries.dtype) for x in (keys, values))
        return _attend_at_once(queries, keys, values, mask.for_keys(start, span))

    # The outer checkpoint keeps the loop from storing anything for each block. The inner ones keep the backward pass
    # from making room for the scores of every branch.
    checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)
    branches = [checkpoint(functools.partial(with_span, span)) for span in spans]
    index = jnp.sum(jnp.array(spans) < stop - first)
    return checkpoint(functools.partial(jax.lax.switch, index, branches))(queries, keys, values)


def _attend_at_once(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    rows, length, heads, head_width = queries.shape
    # Query heads that share a key head are folded into the length dim, so keys and values are never repeated.
    grouped = (queries * head_width**-0.5).swapaxes(1, 2).reshape(rows, keys.shape[2], -1, head_width)
    visible = jnp.tile(mask.mask(length, keys.shape[1]), (1, heads // keys.shape[2], 1))
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, keys.swapaxes(1, 2), preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    outputs = jnp.einsum(
        "bhqk,bhkd->bhqd", weights.astype(values.dtype), values.swapaxes(1, 2), preferred_element_type=jnp.float32
    )
    return (
        (outputs / weights.sum(-1, keepdims=True))
        .astype(values.dtype)
        .reshape(rows, heads, length, head_width)
        .swapaxes(1, 2)
    )
