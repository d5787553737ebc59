"""Attention through cuDNN, arranged so that cuDNN skips the blocks that the mask hides.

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

from zerojax.compiler.loops import RARE_BRANCH
from zerojax.errors import divisors
from zerojax.kernels import cudnn
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.cudnn import Documents, Group, Pattern

_SLOTS = 64  # documents per row in one call. Each slot stores a row of log-sum-exps, even if it is unused
_MAX_BAND_LENGTH = 512  # queries
_MAX_MASK_SIZE = 2**30  # elements of a dense mask of whole rows; a larger one is made a band of queries at a time
_MAX_BAND_MASK_SIZE = 2**28
_MAX_CALL_SIZE = 2**29  # elements of the queries. cuDNN's workspace is several times that, and its offsets have 32 bits

_Results = tuple[Group, Group]  # the results indexed by query position, and those indexed by key position


class _Pass(NamedTuple):
    """The operations in which the forward and backward passes differ."""

    call: Callable[[Group, Group, Pattern], _Results]
    combine: Callable[[Group, Group], Group]  # merges two calls' results for the same queries
    initial: Callable[[jax.Array, Group], _Results]  # the identity of `combine`, given queries and (keys, values)


class _Settings(NamedTuple):
    documents: str
    heads_at_once: int | None


def settings_for(queries: jax.Array, keys: jax.Array, capability: float, *, is_deterministic: bool) -> dict[str, Any]:
    """The keywords of `attend` for these shapes."""
    (rows, length, heads, head_width), group = queries.shape, queries.shape[2] // keys.shape[2]
    most = max(1, _MAX_CALL_SIZE * heads // queries.size)
    count = max(n for n in divisors(heads) if n <= most and 0 in (n % group, group % n))
    # Everywhere else, cuDNN's backward pass takes a whole row's workspace for each slot, or does not compile.
    has_offsets = (
        jax.__version_info__ >= (0, 12, 1)
        and int(capability) in (9, 10)
        and head_width % 16 == 0
        and not is_deterministic
        and queries.size // heads < 2**31  # the offsets count elements in 32 bits
    )
    documents = "offsets" if has_offsets else "mask" if rows * length**2 <= _MAX_MASK_SIZE else "bands"
    return {"documents": documents, "heads_at_once": count if count < heads else None}


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    *,
    documents: str,
    heads_at_once: int | None = None,
) -> jax.Array:
    """Computes `causal_attention` on one device, for even lengths.

    Args:
        documents: how cuDNN learns of packed documents: from their `offsets`, which lets it skip the blocks between
            them, from a dense `mask` of whole rows, or from the masks of `bands` of queries.
        heads_at_once: the query heads of one call, if not all: whole groups that share a key head, or part of one.
    """
    window = mask.window if mask.window and mask.window < keys.shape[1] else None
    static, settings = AttentionMask(window=window, is_causal=mask.is_causal), _Settings(documents, heads_at_once)
    return _attend(static, settings, queries, (keys, values), jnp.asarray(mask.start), mask.segments)


def _forward(
    static: AttentionMask, settings: _Settings, queries: jax.Array, by_key: Group, start: jax.Array, segments: Any
) -> tuple[jax.Array, Any]:
    results, _ = _run(_FORWARD, (queries,), by_key, static._replace(start=start, segments=segments), settings)
    # A remat policy cannot save the outputs of a while loop, but it can save this named copy of them.
    name = static.result_name(by_key[0].shape[1])
    outputs, log_sums = (jax.ad_checkpoint.checkpoint_name(x, name) for x in results)
    return outputs, ((queries, outputs, log_sums), by_key, start, segments)


def _backward(static: AttentionMask, settings: _Settings, residuals: Any, d_outputs: jax.Array) -> tuple[Any, ...]:
    by_query, by_key, start, segments = residuals
    mask = static._replace(start=start, segments=segments)
    (d_queries,), d_by_key = _run(_BACKWARD, (*by_query, d_outputs), by_key, mask, settings)
    return d_queries, d_by_key, None, None


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)


def _run(direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, settings: _Settings) -> _Results:
    arguments, is_chunk = (direction, by_query, by_key, mask), by_query[0].shape[1] < by_key[0].shape[1]
    if settings.heads_at_once:
        return _by_heads(*arguments, settings.heads_at_once, settings._replace(heads_at_once=None))
    if not (mask.is_causal or mask.window or mask.segments):
        return direction.call(by_query, by_key, Pattern())
    if (mask.segments and settings.documents == "bands") or (not mask.is_causal and (mask.window or is_chunk)):
        return _in_bands(*arguments)
    by_offsets = settings.documents == "offsets"
    direct = functools.partial(_own_keys_and_past if is_chunk else _own_keys, *arguments, by_offsets)
    if mask.segments is None or not (is_chunk or by_offsets):
        return direct()
    unsorted = jax.named_scope(RARE_BRANCH)(lambda: _in_bands(*arguments))
    return jax.lax.cond(_are_sorted(mask.segments[1]), direct, unsorted)


def _by_heads(
    direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, count: int, settings: _Settings
) -> _Results:
    """Takes `count` query heads at a time."""
    heads, group = by_query[0].shape[2], by_query[0].shape[2] // by_key[0].shape[2]

    def add_heads(index: jax.Array, total: _Results) -> _Results:
        first, first_key = index * count, index * count // group

        def of_key_heads(arrays: Group) -> Group:
            return tuple(jax.lax.dynamic_slice_in_dim(x, first_key, max(1, count // group), 2) for x in arrays)

        of_heads = tuple(jax.lax.dynamic_slice_in_dim(x, first, count, 2) for x in (total[0][0], *by_query[1:]))
        new = _run(direction, of_heads, of_key_heads(by_key), mask, settings)
        return _put(total[0], new[0], first, 2), _put(total[1], _add(of_key_heads(total[1]), new[1]), first_key, 2)

    # Each head's first result overwrites its queries, which saves an array of their size.
    (_, *others), for_keys = direction.initial(by_query[0], by_key)
    return jax.lax.fori_loop(0, heads // count, add_heads, ((by_query[0], *others), for_keys))


def _are_sorted(ids: jax.Array) -> jax.Array:
    """Whether each row's segment ids are sorted, apart from padding at its end, so that documents are contiguous."""
    falls = jnp.sum(ids[:, 1:] < ids[:, :-1], axis=1)
    return jnp.all((falls == 0) | ((falls == 1) & (ids[:, -1] < ids[:, 0])))


