"""Each token's position in its own document, in rows of packed documents."""

import jax
import jax.numpy as jnp

from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import map_shards


def positions_in_documents(segments: jax.Array) -> jax.Array:
    """Each device sorts its own rows whole, since XLA would shift a sharded length with a collective-permute."""
    return map_shards(_count_earlier, [(Dim.ROWS,)], (Dim.ROWS,))(segments)


def _count_earlier(ids: jax.Array) -> jax.Array:
    """For each of `ids` [rows, length], how many before it in its row are equal to it."""
    places = jax.lax.broadcasted_iota(jnp.int32, ids.shape, 1)
    in_order, sources = jax.lax.sort_key_val(ids, places)
    firsts = jax.lax.cummax(jnp.where(in_order != jnp.roll(in_order, 1, axis=1), places, 0), axis=1)
    return jax.lax.sort_key_val(sources, places - firsts)[1]
