"""Causal attention through JAX's splash kernel, which skips masked blocks and never stores the score matrix."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from zerojax.kernels.attention_mask import AttentionMask

_BLOCK_SIZES = (1024, 512, 256, 128)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, *, interpret: bool = False
) -> jax.Array:
    """Computes `causal_attention` on one device, for lengths that are multiples of 128."""
    rows, length, heads, head_width = queries.shape
    key_length, segments = keys.shape[1], mask.segments
    offset = key_length - length
    if offset:
        # The kernel's mask is static but a chunk's position is not, so roll the keys until the chunk's own come last.
        # Keys from later chunks wrap around to the front. They get an odd segment id, and all queries have even ones.
        query_ids, key_ids = segments or (jnp.zeros((rows, size), jnp.int32) for size in (length, key_length))
        key_ids = jnp.where(jnp.arange(key_length) < mask.start + length, 2 * key_ids, 1)
        keys, values, key_ids = (jnp.roll(x, offset - mask.start, axis=1) for x in (keys, values, key_ids))
        segments = 2 * query_ids, key_ids

    shape = length, key_length
    static_mask = (
        splash.LocalMask(shape, (mask.window - 1, 0), offset) if mask.window else splash.CausalMask(shape, offset)
    )
    sizes = [
        size for size in _BLOCK_SIZES if size * head_width * queries.dtype.itemsize <= 2**18 or size == _BLOCK_SIZES[-1]
    ]
    q, kv = (next(size for size in sizes if dim % size == 0) for dim in shape)
    inner = min(kv, 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([static_mask] * heads),
        block_sizes=splash.BlockSizes(q, kv, inner, q, kv, inner, q, inner),
        interpret=interpret,
    )
    ids = segments and splash.SegmentIds(*(side.astype(jnp.int32) for side in segments))
    by_head = (x.swapaxes(1, 2) for x in (queries * head_width**-0.5, keys, values))
    return jax.vmap(kernel)(*by_head, ids).swapaxes(1, 2)
