"""Causal attention through JAX's splash kernel, which never holds the scores and skips masked blocks."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from zerojax.kernels.attention_mask import AttentionMask

_BLOCKS = (1024, 512, 256, 128)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, sight: AttentionMask, *, interpret: bool = False
) -> jax.Array:
    """As `causal_attention`, on one device, for lengths that are multiples of 128."""
    rows, length, heads, head_width = queries.shape
    key_length, segments = keys.shape[1], sight.segments
    offset = key_length - length
    if offset:
        # The kernel's mask is static, and a chunk's place is not. So turn the keys until the chunk's own come last.
        # The later ones then come first, and get an odd segment, which no query has.
        own, every = segments or (jnp.zeros((rows, size), jnp.int32) for size in (length, key_length))
        every = jnp.where(jnp.arange(key_length) < sight.start + length, 2 * every, 1)
        keys, values, every = (jnp.roll(x, offset - sight.start, axis=1) for x in (keys, values, every))
        segments = 2 * own, every

    shape = length, key_length
    mask = splash.LocalMask(shape, (sight.window - 1, 0), offset) if sight.window else splash.CausalMask(shape, offset)
    fits = [size for size in _BLOCKS if size * head_width * queries.dtype.itemsize <= 2**18 or size == _BLOCKS[-1]]
    q, kv = (next(size for size in fits if whole % size == 0) for whole in shape)
    inner = min(kv, 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(q, kv, inner, q, kv, inner, q, inner),
        interpret=interpret,
    )
    ids = segments and splash.SegmentIds(*(side.astype(jnp.int32) for side in segments))
    by_head = (x.swapaxes(1, 2) for x in (queries * head_width**-0.5, keys, values))
    return jax.vmap(kernel)(*by_head, ids).swapaxes(1, 2)
