"""A language model's head and cross-entropy in one, holding the logits of a few positions at a time."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from zerojax.kernels.cross_entropy_tiled import tiled_total
from zerojax.sharding.hints import can_run_per_shard, map_rows, zero_group_size

_FEWEST_CHUNKS = 8
_LONGEST_CHUNK = 1024  # positions
_LARGEST_WHOLE_HEAD = 2**28  # elements; gathered, with its float32 gradient, that is 1.5 GiB on every device


def cross_entropy(hidden: jax.Array, head: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted sum over positions of -log softmax(hidden @ head)[target], in float32.

    `hidden` is [rows, length, width], `head` [width, vocab], `targets` and `weights` [rows, length].
    It is differentiable in `hidden` and `head`.
    """
    chex.assert_shape(hidden, (*targets.shape, len(head)))
    shards = zero_group_size()
    if head.size >= _LARGEST_WHOLE_HEAD and shards > 1 and head.shape[1] % shards == 0 and can_run_per_shard(hidden):
        flat = (x.reshape(-1, *x.shape[2:]) for x in (hidden, targets, weights.astype(jnp.float32)))
        return tiled_total(head.astype(hidden.dtype), *flat)
    totals = map_rows(
        lambda *arrays: _total(*arrays)[None], head.astype(hidden.dtype), hidden, targets, weights.astype(jnp.float32)
    )
    return totals.sum()


@jax.custom_vjp
def _total(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    return _total_and_gradients(head, hidden, targets, weights)[0]  # the compiler drops the gradients


def _total_and_gradients(
    head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The total is a scalar, so its gradients can be taken while each chunk's logits are at hand.

    The backward pass then only scales them, and no logits are stored or computed twice.
    """
    rows, length, width = hidden.shape
    chunks = max(min(_FEWEST_CHUNKS, length), -(-length // _LONGEST_CHUNK))

    def cut(x: jax.Array) -> jax.Array:  # [rows, length, ...] -> [chunks, positions, ...]
        x = x.reshape(rows * length, *x.shape[2:])
        x = jnp.pad(x, [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1))  # with weight zero
        return x.reshape(chunks, -1, *x.shape[1:])

    def one_chunk(d_head: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        hidden, targets, weights = chunk
        logits = jnp.dot(hidden, head, preferred_element_type=jnp.float32)
        log_sums = jax.nn.logsumexp(logits, axis=-1)
        is_target = jnp.arange(logits.shape[-1]) == targets[:, None]
        total = jnp.sum(weights * (log_sums - jnp.sum(jnp.where(is_target, logits, 0.0), axis=-1)))
        d_logits = (weights[:, None] * (jnp.exp(logits - log_sums[:, None]) - is_target)).astype(hidden.dtype)
        d_head += jnp.dot(hidden.T, d_logits, preferred_element_type=jnp.float32)
        return d_head, (total, jnp.dot(d_logits, head.T).astype(hidden.dtype))

    d_head, (totals, d_hidden) = jax.lax.scan(
        one_chunk, jnp.zeros(head.shape, jnp.float32), (cut(hidden), cut(targets), cut(weights))
    )
    d_hidden = d_hidden.reshape(-1, width)[: rows * length].reshape(hidden.shape)
    return totals.sum(), (d_head, d_hidden)


def _scale_gradients(gradients: tuple[jax.Array, jax.Array], d_total: jax.Array) -> tuple[jax.Array | None, ...]:
    """The head's is narrowed only now: unscaled, a sum over many positions could overflow float16."""
    return *((d_total * gradient).astype(gradients[1].dtype) for gradient in gradients), None, None


_total.defvjp(_total_and_gradients, _scale_gradients)
