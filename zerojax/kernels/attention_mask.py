"""The description of an attention mask that all the attention kernels take."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class AttentionMask(NamedTuple):
    """A causal mask, optionally restricted to packed documents and to a sliding window.

    Attributes:
        start: the position of the first query among the keys, which is 0 unless the queries are a later chunk.
        segments: the segment ids of the queries, [rows, length], and of the keys, [rows, key_length]. A query
            attends only to keys with its own id.
        window: how many of the latest positions a query attends to, including its own.
        is_windowed: whether the window applies. It may be traced, as in a scan over layers of which some have none.
    """

    start: jax.Array | int = 0
    segments: tuple[jax.Array, jax.Array] | None = None
    window: int | None = None
    is_windowed: jax.Array | bool = True

    def mask(self, length: int, key_length: int) -> jax.Array:
        """Returns the mask as booleans of shape [rows or 1, length, key_length]."""
        distance = self.start + jnp.arange(length)[:, None] - jnp.arange(key_length)
        reach = jnp.where(self.is_windowed, self.window or key_length, key_length)
        visible = ((distance >= 0) & (distance < reach))[None]
        if self.segments is not None:
            visible &= self.segments[0][:, :, None] == self.segments[1][:, None]
        return visible
