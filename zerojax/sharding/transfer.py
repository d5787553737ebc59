"""Moves arrays between host memory and their placements, a shard at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from zerojax.runtime.compat import without_callers
from zerojax.sharding.axes import PIPELINE, TENSOR
from zerojax.sharding.placement import Placement, replicated

Region = tuple[tuple[int, int], ...]
"""The start and stop along each dim of a logical array."""


@dataclasses.dataclass(frozen=True, eq=False)
class Streamed:
    """An array that stays in its file until each shard's region is read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Region], np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(tuple((0, size) for size in self.shape)), dtype or self.dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self)[index]


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in region)


def local_regions(placement: Placement) -> dict[Region, bool]:
    """The regions that this process's devices hold, and for each whether no earlier device holds it."""
    first_holders: dict[Region, Any] = {}
    local = []
    indices: Any = placement.sharding.devices_indices_map(placement.stored_shape)
    for device, index in indices.items():
        first_holders.setdefault(region := region_of(index, placement), device)
        if device.process_index == jax.process_index():
            local.append(region)
    return {region: first_holders[region].process_index == jax.process_index() for region in local}


def from_regions(values: Callable[[Region], np.ndarray], placement: Placement) -> jax.Array:
    """The stored array whose shards hold the `values` of their regions. On a CPU it may use their memory."""
    shape = placement.sharding.shard_shape(placement.stored_shape)

    def shard(index: Any) -> np.ndarray:
        piece = np.asarray(values(region_of(index, placement)))
        padding = [(0, full - size) for full, size in zip(shape, piece.shape, strict=True)]
        return piece if piece.shape == shape else np.pad(piece, padding)

    return jax.make_array_from_callback(placement.stored_shape, placement.stored_sharding, shard)


def to_regions(arrays: list[jax.Array], placements: list[Placement]) -> list[dict[Region, np.ndarray]]:
    """Of each stored array, the regions that this process is the first to hold, on the host.

    NumPy views a buffer that is in host memory already. The next step donates that buffer, and while a view of it
    lives, a CPU makes a copy to donate but an accelerator raises. So what is offloaded is copied here.
    """
    shards = [
        {region_of(shard.index, placement): shard.data for shard in array.addressable_shards if shard.replica_id == 0}
        for array, placement in zip(arrays, placements, strict=True)
    ]
    for shard in jax.tree.leaves(shards):
        shard.copy_to_host_async()

    def unpadded(shard: jax.Array, region: Region, is_offloaded: bool) -> np.ndarray:
        values = np.asarray(shard)[tuple(slice(stop - start) for start, stop in region)]
        return np.array(values, copy=is_offloaded or None)

    return [
        {region: unpadded(shard, region, placement.host) for region, shard in own.items()}
        for own, placement in zip(shards, placements, strict=True)
    ]


def to_devices(logical: Any, placement: Placement, dtype: DTypeLike) -> jax.Array:
    """A stored copy of the array `logical` that shares no buffer with it, so that it may be donated."""
    if spans_hosts(logical):
        return jax.jit(lambda x: placement.pack(x.astype(dtype).copy()), out_shardings=placement.stored_sharding)(
            logical
        )
    if isinstance(logical, Streamed):
        return from_regions(lambda region: logical.read(region).astype(dtype, copy=False), placement)
    host = np.asarray(logical)
    return from_regions(lambda region: host[slices(region)].astype(dtype), placement)


def move(stored: jax.Array, source: Placement, target: Placement) -> jax.Array:
    """The array that is `stored` by `source`, as `target` stores it. If those differ, `stored` is deleted."""
    if source == target:
        return stored
    moved = jax.block_until_ready(_mover(source, target)(stored))
    stored.delete()
    return moved


def resharded(logical: jax.Array, source: Placement, target: Placement) -> jax.Array:
    """Under `jit`: an array that lies as `source` says, as `target` stores it.

    XLA would gather the whole array to move an axis that shares a dim with others together with anything else.
    """
    if any(TENSOR in axes and len(axes) > 1 for axes in target.axes):
        logical = target.without(TENSOR).constrain(source.without(TENSOR).constrain(logical))
    elif target.axes[:1] == [(PIPELINE,)] and not source.axes[0]:
        logical = source.without(PIPELINE).stacked(source.shape, PIPELINE).constrain(logical)
    return target.pack(target.constrain(logical))


@functools.lru_cache(maxsize=64)
def _mover(source: Placement, target: Placement) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda x: resharded(source.unpack(x).copy(), source, target), out_shardings=target.stored_sharding)


def to_host(stored: jax.Array, placement: Placement) -> np.ndarray:
    """A NumPy copy in the logical shape. If `stored` spans processes, all of them must call this."""
    if not stored.is_fully_addressable:
        with jax.set_mesh(placement.sharding.mesh), without_callers():  # type: ignore[arg-type]
            return np.array(_whole(stored, placement).addressable_data(0))
    host = np.empty(placement.shape, stored.dtype)
    for region, values in to_regions([stored], [placement])[0].items():
        host[slices(region)] = values
    return host


def spans_hosts(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_fully_addressable


def as_numpy(array: Any) -> np.ndarray:
    """A user's array on the host. If it spans processes, all of them must call this."""
    return to_host(array, Placement(array.shape, array.sharding)) if spans_hosts(array) else np.asarray(array)


@functools.partial(jax.jit, static_argnums=1)
def _whole(stored: jax.Array, placement: Placement) -> jax.Array:
    return replicated(placement.shape, placement.sharding.mesh).constrain(placement.unpack(stored))


def region_of(index: tuple[slice, ...], placement: Placement) -> Region:
    """The part of the logical array that the shard at `index` holds: less, or none, where it is padded."""
    return tuple(part.indices(size)[:2] for part, size in zip(index, placement.shape, strict=True))
