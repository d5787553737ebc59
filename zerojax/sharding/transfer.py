"""Moves arrays between host memory and their placements, a shard at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from zerojax.sharding.placement import Placement, replicated


def to_devices(logical: Any, placement: Placement, dtype: DTypeLike) -> jax.Array:
    """A stored copy of the array `logical` that shares no buffer with it, so that it may be donated."""
    if isinstance(logical, jax.Array) and not logical.is_fully_addressable:
        return jax.jit(lambda x: placement.pack(x.astype(dtype)).copy(), out_shardings=placement.sharding)(logical)
    host = np.asarray(logical)

    def shard(index: Any) -> np.ndarray:
        return pad_shard(host[index].astype(dtype), placement)

    return jax.make_array_from_callback(placement.stored_shape, placement.sharding, shard)


def pad_shard(piece: np.ndarray, placement: Placement) -> np.ndarray:
    """`piece`, a device's part of the logical array, with the zeros that fill its shard."""
    shape = placement.sharding.shard_shape(placement.stored_shape)
    if piece.shape == shape:
        return np.asarray(piece)
    return np.pad(piece, [(0, full - size) for full, size in zip(shape, piece.shape, strict=True)])


def logical_index(index: tuple[slice, ...], placement: Placement) -> tuple[slice, ...]:
    """The part of the logical array that the shard at `index` holds."""
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, placement.shape, strict=True))


def host_pieces(stored: jax.Array, placement: Placement) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    """`(index, values)` without padding, for each shard that this process is the first to hold."""
    for shard in stored.addressable_shards:
        if shard.replica_id == 0:
            index = logical_index(shard.index, placement)
            yield index, np.asarray(shard.data)[tuple(slice(part.stop - part.start) for part in index)]


def to_host(stored: jax.Array, placement: Placement) -> np.ndarray:
    """A NumPy copy in the logical shape. If `stored` spans processes, all of them must call this."""
    if not stored.is_fully_addressable:
        whole = replicated(placement.shape, placement.sharding.mesh)
        return np.array(copy_to(stored, placement, whole).addressable_data(0))
    host = np.empty(placement.shape, stored.dtype)
    for index, values in host_pieces(stored, placement):
        host[index] = values
    return host


@functools.partial(jax.jit, static_argnums=(1, 2))
def copy_to(stored: jax.Array, source: Placement, target: Placement) -> jax.Array:
    """A copy of `stored` in another placement on the same mesh."""
    return target.constrain(target.pack(source.unpack(stored)).copy())
