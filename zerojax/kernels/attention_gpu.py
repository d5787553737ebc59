"""Causal attention through cuDNN, arranged so that cuDNN skips the blocks that the mask hides.

cuDNN aligns its causal mask to the first key, and takes a fixed number of packed documents. One attention may
therefore need several calls: one for a chunk's own keys and one for earlier keys, or one for each group of documents.
The outputs of these calls are merged using their log-sum-exps. The backward pass makes the same calls with the merged
result and sums the gradients, so each way of dividing the work is written once and takes a `_Pass` as an argument.

Throughout, `by_query` is a tuple of arrays indexed by query position, and `by_key` one indexed by key position.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
import jax.numpy as jnp

from zerojax.errors import divisors
from zerojax.kernels import cudnn
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.cudnn import Documents, Group, Pattern

_SLOTS = 64  # documents per row in one call. Each slot stores a row of log-sum-exps, even if it is unused
_MAX_BAND_LENGTH = 512  # queries

_Results = tuple[Group, Group]  # the results indexed by query position, and those indexed by key position


class _Pass(NamedTuple):
    """The operations in which the forward and backward passes differ."""

    call: Callable[[Group, Group, Pattern], _Results]
    combine: Callable[[Group, Group], Group]  # merges two calls' results for the same queries
    initial: Callable[[jax.Array, Group], _Results]  # the identity of `combine`, given queries and (keys, values)


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, *, by_offsets: bool
) -> jax.Array:
    """Computes `causal_attention` on one device, for even lengths.

    With `by_offsets`, cuDNN is told where each packed document starts. Otherwise it gets a mask of the documents.
    """
    window = mask.window if mask.window and mask.window < keys.shape[1] else None
    by_offsets &= queries.size < 2**31  # the offsets count elements in 32 bits
    return _attend(window, by_offsets, queries, (keys, values), jnp.asarray(mask.start), mask.segments)


def _forward(
    window: int | None, by_offsets: bool, queries: jax.Array, by_key: Group, start: jax.Array, segments: Any
) -> tuple[jax.Array, Any]:
    results, _ = _run(_FORWARD, (queries,), by_key, AttentionMask(start, segments, window), by_offsets)
    # A remat policy cannot save the outputs of a while loop, but it can save this named copy of them.
    outputs, log_sums = jax.tree.map(lambda x: jax.ad_checkpoint.checkpoint_name(x, "attention"), results)
    return outputs, ((queries, outputs, log_sums), by_key, start, segments)


def _backward(window: int | None, by_offsets: bool, residuals: Any, d_outputs: jax.Array) -> tuple[Any, ...]:
    by_query, by_key, start, segments = residuals
    mask = AttentionMask(start, segments, window)
    (d_queries,), d_by_key = _run(_BACKWARD, (*by_query, d_outputs), by_key, mask, by_offsets)
    return d_queries, d_by_key, None, None


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)


def _run(direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool) -> _Results:
    is_chunk = by_query[0].shape[1] < by_key[0].shape[1]
    arguments = direction, by_query, by_key, mask
    direct = functools.partial(_own_keys_and_past if is_chunk else _own_keys, *arguments, by_offsets)
    if mask.segments is None or not (is_chunk or by_offsets):
        return direct()
    return jax.lax.cond(_are_sorted(mask.segments[1]), direct, functools.partial(_in_bands, *arguments))


def _are_sorted(ids: jax.Array) -> jax.Array:
    """Whether each row's segment ids are sorted, apart from padding at its end, so that documents are contiguous."""
    falls = jnp.sum(ids[:, 1:] < ids[:, :-1], axis=1)
    return jnp.all((falls == 0) | ((falls == 1) & (ids[:, -1] < ids[:, 0])))


