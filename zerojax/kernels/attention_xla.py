"""Attention in plain XLA operations, which hold the whole matrix of scores."""

import itertools

import jax
import jax.numpy as jnp

from zerojax.kernels.attention_mask import AttentionMask

PLAIN_SCOPE = "plain_attention"
"""The `jax.named_scope` by which a compiled program shows that it attends without a kernel."""

_MAX_BANDS, _MIN_BAND_LENGTH = 2, 128


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    """Computes `causal_attention` for any shapes and dtypes."""
    visible = mask.mask(queries.shape[1], keys.shape[1])
    length, key_length = queries.shape[1], keys.shape[1]
    # Splitting the queries into bands saves work, since a band needs no key past its own end.
    # A chunk is not split, because its position among the keys is not static.
    bands = max(1, min(_MAX_BANDS, length // _MIN_BAND_LENGTH)) if mask.is_causal and length == key_length else 1
    bounds = [length * band // bands for band in range(bands + 1)]
    outputs = [
        _xla_attention(
            queries[:, start:stop], keys[:, :key_stop], values[:, :key_stop], visible[:, start:stop, :key_stop]
        )
        for start, stop in itertools.pairwise(bounds)
        for key_stop in [key_length - length + stop]
    ]
    return jnp.concatenate(outputs, axis=1)


@jax.named_scope(PLAIN_SCOPE)
def _xla_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    rows, length, heads, head_width = queries.shape
    # Query heads that share a key head are folded into the length dim, so keys and values are never repeated.
    grouped = (queries * head_width**-0.5).swapaxes(1, 2).reshape(rows, keys.shape[2], -1, head_width)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, keys.swapaxes(1, 2), preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tile(visible, (1, heads // keys.shape[2], 1))[:, None], scores, -jnp.inf)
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
