"""A language model's head and cross-entropy in one, holding the logits of a few positions at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.errors import ConfigError
from zerojax.graph.operations import as_sum_over_rows
from zerojax.kernels.cross_entropy_tiled import tiled_total
from zerojax.sharding.axes import TENSOR, Dim
from zerojax.sharding.hints import can_run_per_shard, constrain, map_shards, shard_count, zero_group_size

_FEWEST_CHUNKS = 8
_LONGEST_CHUNK = 1024  # positions
_LARGEST_WHOLE_HEAD = 2**28  # elements; gathered, with its float32 gradient, that is 1.5 GiB on every device


def cross_entropy(hidden: jax.Array, head: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted sum over positions of -log softmax(hidden @ head)[target], in float32.

    It holds the logits of only a few positions at a time, and is differentiable in `hidden`, `head` and `weights`.

    >>> float(cross_entropy(jnp.ones((1, 2, 4)), jnp.ones((4, 1)), jnp.zeros((1, 2), int), jnp.ones((1, 2))))
    0.0

    Args:
        hidden: [rows, length, width].
        head: [width, vocab].
        targets: integers [rows, length].
        weights: [rows, length].
    """
    has_ranks = head.ndim == targets.ndim == 2
    if not (has_ranks and weights.shape == targets.shape and hidden.shape == (*targets.shape, len(head))):
        raise ConfigError(
            "cross_entropy takes hidden [rows, length, width], head [width, vocab], and targets and weights "
            f"[rows, length]; got {', '.join(str(list(x.shape)) for x in (hidden, head, targets, weights))}"
        )
    head, weights = head.astype(hidden.dtype), weights.astype(jnp.float32)
    return as_sum_over_rows(_on_the_mesh(head, hidden, targets, weights), hidden, targets, weights)


def _on_the_mesh(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    if not can_run_per_shard(hidden):
        return _total(None, head, hidden, targets, weights)
    if shard_count(Dim.TOKENS) > 1:
        return _over_split_tokens(head, hidden, targets, weights)
    shards = zero_group_size()
    if head.size >= _LARGEST_WHOLE_HEAD and shards > 1 and head.shape[1] % shards == 0:
        return tiled_total(head, *(x.reshape(-1, *x.shape[2:]) for x in (hidden, targets, weights)))
    rows = (Dim.ROWS,)
    mapped = map_shards(lambda x, head, *rest: _total(None, head, x, *rest)[None], [rows, (), rows, rows], rows)
    return mapped(hidden, head, targets, weights).sum()


def _over_split_tokens(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """Each device takes its context shard's positions, and its tensor shard of the vocabulary. No logits move."""
    vocabulary, parts = head.shape[1], shard_count(Dim.VOCABULARY)
    padding = [(0, 0), (0, -hidden.shape[1] % shard_count(Dim.TOKENS))]  # with weight zero
    hidden, targets, weights = (jnp.pad(x, padding + [(0, 0)] * (x.ndim - 2)) for x in (hidden, targets, weights))
    head = jnp.pad(constrain(head, None, Dim.VOCABULARY), [(0, 0), (0, -vocabulary % parts)])

    def on_a_shard(hidden: jax.Array, head: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        if parts > 1:  # transposed, this is the reduce-scatter of the parts of the hidden states' gradient
            hidden = jax.lax.all_gather(hidden, TENSOR, axis=1, tiled=True)
        return _total(vocabulary if parts > 1 else None, head, hidden, targets, weights)[None, None]

    tokens, length = (Dim.ROWS, Dim.TOKENS), (Dim.ROWS, Dim.LENGTH)
    mapped = map_shards(on_a_shard, [tokens, (None, Dim.VOCABULARY), length, length], tokens)
    return mapped(hidden, head, targets, weights).sum()


class _Gradients(NamedTuple):
    """The total's gradients. Those of `head` and `hidden` are in multiples of `unit`."""

    head: jax.Array  # in float32
    hidden: jax.Array
    weights: jax.Array  # each position's loss, which the compiler drops unless it is asked for
    unit: jax.Array | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _total(
    vocabulary: int | None, head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """Given the size of the whole `vocabulary`, `head` is a shard of it, and the result is that shard's share."""
    return _total_and_gradients(vocabulary, head, hidden, targets, weights)[0]  # the compiler drops the gradients


def _total_and_gradients(
    vocabulary: int | None, head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, _Gradients]:
    """The total is a scalar, so its gradients can be taken while each chunk's logits are at hand.

    The backward pass then only scales them, and no logits are stored or computed twice.
    """
    rows, length = targets.shape
    chunks = max(min(_FEWEST_CHUNKS, length), -(-length // _LONGEST_CHUNK))
    # The loss scale comes only in the backward pass, too late to keep small weights within float16's range.
    unit = jnp.abs(weights).max(initial=jnp.finfo(jnp.float32).tiny) if hidden.dtype == jnp.float16 else None

    def cut(x: jax.Array) -> jax.Array:  # [rows, length, ...] -> [chunks, positions, ...]
        x = x.reshape(rows * length, *x.shape[2:])
        x = jnp.pad(x, [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1))  # with weight zero
        return x.reshape(chunks, -1, *x.shape[1:])

    def join(x: jax.Array) -> jax.Array:  # the reverse
        return x.reshape(-1, *x.shape[2:])[: rows * length].reshape(rows, length, *x.shape[2:])

    def one_chunk(d_head: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        hidden, targets, weights = chunk
        logits = jnp.dot(hidden, head, preferred_element_type=jnp.float32)
        ids = jnp.arange(head.shape[1])
        if vocabulary is None:
            log_sums = shard_log_sums = jax.nn.logsumexp(logits, axis=-1)
        else:
            ids += jax.lax.axis_index(TENSOR) * len(ids)
            logits = jnp.where(ids < vocabulary, logits, -jnp.inf)
            # One number for each position is all that the shards exchange.
            log_sums = jax.nn.logsumexp(jax.lax.all_gather(jax.nn.logsumexp(logits, axis=-1), TENSOR), axis=0)
            shard_log_sums = log_sums / jax.lax.axis_size(TENSOR)
        is_target = ids == targets[:, None]
        if vocabulary is not None:
            is_target &= ids < vocabulary
        losses = shard_log_sums - jnp.sum(jnp.where(is_target, logits, 0.0), axis=-1)
        factors = weights if unit is None else weights / unit
        d_logits = (factors[:, None] * (jnp.exp(logits - log_sums[:, None]) - is_target)).astype(hidden.dtype)
        d_head += jnp.dot(hidden.T, d_logits, preferred_element_type=jnp.float32)
        return d_head, (jnp.sum(weights * losses), jnp.dot(d_logits, head.T).astype(hidden.dtype), losses)

    d_head, (totals, d_hidden, losses) = jax.lax.scan(
        one_chunk, jnp.zeros(head.shape, jnp.float32), (cut(hidden), cut(targets), cut(weights))
    )
    return totals.sum(), _Gradients(head=d_head, hidden=join(d_hidden), weights=join(losses), unit=unit)


def _scale_gradients(_: Any, gradients: _Gradients, d_total: jax.Array) -> tuple[jax.Array | None, ...]:
    """The head's is narrowed only now: unscaled, a sum over many positions could overflow float16."""
    scale = d_total if gradients.unit is None else d_total * gradients.unit
    d_head, d_hidden = ((scale * x).astype(gradients.hidden.dtype) for x in (gradients.head, gradients.hidden))
    return d_head, d_hidden, None, d_total * gradients.weights


_total.defvjp(fwd=_total_and_gradients, bwd=_scale_gradients)
