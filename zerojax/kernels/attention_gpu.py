"""Causal attention as calls of cuDNN that skip what the mask hides.

cuDNN aligns its causal mask to the first key, and takes a fixed number of packed documents. So an attention may
need several calls: a chunk's own keys and then its past, or one group of documents after another. Their outputs
are merged by their log-sum-exps. The backward pass makes the same calls with the merged result and adds up the
gradients, so each way of dividing the work is written once, for either `_Pass`.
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

_SLOTS = 64  # documents in a call, for each row. Each slot costs a row of log-sum-exps, used or not
_WIDEST_BAND = 512  # queries

_Results = tuple[Group, Group]  # by query and by key


class _Pass(NamedTuple):
    call: Callable[[Group, Group, Pattern], _Results]
    combine: Callable[[Group, Group], Group]  # two calls' results for the same queries
    nothing: Callable[[jax.Array, Group], _Results]  # the results of no call, for these queries, keys and values


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, *, by_offsets: bool
) -> jax.Array:
    """As `causal_attention`, on one device, for even lengths.

    With `by_offsets`, cuDNN is told where each packed document starts. Otherwise it gets a mask of the documents.
    """
    window = mask.window if mask.window and mask.window < keys.shape[1] else None
    by_offsets &= queries.size < 2**31  # the offsets count elements in 32 bits
    return _attend(window, by_offsets, queries, (keys, values), jnp.asarray(mask.start), mask.segments)


def _forward(
    window: int | None, by_offsets: bool, queries: jax.Array, by_key: Group, start: jax.Array, segments: Any
) -> tuple[jax.Array, Any]:
    results, _ = _run(_FORWARD, (queries,), by_key, AttentionMask(start, segments, window), by_offsets)
    # A remat policy cannot keep what leaves a loop of unknown length, but it can keep this copy.
    outputs, log_sums = jax.tree.map(lambda x: jax.ad_checkpoint.checkpoint_name(x, "attention"), results)
    return outputs, ((queries, outputs, log_sums), by_key, start, segments)


def _backward(window: int | None, by_offsets: bool, kept: Any, d_outputs: jax.Array) -> tuple[Any, ...]:
    by_query, by_key, start, segments = kept
    mask = AttentionMask(start, segments, window)
    (d_queries,), d_by_key = _run(_BACKWARD, (*by_query, d_outputs), by_key, mask, by_offsets)
    return d_queries, d_by_key, None, None


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)


def _run(step: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool) -> _Results:
    is_chunk = by_query[0].shape[1] < by_key[0].shape[1]
    arguments = step, by_query, by_key, mask
    direct = functools.partial(_own_keys_and_past if is_chunk else _own_keys, *arguments, by_offsets)
    if mask.segments is None or not (is_chunk or by_offsets):
        return direct()
    return jax.lax.cond(_are_in_order(mask.segments[1]), direct, functools.partial(_in_bands, *arguments))


def _are_in_order(ids: jax.Array) -> jax.Array:
    """Whether each row's ids rise, apart from padding at its end. Then no id comes back after another."""
    falls = jnp.sum(ids[:, 1:] < ids[:, :-1], axis=1)
    return jnp.all((falls == 0) | ((falls == 1) & (ids[:, -1] < ids[:, 0])))