def _own_keys(direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool) -> _Results:
    """Attends from the queries to the keys at the same range of positions."""
    rows, length = by_query[0].shape[:2]
    causal = Pattern(causal=True, window=mask.window if mask.window and mask.window < length else None)
    if mask.segments is None:
        return direction.call(by_query, by_key, causal)
    ids = mask.segments[0]
    if not by_offsets:
        return direction.call(by_query, by_key, causal._replace(visible=ids[:, :, None] == ids[:, None]))

    slots = rows * min(_SLOTS, length)
    is_first = jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    document = jnp.cumsum(is_first.ravel(), dtype=jnp.int32) - 1

    def add_group(group: jax.Array, total: _Results) -> _Results:
        slot = document - group * slots
        bounds = jnp.searchsorted(slot, jnp.arange(slots + 1), method="scan_unrolled")
        new = direction.call(by_query, by_key, causal._replace(documents=Documents(bounds, slot.reshape(rows, length))))
        return direction.combine(total[0], new[0]), _add(total[1], new[1])

    return jax.lax.fori_loop(0, document[-1] // slots + 1, add_group, direction.initial(by_query[0], by_key))


def _own_keys_and_past(
    direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool
) -> _Results:
    """Attends from a chunk of the sequence to its own keys and to those of earlier chunks.

    Only the chunk's first document can attend to earlier chunks, and only as far back as the window.
    """
    (rows, length), key_length, start = by_query[0].shape[:2], by_key[0].shape[1], mask.start
    own = tuple(jax.lax.dynamic_slice_in_dim(x, start, length, 1) for x in by_key)
    own_by_query, own_by_key = _own_keys(direction, by_query, own, mask, by_offsets)

    first_key, query_count, max_keys = jnp.zeros(rows, jnp.int32), jnp.full(rows, length), key_length - length
    if mask.segments is not None:
        query_count = jnp.sum(mask.segments[0] == mask.segments[0][:, :1], axis=1)
        first_key = jnp.argmax(mask.segments[1] == mask.segments[0][:, :1], axis=1)
    if mask.window:
        first_key, query_count = (
            jnp.maximum(first_key, start - mask.window + 1),
            jnp.minimum(query_count, mask.window - 1),
        )
        max_keys = min(max_keys, max(2, mask.window // 2 * 2))  # with a mask, cuDNN needs an even length
    positions = first_key[:, None] + jnp.arange(max_keys)
    pattern = Pattern(lengths=(query_count, start - first_key))
    if mask.window:  # cuDNN aligns its own window to the first key, so this one needs an explicit mask
        pattern = pattern._replace(visible=(start + jnp.arange(length))[:, None] - positions[:, None] < mask.window)
    is_shifted = mask.segments is not None or mask.window
    index: Any = (jnp.arange(rows)[:, None], positions % key_length) if is_shifted else (slice(None), slice(max_keys))
    past_by_query, past_by_key = direction.call(by_query, tuple(x[index] for x in by_key), pattern)

    def scatter_to_all_keys(own: jax.Array, past: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(own, shape=by_key[0].shape)
        return jax.lax.dynamic_update_slice_in_dim(zeros.at[index].set(past, unique_indices=True), own, start, 1)

    return direction.combine(own_by_query, past_by_query), tuple(map(scatter_to_all_keys, own_by_key, past_by_key))


def _in_bands(direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask) -> _Results:
    """Handles unsorted segment ids: each band of queries attends to the keys up to its end, under a dense mask."""
    assert mask.segments
    (rows, length), key_length, (ids, key_ids) = by_query[0].shape[:2], by_key[0].shape[1], mask.segments
    size = 2 * max(half for half in divisors(length // 2) if half <= max(1, min(_MAX_BAND_LENGTH, length // 2) // 2))

    def add_band(band: jax.Array, total: _Results) -> _Results:
        *band_queries, own_ids = (jax.lax.dynamic_slice_in_dim(x, band * size, size, 1) for x in (*by_query, ids))
        own = mask._replace(start=mask.start + band * size, segments=(own_ids, key_ids))
        lengths = jnp.full(rows, size), jnp.full(rows, own.start + size)
        new = direction.call(tuple(band_queries), by_key, Pattern(lengths=lengths, visible=own.mask(size, key_length)))
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=band * size, axis=1)
        return tuple(map(put, total[0], new[0])), _add(total[1], new[1])

    by_key_float32 = tuple(x.astype(jnp.float32) for x in by_key)  # a key's gradient is a sum over the bands
    results = jax.lax.fori_loop(0, length // size, add_band, direction.initial(by_query[0], by_key_float32))
    return results[0], tuple(x.astype(by_key[0].dtype) for x in results[1])


def _merge(one: Group, other: Group) -> Group:
    """Merges the `(outputs, log_sums)` of attention over two sets of keys into those over their union."""
    log_sums = jnp.logaddexp(one[1], other[1])
    first, second = (outputs * jnp.exp(own - log_sums)[..., None] for outputs, own in (one, other))
    return (first + second).astype(one[0].dtype), log_sums


def _add(one: Group, other: Group) -> Group:
    return tuple(map(jnp.add, one, other))


_FORWARD = _Pass(
    cudnn.forward,
    _merge,
    lambda queries, _: ((jnp.zeros_like(queries), jnp.full_like(queries[..., 0], cudnn.EMPTY_LOG_SUM, "float32")), ()),
)
_BACKWARD = _Pass(
    cudnn.backward, _add, lambda queries, by_key: ((jnp.zeros_like(queries),), tuple(map(jnp.zeros_like, by_key)))
)
