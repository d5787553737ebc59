"""One call of cuDNN's attention on one device, forward or backward.

These functions bind JAX's cuDNN primitives directly, because JAX's wrapper around them has three problems.
It asks the local backend what the GPU can do, although a program may be compiled for other GPUs. Its partitioning
rule puts a memory address into the key of the compilation cache. And it cannot run the backward pass for a subset of
the keys. On JAX 0.10 it also computes wrong offsets for packed keys that have fewer heads than the queries, and
computes a gradient for a boolean mask.
"""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.custom_batching import sequential_vmap

EMPTY_LOG_SUM = -1e30
"""The log-sum-exp of a query that a call leaves out. It is finite so that merging two of them gives no NaN."""

_TAKES_SCORE_MOD = "score_mod_name" in inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters

Group = tuple[jax.Array, ...]
"""Arrays [rows, length, heads, ...] that belong to the same positions."""


class Documents(NamedTuple):
    """The packed documents of one call, each in a numbered slot. Positions count through a device's rows in order."""

    bounds: jax.Array  # [rows x slots + 1]: where the document in each slot starts, and where the last one ends
    slot: jax.Array  # [rows, length]: the slot of each position's document; out of range if the call leaves it out


class Pattern(NamedTuple):
    """Which pairs of queries and keys a call scores. cuDNN skips blocks that any field except `visible` masks."""

    causal: bool = False  # query i sees no key after key i
    window: int | None = None  # query i sees no key before i - window + 1
    lengths: tuple[jax.Array, jax.Array] | None = None  # [rows] each: how many leading queries and keys are used
    documents: Documents | None = None  # needs a GPU from Hopper on
    visible: jax.Array | None = None  # booleans [rows or 1, length, key_length]
    bias: jax.Array | None = None  # [heads, length, key_length], in place of `visible`


def forward(by_query: Group, by_key: Group, pattern: Pattern) -> tuple[Group, Group]:
    """Maps `(queries,)` and `(keys, values)` to `(outputs, log_sums)` and `()`.

    `log_sums` is the log-sum-exp of each query's scores, [rows, length, heads].
    """
    (queries,), (has_query, _) = by_query, _active_positions(by_query, by_key, pattern)
    operands, parameters = _arguments(queries, by_key, pattern)
    outputs, log_sums = _bind(fused._dot_product_attention_fwd_p, operands, parameters | {"is_training": True})
    if pattern.documents:  # cuDNN gives each slot a row of its own
        bounds, slot = pattern.documents
        slot = jnp.clip(slot, 0, len(log_sums) - 1)
        position = jnp.arange(slot.size).reshape(slot.shape) - bounds[slot]
        log_sums = log_sums.at[slot, :, position].get(mode="clip")
    else:
        log_sums = log_sums.swapaxes(1, 2)
    return (_fill_inactive(has_query, outputs, 0), _fill_inactive(has_query, log_sums, EMPTY_LOG_SUM)), ()


def backward(by_query: Group, by_key: Group, pattern: Pattern) -> tuple[Group, Group]:
    """Maps `(queries, outputs, log_sums, d_outputs)` and `(keys, values)` to `(d_queries,)` and `(d_keys, d_values)`.

    `outputs` and `log_sums` may come from attention over more keys. The result is then these keys' contribution.
    The gradient of a pattern's bias follows that of the queries.
    """
    queries, outputs, log_sums, d_outputs = by_query
    has_query, has_key = _active_positions(by_query, by_key, pattern)
    if pattern.documents:
        positions = pattern.documents.bounds[:-1, None] + jnp.arange(queries.shape[1])
        log_sums = log_sums.reshape(-1, log_sums.shape[2]).at[positions].get(mode="clip")
    operands, parameters = _arguments(queries, by_key, pattern)
    operands += [log_sums.swapaxes(1, 2), outputs, d_outputs]
    d_queries, d_keys, d_values, *d_bias = _bind(fused._dot_product_attention_bwd_p, operands, parameters)
    d_by_key = tuple(_fill_inactive(has_key, x, 0) for x in (d_keys, d_values))
    return (_fill_inactive(has_query, d_queries, 0), *(x[0] for x in d_bias)), d_by_key


def _bind(primitive: Any, operands: list[jax.Array], parameters: dict[str, Any]) -> Any:
    """The primitives have no rule for `vmap`, so under it they run once for each index."""
    return sequential_vmap(functools.partial(primitive.bind, **parameters))(*operands)


def _arguments(queries: jax.Array, by_key: Group, pattern: Pattern) -> tuple[list[jax.Array], dict[str, Any]]:
    """Returns the operands and parameters that both primitives take."""
    (rows, _, _, head_width), (keys, values) = queries.shape, by_key
    unused = jnp.zeros(0, queries.dtype)
    bias, lengths, offsets = unused if pattern.bias is None else pattern.bias[None], [unused] * 2, [unused] * 2
    if pattern.visible is not None:
        bias = jnp.where(pattern.visible[:, None], 0, fused.get_large_negative_number(queries.dtype))
    if pattern.lengths:
        # An empty row gets one query and one key, and `_active_positions` drops its results.
        lengths = [jnp.maximum(length, 1).astype(jnp.int32) for length in pattern.lengths]
    if pattern.documents:
        bounds = pattern.documents.bounds.astype(jnp.int32)
        lengths = [jnp.diff(bounds).reshape(rows, -1)] * 2
        # Offsets count elements. cuDNN reads one flat list of them, and JAX takes the number of slots from the shape.
        bounds = jnp.pad(bounds, (0, rows - 1), mode="edge").reshape(rows, -1)
        offsets = [bounds * (x.shape[2] * head_width) for x in (queries, keys)]
    kinds = {"PADDING": pattern.lengths or pattern.documents, "CAUSAL": pattern.causal}
    parameters = {
        "scale": head_width**-0.5,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (bias.size > 0, pattern.bias is not None),  # whether there is a bias, and a gradient for it
        "mask_type": fused.MaskType["_".join(kind for kind in kinds if kinds[kind]) or "NO_MASK"],
        "layout": fused.AttentionLayout.BTNH.value,
        "sliding_window_length": pattern.window,
    } | ({"score_mod_name": None, "score_mod_jaxpr": None} if _TAKES_SCORE_MOD else {})
    return [queries, keys, values, bias, *lengths, *offsets, unused, unused], parameters


def _active_positions(by_query: Group, by_key: Group, pattern: Pattern) -> list[jax.Array | None]:
    """Returns which queries and which keys the call uses, each as booleans [rows, length], or None if it uses all."""
    if pattern.documents:
        bounds, slot = pattern.documents
        return [(slot >= 0) & (slot < len(bounds) - 1)] * 2
    if pattern.lengths:
        has_pairs = jnp.minimum(*pattern.lengths) > 0
        sides = zip((by_query[0], by_key[0]), pattern.lengths, strict=True)
        return [jnp.arange(x.shape[1]) < (has_pairs * length)[:, None] for x, length in sides]
    return [None, None]


def _fill_inactive(is_active: jax.Array | None, results: jax.Array, fill: float) -> jax.Array:
    """Overwrites the results at unused positions, which cuDNN may leave uninitialised."""
    if is_active is None:
        return results
    return jnp.where(jnp.expand_dims(is_active, range(2, results.ndim)), results, fill)
