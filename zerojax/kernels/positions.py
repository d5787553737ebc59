"""The positions of tokens within their packed documents."""

import jax
import jax.numpy as jnp

from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import map_shards


def positions_in_documents(segments: jax.Array) -> jax.Array:
    """For each of `segments` [rows, length], how many before it in its row are equal to it."""

    def count_earlier(ids: jax.Array) -> jax.Array:
        places = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1)
        in_order, sources = jax.lax.sort_key_val(ids, places)
        firsts = jax.lax.cummax(jnp.where(in_order != jnp.roll(in_order, 1, axis=1), places, 0), axis=1)
        return jax.lax.sort_key_val(sources, places - firsts)[1]

    # Each device sorts its own rows whole, since XLA would shift a sharded length with a collective-permute.
    return map_shards(count_earlier, [(Dim.ROWS,)], (Dim.ROWS,))(segments)
