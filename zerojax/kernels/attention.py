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

_MOST_BANDS, _THINNEST_BAND = 2, 128

Sight = AttentionMask  # the name that programs may import it by


def causal_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    sight: AttentionMask = AttentionMask(),  # noqa: B008
) -> jax.Array:
    """Each position attends to itself and those before it. Softmax is taken in float32.

    `queries` and the result are [rows, length, heads, head_width]; `keys` and `values` are
    [rows, key_length, kv_heads, head_width].
    """
    if kernel := _kernel_for(queries, keys):

        def own_rows(start: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, *segments: Any) -> jax.Array:
            return kernel(q, k, v, sight._replace(start=start, segments=segments or None))

        return map_rows(own_rows, jnp.asarray(sight.start), queries, keys, values, *sight.segments or ())
    visible = sight.mask(queries.shape[1], keys.shape[1])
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


@jax.named_scope(PLAIN_SCOPE)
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


def _kernel_for(queries: jax.Array, keys: jax.Array) -> Callable[..., jax.Array] | None:
    """The function that attends on one device's rows, if the mesh's devices have one for these arrays."""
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
        and head_width <= 128
        and length % 2 == key_length % 2 == 0
    ):
        # On Hopper, a deterministic backward pass takes length x length of workspace for each document's slot.
        by_offsets = capability >= (10.0 if is_deterministic() else 9.0)
        return functools.partial(attention_gpu.attend, by_offsets=by_offsets)
    return None
