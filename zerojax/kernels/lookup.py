"""An embedding's look-up, with the vocabulary split over the tensor axis."""

import jax
import jax.numpy as jnp

from zerojax.sharding.axes import TENSOR, Dim
from zerojax.sharding.hints import can_run_per_shard, constrain, gather, map_shards, shard_count, token_dims


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`jnp.take(table, ids, axis=0)` for a `table` [vocabulary, width] and `ids` [rows, ...].

    Each device of the tensor axis looks up the ids that it holds, and a reduce-scatter adds up the results.
    """
    if shard_count(Dim.TOKENS) == 1 or not can_run_per_shard(ids):
        return jnp.take(gather(table), ids, axis=0)
    size, parts = len(table), shard_count(Dim.VOCABULARY)
    result_dims = token_dims((*ids.shape, table.shape[1]))
    padded = jnp.pad(constrain(table, Dim.VOCABULARY), [(0, -size % parts), (0, 0)])

    def on_a_shard(ids: jax.Array, shard: jax.Array) -> jax.Array:
        if parts == 1:
            return jnp.take(shard, ids, axis=0)
        ids = jnp.where(ids < 0, ids + size, ids.astype(int))
        local = ids - jax.lax.axis_index(TENSOR) * len(shard)
        is_here = (local >= 0) & (local < len(shard))
        found = jnp.where(is_here[..., None], jnp.take(shard, local, axis=0, mode="clip"), 0)
        found = jnp.where(((ids >= 0) & (ids < size))[..., None], found, jnp.nan)  # as `take` fills them
        if Dim.TOKENS in result_dims:
            return jax.lax.psum_scatter(found, TENSOR, scatter_dimension=1, tiled=True)
        return jax.lax.psum(found, TENSOR)

    id_dims = (Dim.ROWS, Dim.LENGTH)[: len(result_dims)]
    return map_shards(on_a_shard, [id_dims, (Dim.VOCABULARY,)], result_dims)(ids, padded)
