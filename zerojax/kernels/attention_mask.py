"""The description of an attention mask that all the attention kernels take."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from zerojax.graph.operations import costly_name


class AttentionMask(NamedTuple):
    """Which keys each query attends to, given causality, packed documents and a sliding window.

    Attributes:
        start: the position of the first query among the keys, which is 0 unless the queries are a later chunk.
        segments: the segment ids of the queries, [rows, length], and of the keys, [rows, key_length]. A query
            attends only to keys with its own id.
        window: how many of the latest positions a query attends to, including its own.
        is_windowed: whether the window applies. It may be traced, as in a scan over layers of which some have none.
        is_causal: if false, a query also attends to later keys, as far as the window reaches.
        soft_cap: a number c that turns each score s into c·tanh(s / c) before any is hidden.
    """

    start: jax.Array | int = 0
    segments: tuple[jax.Array, jax.Array] | None = None
    window: int | None = None
    is_windowed: jax.Array | bool = True
    is_causal: bool = True
    soft_cap: float | None = None

    def mask(self, length: int, key_length: int) -> jax.Array:
        """Returns the mask as booleans of shape [rows or 1, length, key_length]."""
        distance = self.start + jnp.arange(length)[:, None] - jnp.arange(key_length)
        visible = ((distance >= 0) | (not self.is_causal))[None]
        if self.window:
            visible &= (abs(distance) < self.window) | jnp.logical_not(self.is_windowed)
        if self.segments is not None:
            visible &= self.segments[0][:, :, None] == self.segments[1][:, None]
        return visible

    def result_name(self, key_length: int) -> str:
        """The `checkpoint_name` of attention's results. Each element takes two products over the keys that it sees."""
        seen = min(key_length / (1 + self.is_causal), (self.window or key_length) * (2 - self.is_causal))
        return costly_name("attention", 4 * seen)

    def for_queries(self, start: jax.Array | int, length: int) -> "AttentionMask":
        """The mask for `length` queries from position `start` on, among the same keys."""
        if self.segments is None:
            return self._replace(start=start)
        ids = self.segments[1]
        return self._replace(start=start, segments=(jax.lax.dynamic_slice_in_dim(ids, start, length, 1), ids))

    def for_keys(self, first: jax.Array | int, key_length: int) -> "AttentionMask":
        """The mask for the same queries, among `key_length` keys from position `first` on."""
        if self.segments is None:
            return self._replace(start=self.start - first)
        ids = jax.lax.dynamic_slice_in_dim(self.segments[1], first, key_length, 1)
        return self._replace(start=self.start - first, segments=(self.segments[0], ids))


Kernel = Callable[[jax.Array, jax.Array, jax.Array, AttentionMask], jax.Array]
"""Attention on one device, as a function of the queries, keys, values and mask."""


def attend_in_pieces(
    kernel: Kernel, pieces: jax.Array, starts: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask
) -> jax.Array:
    """Runs `kernel` on one piece of the queries at a time, given as [rows, pieces, length, ...] with a start each."""

    def one(piece: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, start = jax.lax.optimization_barrier(piece)  # or JAX makes all the pieces' masks before the layers
        return kernel(queries, keys, values, mask.for_queries(start, queries.shape[1]))

    return jax.lax.map(one, (pieces.swapaxes(0, 1), starts)).swapaxes(0, 1)
