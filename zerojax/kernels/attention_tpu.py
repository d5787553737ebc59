"""Attention through JAX's splash kernel, which skips masked blocks and never stores the score matrix.

Splash reads tables that say which blocks to score. Its own builder evaluates a static mask at every pair of positions.
These are computed on the device from the blocks' bounds, so they can follow a traced start and the rows' documents.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from zerojax.errors import divisors
from zerojax.kernels.attention_mask import AttentionMask, attend_in_pieces

_BLOCK_SIZES = (1024, 512, 256, 128)
_MAX_BLOCK_BYTES = 2**18
_MAX_KEYS_AT_ONCE = 512  # whose scores the TPU's vector memory holds beside a block of queries
_MAX_TABLE_SIZE = 2**14  # pairs of blocks in one call, since the tables are kept in the TPU's small scalar memory


class Blocks(NamedTuple):
    """How many positions splash takes together."""

    queries: int
    keys: int
    band: int  # the queries of one call


def blocks_for(queries: jax.Array, keys: jax.Array) -> Blocks:
    (_, length, _, head_width), key_length = queries.shape, keys.shape[1]
    most = max(_MAX_BLOCK_BYTES // (head_width * queries.dtype.itemsize), _BLOCK_SIZES[-1])
    q, kv = (next(size for size in _BLOCK_SIZES if size <= most and dim % size == 0) for dim in (length, key_length))
    columns = key_length // min(kv, _MAX_KEYS_AT_ONCE)  # of the widest table
    count = max(n for n in divisors(length // q) if n == 1 or n * columns <= _MAX_TABLE_SIZE)
    return Blocks(queries=q, keys=kv, band=q * count)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, *, interpret: bool = False
) -> jax.Array:
    """Computes `causal_attention` on one device, for lengths that are multiples of 128."""
    (rows, length, heads, head_width), key_length = queries.shape, keys.shape[1]
    q, kv, band = blocks_for(queries, keys)
    if band < length:
        bands, starts = queries.reshape(rows, -1, band, heads, head_width), mask.start + jnp.arange(0, length, band)
        on_a_band = functools.partial(attend, interpret=interpret)
        return attend_in_pieces(on_a_band, bands, starts, keys, values, mask).reshape(queries.shape)

    # A table counts blocks of one size, so each of the three passes gets one for the sizes that it is given.
    inner = min(kv, _MAX_KEYS_AT_ONCE)
    tables = functools.partial(_tables, mask, length, key_length)
    kernel = splash.SplashAttentionKernel(
        fwd_mask_info=tables(q=q, kv=kv, by_key=False),
        dq_mask_info=tables(q=q, kv=inner, by_key=False),
        dkv_mask_info=tables(q=q, kv=kv, by_key=True),
        block_sizes=splash.BlockSizes(
            block_q=q,
            block_kv=kv,
            block_kv_compute=inner,
            block_q_dq=q,
            block_kv_dq=inner,
            block_q_dkv=q,
            block_kv_dkv=kv,
            block_kv_dkv_compute=inner,
        ),
        mask_function=_mask_function(mask.is_causal, mask.window),
        mask_value=splash.DEFAULT_MASK_VALUE,
        is_mqa=False,
        save_residuals=False,
        attn_logits_soft_cap=mask.soft_cap,
        residual_checkpoint_name=mask.result_name(key_length),
        interpret=interpret,
    )
    ids = mask.segments and splash.SegmentIds(q=jnp.int32(mask.segments[0]), kv=jnp.int32(mask.segments[1]))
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
        queries, keys = (ids.reshape(len(ids), -1, size) for ids, size in zip(mask.segments, (q, kv), strict=True))
        queries, keys = queries[:, :, None], keys[:, None]
        is_scored &= jnp.any((queries.min(-1) <= keys.max(-1)) & (keys.min(-1) <= queries.max(-1)), axis=0)
    return is_scored


def _tables(mask: AttentionMask, length: int, key_length: int, *, q: int, kv: int, by_key: bool) -> MaskInfo:
    """The blocks of `kv` keys that each block of `q` queries scores, or with `by_key`, the other way round."""
    is_scored = scored_blocks(mask, length, key_length, q, kv)
    reach = (mask.window - 1) * (1 if mask.is_causal else 2) if mask.window else key_length + length
    if by_key:
        indices, is_counted = (table.T for table in _true_indices(is_scored.T, (kv + reach) // q + 2))
    else:
        indices, is_counted = _true_indices(is_scored, (q + reach) // kv + 2)
    positions: Any = mask.start + jnp.arange(length, dtype=jnp.int32)
    return MaskInfo(
        data_next=indices[None],
        mask_next=None,
        block_mask=is_counted[None],
        partial_mask_blocks=None,
        q_sequence=positions,
    )


def _true_indices(is_scored: jax.Array, most: int) -> tuple[jax.Array, jax.Array]:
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
