"""One call of cuDNN's attention on one device, forward or backward.

These functions bind JAX's cuDNN primitives directly, since the function that JAX builds on them does not serve:
it asks this process's own backend what the GPU can do, its partitioning rule puts an address into the key of
the compilation cache, and it cannot run the backward pass for a part of the keys. On JAX 0.10 it also misplaces
packed keys that have fewer heads than the queries, and computes a gradient for a boolean mask.
"""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.custom_batching import sequential_vmap

NOTHING_SEEN = -1e30
"""The log-sum-exp of a query that a call leaves out. It is finite so that two of them can be added up."""

_TAKES_SCORE_MOD = "score_mod_name" in inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters

Group = tuple[jax.Array, ...]
"""Arrays [rows, length, heads, ...] that belong to the same positions."""


class Documents(NamedTuple):
    """Runs of positions that attend only within themselves, with a device's rows laid end to end."""

    bounds: jax.Array  # [rows x slots + 1]: where the document in each slot starts, and where the last one ends
    slot: jax.Array  # [rows, length]: the slot of each position's document; out of range if the call leaves it out


class Pattern(NamedTuple):
    """The pairs of queries and keys that a call scores. cuDNN skips the blocks that all but `visible` rule out."""

    causal: bool = False  # query i sees no key after key i
    window: int | None = None  # nor any key before i - window + 1
    lengths: tuple[jax.Array, jax.Array] | None = None  # [rows]: only so many of the first queries and keys take part
    documents: Documents | None = None  # needs a GPU from Hopper on
    visible: jax.Array | None = None  # booleans [rows or 1, length, key_length]


def forward(by_query: Group, by_key: Group, pattern: Pattern) -> tuple[Group, Group]:
    """From `(queries,)` and `(keys, values)` to `(outputs, log_sums)` and `()`.

    `log_sums` is the log-sum-exp of each query's scores, [rows, length, heads].
    """
    (queries,), (has_query, _) = by_query, _taking_part(by_query, by_key, pattern)
    operands, parameters = _arguments(queries, by_key, pattern)
    outputs, log_sums = _bind(fused._dot_product_attention_fwd_p, operands, parameters | {"is_training": True})
    if pattern.documents:  # cuDNN gives each slot a row of its own
        bounds, slot = pattern.documents
        slot = jnp.clip(slot, 0, len(log_sums) - 1)
        position = jnp.arange(slot.size).reshape(slot.shape) - bounds[slot]
        log_sums = log_sums.at[slot, :, position].get(mode="clip")
    else:
        log_sums = log_sums.swapaxes(1, 2)
    return (_only(has_query, outputs, 0), _only(has_query, log_sums, NOTHING_SEEN)), ()


def backward(by_query: Group, by_key: Group, pattern: Pattern) -> tuple[Group, Group]:
    """From `(queries, outputs, log_sums, d_outputs)` and `(keys, values)` to `(d_queries,)` and `(d_keys, d_values)`.

    `outputs` and `log_sums` may be those of an attention over more keys. The result is then these keys' share.
    """
    queries, outputs, log_sums, d_outputs = by_query
    has_query, has_key = _taking_part(by_query, by_key, pattern)
    if pattern.documents:
        positions = pattern.documents.bounds[:-1, None] + jnp.arange(queries.shape[1])
        log_sums = log_sums.reshape(-1, log_sums.shape[2]).at[positions].get(mode="clip")
    operands, parameters = _arguments(queries, by_key, pattern)
    operands += [log_sums.swapaxes(1, 2), outputs, d_outputs]
    d_queries, d_keys, d_values = _bind(fused._dot_product_attention_bwd_p, operands, parameters)
    return (_only(has_query, d_queries, 0),), (_only(has_key, d_keys, 0), _only(has_key, d_values, 0))


def _bind(primitive: Any, operands: list[jax.Array], parameters: dict[str, Any]) -> Any:
    """The primitives have no rule for `vmap`, so under it they run once for each index."""
    return sequential_vmap(functools.partial(primitive.bind, **parameters))(*operands)


def _arguments(queries: jax.Array, by_key: Group, pattern: Pattern) -> tuple[list[jax.Array], dict[str, Any]]:
    """The operands and parameters that both primitives take."""
    (rows, _, _, head_width), (keys, values) = queries.shape, by_key
    unused = jnp.zeros(0, queries.dtype)
    bias, lengths, offsets = unused, [unused] * 2, [unused] * 2
    if pattern.visible is not None:
        bias = jnp.where(pattern.visible[:, None], 0, fused.get_large_negative_number(queries.dtype))
    if pattern.lengths:
        # An empty row gets one query and one key, and `_taking_part` drops its results.
        lengths = [jnp.maximum(length, 1).astype(jnp.int32) for length in pattern.lengths]
    if pattern.documents:
        bounds = pattern.documents.bounds.astype(jnp.int32)
        lengths = [jnp.diff(bounds).reshape(rows, -1)] * 2
        # Offsets count elements. cuDNN reads one flat list of them, and JAX takes the number of slots from the shape.
        bounds = jnp.pad(bounds, (0, rows - 1), mode="edge").reshape(rows, -1)
        offsets = [bounds * (x.shape[2] * head_width) for x in (queries, keys)]
    kinds = ["PADDING"] * bool(pattern.lengths or pattern.documents) + ["CAUSAL"] * pattern.causal
    parameters = {
        "scale": head_width**-0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (pattern.visible is not None, False),  # a bias, and no gradient for it
        "mask_type": fused.MaskType["_".join(kinds)],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": pattern.window,
    } | ({"score_mod_name": None, "score_mod_jaxpr": None} if _TAKES_SCORE_MOD else {})
    return [queries, keys, values, bias, *lengths, *offsets, unused, unused], parameters


def _taking_part(by_query: Group, by_key: Group, pattern: Pattern) -> list[jax.Array | None]:
    """For the queries and for the keys: booleans [rows, length], or None if all take part."""
    if pattern.documents:
        bounds, slot = pattern.documents
        return [(slot >= 0) & (slot < len(bounds) - 1)] * 2
    if pattern.lengths:
        has_pairs = jnp.minimum(*pattern.lengths) > 0
        sides = zip((by_query[0], by_key[0]), pattern.lengths, strict=True)
        return [jnp.arange(x.shape[1]) < (has_pairs * length)[:, None] for x, length in sides]
    return [None, None]


def _only(takes_part: jax.Array | None, results: jax.Array, otherwise: float) -> jax.Array:
    """cuDNN need not write the results of the positions that it leaves out, so those may hold anything."""
    if takes_part is None:
        return results
    return jnp.where(jnp.expand_dims(takes_part, range(2, results.ndim)), results, otherwise)
