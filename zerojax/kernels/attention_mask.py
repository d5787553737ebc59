"""The description of an attention mask that all the attention kernels take."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class AttentionMask(NamedTuple):
    """Which of the keys at or before its own position a query sees."""

    start: jax.Array | int = 0  # the position of the first query among the keys
    segments: tuple[jax.Array, jax.Array] | None = None  # ids [rows, length] of queries and keys, which must be equal
    window: int | None = None  # how many positions, its own included

    def mask(self, length: int, key_length: int) -> jax.Array:
        """The mask as booleans [rows or 1, length, key_length]."""
        distance = self.start + jnp.arange(length)[:, None] - jnp.arange(key_length)
        visible = ((distance >= 0) & (distance < (self.window or key_length)))[None]
        if self.segments is not None:
            visible &= self.segments[0][:, :, None] == self.segments[1][:, None]
        return visible
