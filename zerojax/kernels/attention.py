"""Causal grouped-query attention: splash on TPUs, cuDNN on the GPUs that have it, XLA elsewhere."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.compiler import is_deterministic
from zerojax.kernels import attention_gpu
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.gpus import compute_capability
from zerojax.sharding.hints import can_run_per_shard, map_rows
from zerojax.sharding.mesh import platform_of

PLAIN_SCOPE = "plain_attention"
"""The `jax.named_scope` by which a compiled program shows that it attends without a kernel."""

_MAX_BANDS, _MIN_BAND_LENGTH = 2, 128

Sight = AttentionMask  # an alias, for programs that import this name


def causal_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    sight: AttentionMask = AttentionMask(),  # noqa: B008
) -> jax.Array:
    """Attention in which each position sees itself and earlier positions. The softmax is computed in float32.

    Args:
        queries: [rows, length, heads, head_width], which is also the shape of the result.
        keys: [rows, key_length, kv_heads, head_width]. If the queries are a chunk of the sequence, the keys are longer.
        values: of the same shape as `keys`.
        sight: the attention mask, which gives the chunk's position, the packed documents and the sliding window.
    """
    if kernel := _kernel_for(queries, keys):
        return _attend_per_shard(kernel, queries, keys, values, sight)
    visible = sight.mask(queries.shape[1], keys.shape[1])
    length, key_length = queries.shape[1], keys.shape[1]
    # Splitting the queries into bands saves work, since a band needs no key past its own end.
    # A chunk is not split, because its position among the keys is not static.
    bands = max(1, min(_MAX_BANDS, length // _MIN_BAND_LENGTH)) if length == key_length else 1
    bounds = [length * band // bands for band in range(bands + 1)]
    outputs = [
        _xla_attention(
            queries[:, start:stop], keys[:, :key_stop], values[:, :key_stop], visible[:, start:stop, :key_stop]
        )
        for start, stop in itertools.pairwise(bounds)
        for key_stop in [key_length - length + stop]
    ]
    return jnp.concatenate(outputs, axis=1)


def _attend_per_shard(
    kernel: Callable[..., jax.Array], queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask
) -> jax.Array:
    """A kernel's window is static, so one that may not apply takes a branch with it and a branch without."""
    has_window = bool(mask.window and mask.window < keys.shape[1])

    def attend(window: int | None) -> jax.Array:
        def on_a_shard(start: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, *segments: Any) -> jax.Array:
            return kernel(q, k, v, AttentionMask(start, segments or None, window))

        return map_rows(on_a_shard, jnp.asarray(mask.start), queries, keys, values, *mask.segments or ())

    if isinstance(mask.is_windowed, bool) or not has_window:
        return attend(None if mask.is_windowed is False else mask.window)
    return jax.lax.cond(mask.is_windowed, lambda: attend(mask.window), lambda: attend(None))


@jax.named_scope(PLAIN_SCOPE)
def _xla_attention(queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array) -> jax.Array:
    rows, length, heads, head_width = queries.shape
    # Query heads that share a key head are folded into the length dim, so keys and values are never repeated.
    grouped = (queries * head_width**-0.5).swapaxes(1, 2).reshape(rows, keys.shape[2], -1, head_width)
    scores = jnp.einsum("bhqd,bhkd->bhqk", grouped, keys.swapaxes(1, 2), preferred_element_type=jnp.float32)
    scores = jnp.where(jnp.tile(visible, (1, heads // keys.shape[2], 1))[:, None], scores, -jnp.inf)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    outputs = jnp.einsum(
        "bhqk,bhkd->bhqd", weights.astype(values.dtype), values.swapaxes(1, 2), preferred_element_type=jnp.float32
    )
    return (
        (outputs / weights.sum(-1, keepdims=True))
        .astype(values.dtype)
        .reshape(rows, heads, length, head_width)
        .swapaxes(1, 2)
    )


def _kernel_for(queries: jax.Array, keys: jax.Array) -> Callable[..., jax.Array] | None:
    """Returns the fused kernel for one device's rows, or None if the devices have none for these shapes and dtypes."""
    (_, length, _, head_width), key_length = queries.shape, keys.shape[1]
    platform = platform_of(jax.sharding.get_abstract_mesh())
    if (
        platform == "tpu"
        and can_run_per_shard(queries)
        and queries.dtype in (jnp.bfloat16, jnp.float32)
        and length % 128 == key_length % 128 == 0
    ):
        from zerojax.kernels.attention_tpu import attend  # Pallas takes a while to import

        return attend
    if (
        (capability := compute_capability()) >= 8.0
        and queries.dtype in (jnp.bfloat16, jnp.float16)
        and head_width % 8 == 0
        and head_width <= (256 if 9.0 <= capability < 10.0 else 128)
        and length % 2 == key_length % 2 == 0
    ):
        # On Hopper, a deterministic backward pass needs a length x length workspace for each document slot.
        by_offsets = capability >= (10.0 if is_deterministic() else 9.0)
        return functools.partial(attention_gpu.attend, by_offsets=by_offsets)
    return None
