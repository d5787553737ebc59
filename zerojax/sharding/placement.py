"""ZeRO is placement: a leaf's shape and the stage give its shardings, and XLA's partitioner does the rest.

JAX passes an array in or out of `jit` only if its shards are equal, so a leaf with no dim that divides
is stored with zeros at the end of one dim. Inside `jit` shards may be uneven, and XLA pads them in the
same way, so `unpack` and `pack` move no data between devices and no computation sees the padding.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from zerojax.compat import in_pinned_memory
from zerojax.config.schema import ZeroConfig
from zerojax.sharding.mesh import DATA, PIPELINE, axes_by_dim

_TOLERABLE_PADDING = 1.05
_FAR_LONGER = 8


@dataclasses.dataclass(frozen=True)
class Placement:
    """An array of logical `shape`, laid out by `sharding`, which need not divide it evenly.

    With `host`, each device's shard is stored in pinned host memory, and comes to the device to be used.
    """

    shape: tuple[int, ...]
    sharding: NamedSharding
    host: bool = False

    @property
    def stored_sharding(self) -> NamedSharding:
        return in_pinned_memory(self.sharding) if self.host else self.sharding

    def on_device(self) -> "Placement":
        return dataclasses.replace(self, host=False)

    @property
    def axes(self) -> list[tuple[str, ...]]:
        """For each dim, the mesh axes that it is sharded over."""
        return axes_by_dim(self.sharding.spec, len(self.shape))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shards = (math.prod(self.sharding.mesh.shape[axis] for axis in axes) for axes in self.axes)
        return tuple(_round_up(size, count) for size, count in zip(self.shape, shards, strict=True))

    def splits(self, axis: str) -> bool:
        return any(axis in axes for axes in self.axes)

    def without(self, *dropped: str) -> "Placement":
        """The same, but replicated along the `dropped` mesh axes."""
        spec = PartitionSpec(*(tuple(axis for axis in axes if axis not in dropped) or None for axes in self.axes))
        return Placement(self.shape, self.sharding.update(spec=spec))

    def unpadded(self) -> "Placement":
        """For an array that a user will see: the same if it needs no padding, and otherwise replicated."""
        return self.on_device() if self.stored_shape == self.shape else replicated(self.shape, self.sharding.mesh)

    def bytes_per_device(self, dtype: DTypeLike) -> int:
        return math.prod(self.sharding.shard_shape(self.stored_shape)) * np.dtype(dtype).itemsize

    def constrain(self, logical: jax.Array) -> jax.Array:
        if self.sharding.mesh.explicit_axes:  # a user's own mesh; the compiler sees to its other axes
            return jax.sharding.reshard(logical, self.without(*self.sharding.mesh.auto_axes).sharding)
        return jax.lax.with_sharding_constraint(logical, self.sharding)

    def pack(self, logical: jax.Array) -> jax.Array:
        """Under `jit`: the array as it is stored. One in host memory is so already."""
        if _is_on_host(logical):
            return logical
        stored = logical
        if self.stored_shape != self.shape:
            padding = [(0, full - size) for full, size in zip(self.stored_shape, self.shape, strict=True)]
            stored = self.constrain(jnp.pad(self.constrain(logical), padding))
        return jax.device_put(self.constrain(stored), jax.memory.Space.Host) if self.host else stored

    def unpack(self, stored: jax.Array) -> jax.Array:
        """Under `jit`: the array in its logical shape, on the devices."""
        if self.host:
            stored = self.constrain(jax.device_put(stored, jax.memory.Space.Device))
        if self.stored_shape == self.shape:
            return stored
        return self.constrain(jax.lax.slice(stored, (0,) * stored.ndim, self.shape))

    def fetch(self, array: jax.Array) -> jax.Array:
        """Under `jit`: `array` unpacked if it is still in host memory, and otherwise as it is."""
        return self.unpack(array) if _is_on_host(array) else array

    def rows(self, count: int) -> "Placement":
        """Of `count` indices along the first dim, which must not be sharded."""
        return dataclasses.replace(self, shape=(count, *self.shape[1:]))


def _is_on_host(array: jax.Array) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


class LeafLayout(NamedTuple):
    """Where each copy of one parameter lives."""

    master: Placement
    working: Placement | None  # a second copy in the compute dtype, if the stage keeps one
    accumulator: Placement
    optimizer: Placement  # where the update is computed, from the gradient once it is reduced
    moments: Placement  # the same, or that in host memory


def lay_out(
    shape: tuple[int, ...], mesh: Mesh, config: ZeroConfig, *, mixed_precision: bool, stacked: bool = False
) -> LeafLayout:
    """The placements of a leaf of `shape` at `config.stage`. docs/zero.md has the table.

    In a pipeline, a `stacked` leaf has its layers on their stages, and any other is stored once over all stages.
    """
    large = math.prod(shape) >= max(config.min_shard_size, 2)
    zero = (DATA,) if large and config.stage > 0 else ()
    if stacked:
        within = [sharded(shape[1:], mesh, axes).sharding.spec for axes in ((), zero)]
        whole, part = (Placement(shape, NamedSharding(mesh, PartitionSpec(PIPELINE, *spec))) for spec in within)
    else:
        stages = (PIPELINE,) if large and mesh.shape[PIPELINE] > 1 else ()
        is_streamed = config.offload_optimizer or config.offload_params
        whole, part = (sharded(shape, mesh, axes, by_rows=is_streamed) for axes in (stages, zero + stages))
    has_working_copy = mixed_precision and config.stage in (1, 2) and not config.offload_params

    def stored(placement: Placement, host: bool) -> Placement:
        return dataclasses.replace(placement, host=host and math.prod(shape) > 1)

    # Beside a working copy, only the optimizer reads the master.
    master_on_host = config.offload_params or (config.offload_optimizer and has_working_copy)
    return LeafLayout(
        master=stored(part if config.stage == 3 or has_working_copy else whole, master_on_host),
        working=whole if has_working_copy else None,
        accumulator=part if config.stage >= 2 else whole,
        optimizer=part,
        moments=stored(part, config.offload_optimizer),
    )


def replicated(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> Placement:
    return Placement(shape, NamedSharding(mesh, PartitionSpec()))


def sharded(
    shape: tuple[int, ...], mesh: Mesh | AbstractMesh, axes: Sequence[str], *, by_rows: bool = False
) -> Placement:
    """One dim of `shape` over `axes`: the first of those that need the least padding.

    Its shards are the longest runs of memory, which collectives move without transposing them. A far longer dim,
    such as a vocabulary, comes before it.

    `by_rows` says that the leaf will be taken a few indices of its first dim at a time.
    """
    shards = math.prod(mesh.shape[axis] for axis in axes)
    if shards == 1 or math.prod(shape) <= 1:
        return replicated(shape, mesh)

    def cost(dim: int) -> tuple[float, bool, float, bool]:
        growth = _round_up(shape[dim], shards) / shape[dim]
        # Above rank 2 the first dim may be a stack of layers, and a scan wants a part of each on every device.
        may_be_stack = dim == 0 and (len(shape) > 2 or by_rows)
        return max(growth, _TOLERABLE_PADDING), may_be_stack, growth, _FAR_LONGER * shape[dim] <= max(shape)

    dim = min(range(len(shape)), key=cost)
    return Placement(shape, NamedSharding(mesh, PartitionSpec(*[None] * dim, tuple(axes))))


def placement_of(array: jax.Array | jax.ShapeDtypeStruct) -> Placement | None:
    """Where `array` lies on its mesh. None if it has no mesh, or if only the compiler will know."""
    traced = isinstance(array, jax.core.Tracer)
    sharding = getattr(jax.typeof(array) if traced else array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    if traced and not sharding.mesh.are_all_axes_explicit:
        return None
    return Placement(tuple(array.shape), sharding)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
