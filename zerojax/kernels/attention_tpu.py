"""Attention through JAX's splash kernel, which skips masked blocks and never stores the score matrix.

Splash reads tables that say which blocks to score. Its own builder evaluates a static mask at every pair of positions.
These are computed on the device from the blocks' bounds, so they can follow a traced start and the rows' documents.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from zerojax.errors import divisors
from zerojax.kernels.attention_mask import AttentionMask, attend_in_pieces

_BLOCK_SIZES = (1024, 512, 256, 128)
_MAX_TABLE_SIZE = 2**14  # pairs of blocks in one call, since the tables are kept in the TPU's small scalar memory


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, *, interpret: bool = False
) -> jax.Array:
    """Computes `causal_attention` on one device, for lengths that are multiples of 128."""
    (rows, length, heads, head_width), key_length = queries.shape, keys.shape[1]
    sizes = [
        size for size in _BLOCK_SIZES if size * head_width * queries.dtype.itemsize <= 2**18 or size == _BLOCK_SIZES[-1]
    ]
    q, kv = (next(size for size in sizes if dim % size == 0) for dim in (length, key_length))
    band = q * max(n for n in divisors(length // q) if n == 1 or n * (key_length // kv) <= _MAX_TABLE_SIZE)
    if band < length:
        bands, starts = queries.reshape(rows, -1, band, heads, head_width), mask.start + jnp.arange(0, length, band)
        on_a_band = functools.partial(attend, interpret=interpret)
        return attend_in_pieces(on_a_band, bands, starts, keys, values, mask).reshape(queries.shape)

    is_scored = scored_blocks(mask, length, key_length, q, kv)
    reach = (mask.window - 1) * (1 if mask.is_causal else 2) if mask.window else key_length + length
    positions = mask.start + jnp.arange(length, dtype=jnp.int32)
    by_query, by_key = _tables(is_scored, (q + reach) // kv + 2), _tables(is_scored.T, (kv + reach) // q + 2)
    for_queries = MaskInfo(by_query[0][None], None, by_query[1][None], None, positions)  # type: ignore[arg-type]
    inner = min(kv, 512)
    kernel = splash.SplashAttentionKernel(
        for_queries,
        for_queries,
        for_queries._replace(data_next=by_key[0].T[None], block_mask=by_key[1].T[None]),
        block_sizes=splash.BlockSizes(q, kv, inner, q, kv, inner, q, inner),
        mask_function=_mask_function(mask.is_causal, mask.window),
        mask_value=splash.DEFAULT_MASK_VALUE,
        is_mqa=False,
        save_residuals=False,
        attn_logits_soft_cap=None,
        residual_checkpoint_name=None,
        interpret=interpret,
    )
    ids = mask.segments and splash.SegmentIds(*(side.astype(jnp.int32) for side in mask.segments))
    by_head = (x.swapaxes(1, 2) for x in (queries * head_width**-0.5, keys, values))
    attended: Any = jax.vmap(kernel)(*by_head, ids)  # one array, since no residuals are saved
    return attended.swapaxes(1, 2)


def scored_blocks(mask: AttentionMask, length: int, key_length: int, q: int, kv: int) -> jax.Array:
    """Booleans [length / q, key_length / kv] that are false only for blocks which the mask hides in every row."""
    corner = mask.start + jnp.arange(0, length, q)[:, None] - jnp.arange(0, key_length, kv)
    least, most = corner - (kv - 1), corner + (q - 1)  # of the distances from a query back to a key
    is_scored = (most >= 0) | (not mask.is_causal)
    if mask.window:
        is_scored &= (least < mask.window) & (most > -mask.window)
    if mask.segments:
        own, other = (ids.reshape(len(ids), -1, size) for ids, size in zip(mask.segments, (q, kv), strict=True))
        own, other = own[:, :, None], other[:, None]
        is_scored &= jnp.any((own.min(-1) <= other.max(-1)) & (other.min(-1) <= own.max(-1)), axis=0)
    return is_scored


def _tables(is_scored: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
    """For each row of `is_scored`, the indices of its at `most` true entries, and which of those indices count.

    The rest repeat the last index, so that the kernel fetches nothing for them.
    """
    steps, counts = jnp.arange(min(most, is_scored.shape[1])), is_scored.sum(1, keepdims=True)
    indices = jnp.take_along_axis(jnp.argsort(~is_scored), jnp.minimum(steps, jnp.maximum(counts - 1, 0)), axis=1)
    return indices.astype(jnp.int32), (steps < counts).astype(jnp.int32)


@functools.cache  # the kernel is traced again for each new function
def _mask_function(is_causal: bool, window: int | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    def is_visible(query: jax.Array, key: jax.Array) -> jax.Array:
        if not window:
            return query >= key if is_causal else key >= 0
        return (query - key < window) & (key - query < (1 if is_causal else window))

    return is_visible
