"""Attention in plain XLA operations, a block of queries at a time, so that its memory is linear in the length.

JAX differentiates it as it is written, which makes it the reference for the kernels' gradients.
"""

import functools

import jax
import jax.ad_checkpoint
import jax.numpy as jnp

from zerojax.graph.operations import ATTENTION
from zerojax.kernels.attention_mask import AttentionMask, attend_in_pieces

_BLOCK_LENGTH = 256  # queries
_SPANS = 4  # how many numbers of keys a block can take. Each is compiled, and four leave 5/8 of causal scores


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    """Computes `causal_attention` for any shapes and dtypes."""
    rows, length, *rest = queries.shape
    if length <= _BLOCK_LENGTH:
        return _attend_at_once(queries, keys, values, mask)
    size, firsts = _blocks(length)
    pieces = jnp.concatenate([queries[:, : (len(firsts) - 1) * size], queries[:, -size:]], axis=1)
    pieces = pieces.reshape(rows, -1, size, *rest)
    keys, values = keys.astype(jnp.float32), values.astype(jnp.float32)  # their gradients are sums over the blocks
    with jax.named_scope(ATTENTION):  # which no pass needs to tile again
        outputs = _joined(attend_in_pieces(_attend_to_span, pieces, mask.start + firsts, keys, values, mask), length)
    return jax.ad_checkpoint.checkpoint_name(outputs, mask.result_name(keys.shape[1]))


def attend_with_dropout(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, rate: float, key: jax.Array
) -> jax.Array:
    """`attend`, in which each weight is dropped with probability `rate` after the softmax. No fused kernel has this."""
    rows, length, heads, head_width = queries.shape
    size, firsts = _blocks(length)
    grouped = queries.reshape(rows, length, keys.shape[2], -1, head_width) * head_width**-0.5

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_block(first: jax.Array) -> jax.Array:
        block = jax.lax.dynamic_slice_in_dim(grouped, first, size, 1)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", block, keys, preferred_element_type=jnp.float32)
        visible = mask.for_queries(mask.start + first, size).mask(size, keys.shape[1])
        weights = jax.nn.softmax(scores, where=visible[:, None, None])
        is_kept = jax.random.bernoulli(jax.random.fold_in(key, first), 1 - rate, weights.shape)
        weights = jnp.where(is_kept, weights / (1 - rate), 0).astype(values.dtype)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights, values, preferred_element_type=jnp.float32).astype(values.dtype)

    return _joined(jax.lax.map(one_block, firsts).swapaxes(0, 1).reshape(rows, -1, size, heads, head_width), length)


def _blocks(length: int) -> tuple[int, jax.Array]:
    """The size of the blocks, and where each starts. The last ends with the queries, so it may overlap another."""
    count = -(-length // _BLOCK_LENGTH)
    size = -(-length // count)
    return size, jnp.minimum(size * jnp.arange(count), length - size)


def _joined(blocks: jax.Array, length: int) -> jax.Array:
    """[rows, blocks, size, ...] to [rows, length, ...], without the overlap."""
    outputs, before_last = jax.lax.collapse(blocks, 1, 3), (blocks.shape[1] - 1) * blocks.shape[2]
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
    scores = mask.soft_cap * jnp.tanh(scores / mask.soft_cap) if mask.soft_cap else scores
    scores = jnp.where(visible[:, None], scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    outputs = jnp.einsum(
        "bhqk,bhkd->bhqd", weights.astype(values.dtype), values.swapaxes(1, 2), preferred_element_type=jnp.float32
    )
    outputs = (outputs / weights.sum(-1, keepdims=True)).astype(values.dtype)
    return outputs.reshape(rows, heads, length, head_width).swapaxes(1, 2)
