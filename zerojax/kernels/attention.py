"""Grouped-query attention: splash on TPUs, cuDNN on the GPUs that have it, XLA elsewhere."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from zerojax.errors import ConfigError
from zerojax.kernels import attention_kernels, attention_xla
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.attention_sharded import attend_per_shard
from zerojax.kernels.selection import kernel_platform, stand_in
from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import shard_count

attention_dtype = jax.make_user_context(None)
"""Under autocast, its `value` is the dtype that `attention` casts float32 arrays to, since cuDNN takes only 16 bits."""


def attention(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    *,
    segments: ArrayLike | None = None,
    window: int | None = None,
    causal: bool = True,
    start: ArrayLike | None = None,
) -> jax.Array:
    """`softmax(queries @ keys.T / sqrt(head_width)) @ values` for each head, in the dtype of `values`.

    It uses the devices' fused kernel where they have one. In an engine's step it divides its work over `mesh.context`
    and `mesh.tensor`, and it gives the same result outside one.

    >>> queries, keys = jnp.ones((2, 16, 4, 8)), jnp.ones((2, 16, 2, 8))
    >>> attention(queries, keys, keys, segments=jnp.zeros((2, 16), int), window=4).shape
    (2, 16, 4, 8)

    Args:
        queries: [rows, length, heads, head_width], which is also the shape of the result.
        keys: [rows, key_length, kv_heads, head_width]. Consecutive query heads share a key head if there are fewer.
        values: of the same shape as `keys`.
        segments: integers [rows, key_length]. A position attends only to those with its own id.
        window: a position attends only to those less than this far from it.
        causal: whether a position attends to no later one.
        start: the position of the first query, if the queries are a chunk of the keys' sequence. It may be traced.

    Raises:
        ConfigError: if the arguments do not fit each other, or if `mesh.context` does not divide the length.
    """
    queries, keys, values = map(jnp.asarray, (queries, keys, values))
    _check_arrays(queries, keys, values)
    (rows, length), key_length = queries.shape[:2], keys.shape[1]
    if window is not None and (isinstance(window, bool) or not isinstance(window, int | np.integer) or window < 1):
        raise ConfigError(f"attention's window should be a positive Python integer or None; got {window!r}")
    if not isinstance(causal, bool | np.bool_):
        raise ConfigError(f"attention's causal should be True or False; got {causal!r}")
    if causal or window or segments is not None:
        _check_start(start, length, key_length)
    mask = AttentionMask(0 if start is None else jnp.int32(start), None, window and int(window), is_causal=bool(causal))
    if segments is not None:
        ids = jnp.asarray(segments)
        if ids.shape != (rows, key_length) or jnp.issubdtype(ids.dtype, jnp.inexact):
            raise ConfigError(
                f"attention's segments should be integers [{rows}, {key_length}], an id for each key; got {_show(ids)}"
            )
        ids = ids.astype(jnp.int32)
        mask = mask._replace(segments=(ids, ids)).for_queries(mask.start, length)
    dtype = values.dtype if attention_dtype.value is None or values.dtype != jnp.float32 else attention_dtype.value
    return causal_attention(queries.astype(dtype), keys.astype(dtype), values.astype(dtype), mask).astype(values.dtype)


def causal_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask = AttentionMask(),  # noqa: B008
) -> jax.Array:
    """`attention` without its checks, under a mask that is causal by default. The softmax is computed in float32.

    Args:
        queries: [rows, length, heads, head_width], which is also the shape of the result.
        keys: [rows, key_length, kv_heads, head_width]. If the queries are a chunk of the sequence, the keys are longer.
        values: of the same shape as `keys`.
        mask: gives the chunk's position, the packed documents and the sliding window.
    """
    if stand_in.value:
        return stand_in.value(queries, keys, values, mask)
    if shard_count(Dim.TOKENS) > 1 or attention_kernels.has_kernel(queries, keys, mask):
        multiple = 128 if kernel_platform() == "tpu" else 2
        return attend_per_shard(attention_kernels.attend, queries, keys, values, mask, piece_multiple=multiple)
    return attention_xla.attend(queries, keys, values, mask)


def _check_arrays(queries: jax.Array, keys: jax.Array, values: jax.Array) -> None:
    got = f"got queries {_show(queries)}, keys {_show(keys)} and values {_show(values)}"
    if not all(x.ndim == 4 and x.size and jnp.issubdtype(x.dtype, jnp.floating) for x in (queries, keys, values)):
        raise ConfigError(f"attention takes floating-point arrays [rows, length, heads, head_width]; {got}")
    if keys.shape != values.shape or queries.shape[::3] != keys.shape[::3]:
        raise ConfigError(
            f"attention needs keys and values of one shape, with the rows and the head width of the queries; {got}"
        )
    if queries.shape[2] % keys.shape[2]:
        raise ConfigError(
            f"attention's {keys.shape[2]} key heads do not divide its {queries.shape[2]} query heads; the arrays "
            f"should be [rows, length, heads, head_width], and it {got}"
        )


def _check_start(start: Any, length: int, key_length: int) -> None:
    """A mask that depends on positions needs to know where the queries lie among the keys."""
    if length > key_length or (start is None and length < key_length):
        raise ConfigError(
            f"attention has {length} queries and {key_length} keys; for a chunk of a sequence pass its first position "
            "as start, and for cross-attention pass causal=False with no segments or window"
        )
    if start is None:
        return
    is_integer = jnp.ndim(start) == 0 and jnp.issubdtype(jnp.result_type(start), jnp.integer)
    if not is_integer or not (isinstance(start, jax.core.Tracer) or 0 <= start <= key_length - length):
        raise ConfigError(
            f"attention's start should be an integer from 0 to {key_length - length}, for {length} queries among "
            f"{key_length} keys; got {start!r}"
        )


def _show(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