def _own_keys(step: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool) -> _Results:
    """Queries against the keys of the same positions."""
    rows, length = by_query[0].shape[:2]
    causal = Pattern(causal=True, window=mask.window if mask.window and mask.window < length else None)
    if mask.segments is None:
        return step.call(by_query, by_key, causal)
    ids = mask.segments[0]
    if not by_offsets:
        return step.call(by_query, by_key, causal._replace(visible=ids[:, :, None] == ids[:, None]))

    slots = rows * min(_SLOTS, length)
    is_first = jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    document = jnp.cumsum(is_first.ravel(), dtype=jnp.int32) - 1

    def add_group(group: jax.Array, so_far: _Results) -> _Results:
        slot = document - group * slots
        bounds = jnp.searchsorted(slot, jnp.arange(slots + 1), method="scan_unrolled")
        new = step.call(by_query, by_key, causal._replace(documents=Documents(bounds, slot.reshape(rows, length))))
        return step.combine(so_far[0], new[0]), _add(so_far[1], new[1])

    return jax.lax.fori_loop(0, document[-1] // slots + 1, add_group, step.nothing(by_query[0], by_key))


def _own_keys_and_past(step: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool) -> _Results:
    """A chunk. Only the document that it begins in can reach back, and only as far as the window."""
    (rows, length), key_length, start = by_query[0].shape[:2], by_key[0].shape[1], mask.start
    own = tuple(jax.lax.dynamic_slice_in_dim(x, start, length, 1) for x in by_key)
    own_by_query, own_by_key = _own_keys(step, by_query, own, mask, by_offsets)

    first, reaching, most = jnp.zeros(rows, jnp.int32), jnp.full(rows, length), key_length - length
    if mask.segments is not None:
        reaching = jnp.sum(mask.segments[0] == mask.segments[0][:, :1], axis=1)
        first = jnp.argmax(mask.segments[1] == mask.segments[0][:, :1], axis=1)
    if mask.window:
        first, reaching = jnp.maximum(first, start - mask.window + 1), jnp.minimum(reaching, mask.window - 1)
        most = min(most, max(2, mask.window // 2 * 2))  # cuDNN needs an even number beside a mask
    positions = first[:, None] + jnp.arange(most)
    pattern = Pattern(lengths=(reaching, start - first))
    if mask.window:  # cuDNN's own window is aligned as its causal mask is, so the far edge has to be spelled out
        pattern = pattern._replace(visible=(start + jnp.arange(length))[:, None] - positions[:, None] < mask.window)
    is_shifted = mask.segments is not None or mask.window
    index: Any = (jnp.arange(rows)[:, None], positions % key_length) if is_shifted else (slice(None), slice(most))
    past_by_query, past_by_key = step.call(by_query, tuple(x[index] for x in by_key), pattern)

    def whole(own: jax.Array, past: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(own, shape=by_key[0].shape)
        return jax.lax.dynamic_update_slice_in_dim(zeros.at[index].set(past, unique_indices=True), own, start, 1)

    return step.combine(own_by_query, past_by_query), tuple(map(whole, own_by_key, past_by_key))


def _in_bands(step: _Pass, by_query: Group, by_key: Group, mask: AttentionMask) -> _Results:
    """For segment ids in any order: a band of queries at a time, under a mask, against the keys up to its end."""
    assert mask.segments
    (rows, length), key_length, (ids, key_ids) = by_query[0].shape[:2], by_key[0].shape[1], mask.segments
    size = 2 * max(half for half in divisors(length // 2) if half <= max(1, min(_WIDEST_BAND, length // 2) // 2))

    def add_band(band: jax.Array, so_far: _Results) -> _Results:
        *cut, own_ids = (jax.lax.dynamic_slice_in_dim(x, band * size, size, 1) for x in (*by_query, ids))
        own = mask._replace(start=mask.start + band * size, segments=(own_ids, key_ids))
        lengths = jnp.full(rows, size), jnp.full(rows, own.start + size)
        new = step.call(tuple(cut), by_key, Pattern(lengths=lengths, visible=own.mask(size, key_length)))
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=band * size, axis=1)
        return tuple(map(put, so_far[0], new[0])), _add(so_far[1], new[1])

    wide = tuple(x.astype(jnp.float32) for x in by_key)  # a key's gradient is a sum over the bands
    results = jax.lax.fori_loop(0, length // size, add_band, step.nothing(by_query[0], wide))
    return results[0], tuple(x.astype(by_key[0].dtype) for x in results[1])


def _merge(one: Group, other: Group) -> Group:
    """The outputs and log-sum-exps of attention over the keys of both."""
    log_sums = jnp.logaddexp(one[1], other[1])
    first, second = (outputs * jnp.exp(own - log_sums)[..., None] for outputs, own in (one, other))
    return (first + second).astype(one[0].dtype), log_sums


def _add(one: Group, other: Group) -> Group:
    return tuple(map(jnp.add, one, other))


_FORWARD = _Pass(
    cudnn.forward,
    _merge,
    lambda queries, _: ((jnp.zeros_like(queries), jnp.full_like(queries[..., 0], cudnn.NOTHING_SEEN, "float32")), ()),
)
_BACKWARD = _Pass(
    cudnn.backward, _add, lambda queries, by_key: ((jnp.zeros_like(queries),), tuple(map(jnp.zeros_like, by_key)))
)
