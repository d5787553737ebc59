"""A language model's head and cross-entropy in one, holding the logits of a few positions at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from zerojax.errors import ConfigError, divisors
from zerojax.graph.operations import as_sum_over_rows
from zerojax.sharding.axes import REPLICA, TENSOR, Dim, axes_of, partition_spec
from zerojax.sharding.hints import can_run_per_shard, constrain, map_shards, per_shard, shard_count, zero_group_size

_FEWEST_CHUNKS = 8
_LONGEST_CHUNK = 1024  # positions
_LARGEST_WHOLE_HEAD = 2**28  # elements; gathered, with its float32 gradient, that is 1.5 GiB on every device
_LARGEST_TEAM = 8  # devices. The traffic of a team's positions grows with its size, and this many share a host


class _Team(NamedTuple):
    """Devices that each hold a part of the vocabulary, and score the same positions."""

    axes: tuple[str, ...]
    groups: tuple[tuple[int, ...], ...] | None = None  # the members of each team, if it is only a part of the axes
    has_own_positions: bool = False  # whether the members bring different positions, and exchange each chunk of them

    def gather(self, x: jax.Array) -> jax.Array:
        return jax.lax.all_gather(x, self.axes, axis_index_groups=self.groups, tiled=True)

    def reduce(self, collective: Any, x: Any) -> jax.Array:
        return collective(x, self.axes, axis_index_groups=self.groups)

    def scatter(self, x: jax.Array) -> jax.Array:
        return jax.lax.psum_scatter(x, self.axes, axis_index_groups=self.groups, tiled=True)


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
        return _total(None, head, None, hidden, targets, weights)
    if shard_count(Dim.TOKENS) > 1:
        return _over_split_tokens(head, hidden, targets, weights)
    shards = zero_group_size()
    if head.size >= _LARGEST_WHOLE_HEAD and shards > 1 and head.shape[1] % shards == 0:
        return _in_teams(head, hidden, targets, weights)
    rows = (Dim.ROWS,)
    mapped = map_shards(lambda x, head, *rest: _total(None, head, None, x, *rest)[None], [rows, (), rows, rows], rows)
    return mapped(hidden, head, targets, weights).sum()


def _in_teams(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """For a head too large to gather. A team of devices shares out the vocabulary, and the positions go round."""
    axes = tuple(axis for axis in axes_of(Dim.ROWS, jax.sharding.get_abstract_mesh()) if axis != REPLICA)
    size = max(size for size in divisors(zero_group_size()) if size <= _LARGEST_TEAM)
    members = np.arange(zero_group_size()).reshape(-1, size)
    teams, across = (tuple(map(tuple, each.tolist())) for each in (members, members.T))

    def on_a_device(shard: jax.Array, *rest: jax.Array) -> jax.Array:
        part = _Team(axes, across).gather(shard.T).T if len(teams) > 1 else shard
        shards = jnp.asarray(across)[jax.lax.axis_index(axes) % size]
        ids = (shards[:, None] * shard.shape[1] + jnp.arange(shard.shape[1])).ravel()
        return _total(_Team(axes, teams if len(teams) > 1 else None, has_own_positions=True), part, ids, *rest)[None]

    rows = partition_spec(Dim.ROWS)
    return per_shard(on_a_device, (PartitionSpec(None, axes), *[rows] * 3), rows)(head, hidden, targets, weights).sum()


def _over_split_tokens(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """Each device takes its context shard's positions, and its tensor shard of the vocabulary. No logits move."""
    vocabulary, parts = head.shape[1], shard_count(Dim.VOCABULARY)
    padding = [(0, 0), (0, -hidden.shape[1] % shard_count(Dim.TOKENS))]  # with weight zero
    hidden, targets, weights = (jnp.pad(x, padding + [(0, 0)] * (x.ndim - 2)) for x in (hidden, targets, weights))
    head = jnp.pad(constrain(head, None, Dim.VOCABULARY), [(0, 0), (0, -vocabulary % parts)])

    def on_a_shard(hidden: jax.Array, head: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        if parts == 1:
            return _total(None, head, None, hidden, targets, weights)[None, None]
        # Transposed, this is the reduce-scatter of the parts of the hidden states' gradient.
        hidden = jax.lax.all_gather(hidden, TENSOR, axis=1, tiled=True)
        ids = jnp.arange(head.shape[1]) + jax.lax.axis_index(TENSOR) * head.shape[1]
        return _total(_Team((TENSOR,)), head, jnp.where(ids < vocabulary, ids, -1), hidden, targets, weights)[
            None, None
        ]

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
    team: _Team | None, head: jax.Array, ids: Any, hidden: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """In a `team`, `head` has the columns with these `ids`, or -1 for padding, and the result is a device's share."""
    return _total_and_gradients(team, head, ids, hidden, targets, weights)[0]  # the compiler drops the gradients


def _total_and_gradients(
    team: _Team | None, head: jax.Array, ids: Any, hidden: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, _Gradients]:
    """The total is a scalar, so its gradients can be taken while each chunk's logits are at hand.

    The backward pass then only scales them, and no logits are stored or computed twice.
    """
    rows, length = targets.shape
    exchange = team if team and team.has_own_positions else None
    longest = _LONGEST_CHUNK // 2 if exchange else _LONGEST_CHUNK  # a head that is shared out is a large one
    chunks = max(min(_FEWEST_CHUNKS, length), -(-length // longest))
    # The loss scale comes only in the backward pass, too late to keep small weights within float16's range.
    unit = jnp.abs(weights).max(initial=jnp.finfo(jnp.float32).tiny) if hidden.dtype == jnp.float16 else None
    unit = exchange.reduce(jax.lax.pmax, unit) if exchange and unit is not None else unit

    def cut(x: jax.Array) -> jax.Array:  # [rows, length, ...] -> [chunks, positions, ...]
        x = x.reshape(rows * length, *x.shape[2:])
        x = jnp.pad(x, [(0, -len(x) % chunks)] + [(0, 0)] * (x.ndim - 1))  # with weight zero
        return x.reshape(chunks, -1, *x.shape[1:])

    def join(x: jax.Array) -> jax.Array:  # the reverse
        return x.reshape(-1, *x.shape[2:])[: rows * length].reshape(rows, length, *x.shape[2:])

    def one_chunk(d_head: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        hidden, targets, weights = map(exchange.gather, chunk) if exchange else chunk
        logits = jnp.dot(hidden, head, preferred_element_type=jnp.float32)
        if team is None:
            log_sums = shard_log_sums = jax.nn.logsumexp(logits, axis=-1)
            is_target = jnp.arange(head.shape[1]) == targets[:, None]
        else:
            logits = jnp.where(ids >= 0, logits, -jnp.inf)
            # XLA would move an all-gather of these numbers to the trip before, and compute the logits there too.
            own = jax.nn.logsumexp(logits, axis=-1)
            largest = team.reduce(jax.lax.pmax, own)
            log_sums = largest + jnp.log(team.reduce(jax.lax.psum, jnp.exp(own - largest)))
            shard_log_sums, is_target = log_sums / team.reduce(jax.lax.psum, 1), (ids == targets[:, None]) & (ids >= 0)
        losses = shard_log_sums - jnp.sum(jnp.where(is_target, logits, 0.0), axis=-1)
        factors = weights if unit is None else weights / unit
        d_logits = (factors[:, None] * (jnp.exp(logits - log_sums[:, None]) - is_target)).astype(hidden.dtype)
        d_head += jnp.dot(hidden.T, d_logits, preferred_element_type=jnp.float32)
        by_position = jnp.dot(d_logits, head.T).astype(hidden.dtype), losses
        return d_head, (jnp.sum(weights * losses), *(map(exchange.scatter, by_position) if exchange else by_position))

    d_head, (totals, d_hidden, losses) = jax.lax.scan(
        one_chunk, jnp.zeros(head.shape, jnp.float32), (cut(hidden), cut(targets), cut(weights))
    )
    return totals.sum(), _Gradients(head=d_head, hidden=join(d_hidden), weights=join(losses), unit=unit)


def _scale_gradients(_: Any, gradients: _Gradients, d_total: jax.Array) -> tuple[jax.Array | None, ...]:
    """The head's is narrowed only now: unscaled, a sum over many positions could overflow float16."""
    scale = d_total if gradients.unit is None else d_total * gradients.unit
    d_head, d_hidden = ((scale * x).astype(gradients.hidden.dtype) for x in (gradients.head, gradients.hidden))
    return d_head, None, d_hidden, None, d_total * gradients.weights


_total.defvjp(fwd=_total_and_gradients, bwd=_scale_gradients)
