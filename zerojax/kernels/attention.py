"""Causal grouped-query attention: splash on TPUs, cuDNN on the GPUs that have it, XLA elsewhere."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.kernels.gpus import compute_capability
from zerojax.sharding.hints import knows_its_devices, map_rows
from zerojax.sharding.mesh import platform_of

_MOST_BANDS, _THINNEST_BAND = 2, 128


class Sight(NamedTuple):
    """Which of the keys at or before its own position a query sees."""

    start: jax.Array | int = 0  # the position of the first query among the keys
    segments: tuple[jax.Array, jax.Array] | None = None  # ids [rows, length] of queries and keys, which must be equal
    window: int | None = None  # how many positions, its own included

    def mask(self, length: int, key_length: int) -> jax.Array:
        """[rows or 1, length, key_length]"""
        distance = self.start + jnp.arange(length)[:, None] - jnp.arange(key_length)
        visible = ((distance >= 0) & (distance < (self.window or key_length)))[None]
        if self.segments is not None:
            visible &= self.segments[0][:, :, None] == self.segments[1][:, None]
        return visible


def causal_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, sight: Sight = Sight()) -> jax.Array:  # noqa: B008
    """Each position attends to itself and those before it. Softmax is taken in float32.

    `queries` and the result are [rows, length, heads, head_width]; `keys` and `values` are
    [rows, key_length, kv_heads, head_width].
    """
    if _splash_takes(queries, keys):
        from zerojax.kernels.attention_tpu import attend  # Pallas takes a while to import

        def own_rows(start: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, *segments: Any) -> jax.Array:
            return attend(q, k, v, sight._replace(start=start, segments=segments or None))

        return map_rows(own_rows, jnp.asarray(sight.start), queries, keys, values, *sight.segments or ())
    visible = sight.mask(queries.shape[1], keys.shape[1])
    if _cudnn_takes(queries):
        is_triangle = queries.shape[1] == keys.shape[1] and sight.segments is None and not sight.window
        mask = None if is_triangle else jnp.broadcast_to(visible[:, None], (len(queries), 1, *visible.shape[1:]))
        return jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, is_causal=is_triangle, implementation="cudnn"
        )
    length, key_length = queries.shape[1], keys.shape[1]
    # A band of queries needs no key past its end. That is known here only without chunks.
    bands = max(1, min(_MOST_BANDS, length // _THINNEST_BAND)) if length == key_length else 1
    ends = [length * band // bands for band in range(bands + 1)]
    mixed = [
        _plain(queries[:, start:stop], keys[:, :seen], values[:, :seen], visible[:, start:stop, :seen])
        for start, stop in itertools.pairwise(ends)
        for seen in [key_length - length + stop]
    ]
    return jnp.concatenate(mixed, axis=1)


def _plain(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    rows, length, heads, head_width = queries.shape
    # The heads of a group become more queries of one head, so keys and values are never repeated.
    grouped = (queries * head_width**-0.5).swapaxes(1, 2).reshape(rows, keys.shape[2], -1, head_width)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, keys.swapaxes(1, 2), preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tile(visible, (1, heads // keys.shape[2], 1))[:, None], scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = jnp.einsum(
        "bhqk,bhkd->bhqd", weights.astype(values.dtype), values.swapaxes(1, 2), preferred_element_type=jnp.float32
    )
    return (
        (mixed / weights.sum(-1, keepdims=True))
        .astype(values.dtype)
        .reshape(rows, heads, length, head_width)
        .swapaxes(1, 2)
    )


def _splash_takes(queries: jax.Array, keys: jax.Array) -> bool:
    return (
        platform_of(jax.sharding.get_abstract_mesh()) == "tpu"
        and knows_its_devices(queries)
        and queries.dtype in (jnp.bfloat16, jnp.float32)
        and queries.shape[1] % 128 == keys.shape[1] % 128 == 0
    )


def _cudnn_takes(queries: jax.Array) -> bool:
    _, length, _, head_width = queries.shape
    return (
        platform_of(jax.sharding.get_abstract_mesh()) == "gpu"
        and compute_capability() >= 8.0
        and queries.dtype in (jnp.bfloat16, jnp.float16)
        and head_width % 8 == 0
        and head_width <= 128
        and length % 2 == 0
    )