def _own_keys(direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool) -> _Results:
    """Attends from the queries to the keys at the same range of positions."""
    rows, length = by_query[0].shape[:2]
    pattern = Pattern(causal=mask.is_causal, window=mask.window if mask.window and mask.window < length else None)
    if mask.segments is None:
        return direction.call(by_query, by_key, pattern)
    ids = mask.segments[0]
    if not by_offsets:
        return direction.call(by_query, by_key, pattern._replace(visible=ids[:, :, None] == ids[:, None]))

    slots = rows * min(_SLOTS, length)
    is_first = jnp.pad(ids[:, 1:] != ids[:, :-1], ((0, 0), (1, 0)), constant_values=True)
    document = jnp.cumsum(is_first.ravel(), dtype=jnp.int32) - 1

    def add_group(group: jax.Array, total: _Results) -> _Results:
        slot = document - group * slots
        bounds = jnp.searchsorted(slot, jnp.arange(slots + 1), method="scan_unrolled")
        documents = Documents(bounds, slot.reshape(rows, length))
        new = direction.call(by_query, by_key, pattern._replace(documents=documents))
        return direction.combine(total[0], new[0]), _add(total[1], new[1])

    return jax.lax.fori_loop(0, document[-1] // slots + 1, add_group, direction.initial(by_query[0], by_key))


def _own_keys_and_past(
    direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask, by_offsets: bool
) -> _Results:
    """Attends from a chunk of the sequence to its own keys and to those of earlier chunks.

    Only the chunk's first document can attend to earlier chunks, and only as far back as the window.
    """
    (rows, length), key_length, start = by_query[0].shape[:2], by_key[0].shape[1], mask.start
    chunk_keys = tuple(jax.lax.dynamic_slice_in_dim(x, start, length, 1) for x in by_key)
    chunk_by_query, chunk_by_key = _own_keys(direction, by_query, chunk_keys, mask, by_offsets)

    first_key, query_count, max_keys = jnp.zeros(rows, jnp.int32), jnp.full(rows, length), key_length - length
    max_queries = length
    if mask.segments is not None:
        query_count = jnp.sum(mask.segments[0] == mask.segments[0][:, :1], axis=1)
        first_key = jnp.argmax(mask.segments[1] == mask.segments[0][:, :1], axis=1)
    if mask.window:
        first_key = jnp.maximum(first_key, start - mask.window + 1)
        query_count = jnp.minimum(query_count, mask.window - 1)
        reach = max(2, mask.window // 2 * 2)  # with a mask, cuDNN needs even lengths
        max_keys, max_queries = min(max_keys, reach), min(max_queries, reach)
    positions = first_key[:, None] + jnp.arange(max_keys)
    pattern = Pattern(lengths=(query_count, start - first_key))
    if mask.window:  # cuDNN aligns its own window to the first key, so this one needs an explicit mask
        distance = (start + jnp.arange(max_queries))[:, None] - positions[:, None]
        pattern = pattern._replace(visible=distance < mask.window)
    is_shifted = mask.segments is not None or mask.window
    index: Any = (jnp.arange(rows)[:, None], positions % key_length) if is_shifted else (slice(None), slice(max_keys))
    leading, chunk_leading = (tuple(x[:, :max_queries] for x in group) for group in (by_query, chunk_by_query))
    past_by_query, past_by_key = direction.call(leading, tuple(x[index] for x in by_key), pattern)

    def scatter_to_all_keys(chunk: jax.Array, past: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(chunk, shape=by_key[0].shape)
        return jax.lax.dynamic_update_slice_in_dim(zeros.at[index].set(past, unique_indices=True), chunk, start, 1)

    merged = _put(chunk_by_query, direction.combine(chunk_leading, past_by_query), 0, 1)
    return merged, tuple(map(scatter_to_all_keys, chunk_by_key, past_by_key))


def _in_bands(direction: _Pass, by_query: Group, by_key: Group, mask: AttentionMask) -> _Results:
    """Handles any mask, such as one with unsorted segment ids: each band of queries gets its part as a dense mask."""
    (rows, length), key_length = by_query[0].shape[:2], by_key[0].shape[1]
    most = min(_MAX_BAND_LENGTH, length // 2, _MAX_BAND_MASK_SIZE // (rows * key_length))
    size = max(size for size in range(2, max(2, most) + 1, 2) if length % size == 0)

    def add_band(band: jax.Array, total: _Results) -> _Results:
        band_queries = tuple(jax.lax.dynamic_slice_in_dim(x, band * size, size, 1) for x in by_query)
        in_band = mask.for_queries(mask.start + band * size, size)
        lengths = jnp.full(rows, size), jnp.full(rows, in_band.start + size if mask.is_causal else key_length)
        new = direction.call(band_queries, by_key, Pattern(lengths=lengths, visible=in_band.mask(size, key_length)))
        return _put(total[0], new[0], band * size, 1), _add(total[1], new[1])

    by_key_float32 = tuple(x.astype(jnp.float32) for x in by_key)  # a key's gradient is a sum over the bands
    # A while loop, since from a scan JAX would hoist the masks of all the bands out of the loop over layers.
    _, results = jax.lax.while_loop(
        lambda state: state[0] < length // size,
        lambda state: (state[0] + 1, add_band(*state)),
        (jnp.int32(0), direction.initial(by_query[0], by_key_float32)),
    )
    return results[0], tuple(x.astype(by_key[0].dtype) for x in results[1])


def _merge(one: Group, other: Group) -> Group:
    """Merges the `(outputs, log_sums)` of attention over two sets of keys into those over their union."""
    log_sums = jnp.logaddexp(one[1], other[1])
    first, second = (outputs * jnp.exp(part - log_sums)[..., None] for outputs, part in (one, other))
    return (first + second).astype(one[0].dtype), log_sums


def _add(one: Group, other: Group) -> Group:
    return tuple(map(jnp.add, one, other))


def _put(whole: Group, part: Group, start: jax.Array | int, dim: int) -> Group:
    return tuple(jax.lax.dynamic_update_slice_in_dim(*both, start, dim) for both in zip(whole, part, strict=True))


_FORWARD = _Pass(
    cudnn.forward,
    _merge,
    lambda queries, _: ((jnp.zeros_like(queries), jnp.full_like(queries[..., 0], cudnn.EMPTY_LOG_SUM, "float32")), ()),
)
_BACKWARD = _Pass(
    cudnn.backward, _add, lambda queries, by_key: ((jnp.zeros_like(queries),), tuple(map(jnp.zeros_like, by_key)))
)
