"""The cross-entropy for a head too large to gather, a tile of its vocabulary at a time.

Each device keeps its rows and its shard of the vocabulary. A tile is the same slice of every shard, so one
all-gather makes it, and one reduce-scatter returns its gradient. The backward pass computes a tile's logits again.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from zerojax.sharding.axes import REPLICA, Dim, axes_of, partition_spec
from zerojax.sharding.hints import per_shard

_LOGITS_AT_ONCE = 2**26


def _group() -> tuple[str, ...]:
    """The axes over which the vocabulary is sharded."""
    return tuple(axis for axis in axes_of(Dim.ROWS, jax.sharding.get_abstract_mesh()) if axis != REPLICA)


@jax.custom_vjp
def tiled_total(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """As `cross_entropy`, with `hidden` [positions, width]."""
    return _forward(head, hidden, targets, weights)[0]


def _forward(head: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array) -> tuple[jax.Array, Any]:
    def on_each_device(shard: jax.Array, hidden: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        def add(sums: Any, start: jax.Array, tile: jax.Array, logits: jax.Array, is_target: jax.Array) -> Any:
            log_sums, chosen = sums
            return jnp.logaddexp(log_sums, jax.nn.logsumexp(logits, axis=-1)), chosen + logits.sum(-1, where=is_target)

        zeros = jnp.zeros(len(hidden), dtype=jnp.float32)
        return _over_tiles(add, (zeros - jnp.inf, zeros), shard, hidden, targets)

    rows = partition_spec(Dim.ROWS)
    mapped = per_shard(on_each_device, in_specs=(PartitionSpec(None, _group()), rows, rows), out_specs=rows)
    log_sums, chosen = mapped(head, hidden, targets)
    losses = log_sums - chosen
    return jnp.sum(weights * losses), (head, hidden, targets, weights, log_sums, losses)


def _backward(kept: Any, d_total: jax.Array) -> tuple[jax.Array | None, ...]:
    def on_each_device(
        shard: jax.Array, hidden: jax.Array, targets: jax.Array, factors: jax.Array, log_sums: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        def add(grads: Any, start: jax.Array, tile: jax.Array, logits: jax.Array, is_target: jax.Array) -> Any:
            d_logits = (factors[:, None] * (jnp.exp(logits - log_sums[:, None]) - is_target)).astype(hidden.dtype)
            d_tile = jax.lax.psum_scatter(jnp.dot(d_logits.T, hidden), _group(), tiled=True).T
            d_tile += jax.lax.dynamic_slice_in_dim(grads[0], start, slice_size=d_tile.shape[1], axis=1)
            d_hidden = grads[1] + jnp.dot(d_logits, tile, preferred_element_type=jnp.float32)
            return jax.lax.dynamic_update_slice_in_dim(grads[0], d_tile, start, axis=1), d_hidden

        zeros = jnp.zeros_like(shard), jnp.zeros_like(hidden, dtype=jnp.float32)
        d_shard, d_hidden = _over_tiles(add, zeros, shard, hidden, targets)
        return jax.lax.psum(d_shard, REPLICA), d_hidden.astype(hidden.dtype)

    head, hidden, targets, weights, log_sums, losses = kept
    rows, shards = partition_spec(Dim.ROWS), PartitionSpec(None, _group())
    mapped = per_shard(on_each_device, in_specs=(shards, *[rows] * 4), out_specs=(shards, rows))
    return *mapped(head, hidden, targets, d_total * weights, log_sums), None, d_total * losses


def _over_tiles(add: Callable[..., Any], first: Any, shard: jax.Array, hidden: jax.Array, targets: jax.Array) -> Any:
    """Folds `add(sums, start in the shard, tile [ids, width], logits, is_target)` over the tiles."""
    shards, each = jax.lax.axis_size(_group()), shard.shape[1]
    count = -(-each // max(1, _LOGITS_AT_ONCE // max(hidden.shape) // shards))
    size = min(each, -(-each // (8 * count)) * 8)

    def one(index: jax.Array, sums: Any) -> Any:
        start = jnp.minimum(index * size, each - size)  # the last overlaps the one before
        part = jax.lax.dynamic_slice_in_dim(shard, start, slice_size=size, axis=1)
        tile = jax.lax.all_gather(part.T, _group(), tiled=True)
        places = start + jnp.arange(size)
        ids = jnp.where(places >= index * size, jnp.arange(shards)[:, None] * each + places, -1).ravel()
        logits = jnp.where(ids >= 0, jnp.dot(hidden, tile.T, preferred_element_type=jnp.float32), -jnp.inf)
        return add(sums, start, tile, logits, (ids >= 0) & (ids == targets[:, None]))

    return jax.lax.fori_loop(0, -(-each // size), one, first)


tiled_total.defvjp(fwd=_forward, bwd=_backward)
