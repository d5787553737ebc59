"""Where an array lives, and the padded form in which it is stored there.

JAX passes an array in or out of `jit` only if its shards are equal, so a leaf with no dim that divides
is stored with zeros at the end of one dim. Inside `jit` shards may be uneven, and XLA pads them in the
same way, so `unpack` and `pack` move no data between devices and no computation sees the padding.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from zerojax.runtime.compat import in_pinned_memory
from zerojax.sharding.axes import axes_by_dim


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
        return tuple(round_up(size, count) for size, count in zip(self.shape, shards, strict=True))

    def splits(self, axis: str) -> bool:
        return any(axis in axes for axes in self.axes)

    def without(self, *dropped: str) -> "Placement":
        """The same, but replicated along the `dropped` mesh axes."""
        spec = PartitionSpec(*(tuple(axis for axis in axes if axis not in dropped) or None for axes in self.axes))
        return Placement(self.shape, self.sharding.update(spec=spec))

    def stacked(self, shape: tuple[int, ...], axis: str | None = None) -> "Placement":
        """A stack of `shape` on the devices, with its first dim over `axis` and the rest like this one's last dims."""
        last = (axes or None for axes in self.axes[len(self.shape) + 1 - len(shape) :])
        return Placement(shape, self.sharding.update(spec=PartitionSpec(axis, *last)))

    def layer(self) -> "Placement":
        """That of one index of the first dim, on the devices."""
        return Placement(self.shape[1:], self.sharding.update(spec=PartitionSpec(*self.sharding.spec[1:])))

    def unpadded(self) -> "Placement":
        """The placement for a copy that a user will see: this one if it needs no padding, and otherwise replicated."""
        return self.on_device() if self.stored_shape == self.shape else replicated(self.shape, self.sharding.mesh)

    def bytes_per_device(self, dtype: DTypeLike) -> int:
        return math.prod(self.sharding.shard_shape(self.stored_shape)) * np.dtype(dtype).itemsize

    def constrain(self, logical: jax.Array) -> jax.Array:
        if self.sharding.mesh.explicit_axes:  # a user's own mesh; the compiler sees to its other axes
            return jax.sharding.reshard(logical, self.without(*self.sharding.mesh.auto_axes).sharding)
        return jax.lax.with_sharding_constraint(logical, self.sharding)

    def pack(self, logical: jax.Array) -> jax.Array:
        """Under `jit`: the array as it is stored. An array in host memory already has that form."""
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
        """The placement of `count` indices of the first dim. If that is not all of them, it must not be sharded."""
        return dataclasses.replace(self, shape=(count, *self.shape[1:]))


def _is_on_host(array: jax.Array) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def replicated(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> Placement:
    return Placement(shape, NamedSharding(mesh, PartitionSpec()))


def placement_of(array: jax.Array | jax.ShapeDtypeStruct) -> Placement | None:
    """Where `array` lies on its mesh. None if it has no mesh, or if only the compiler will know."""
    traced = isinstance(array, jax.core.Tracer)
    sharding = getattr(jax.typeof(array) if traced else array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    if traced and not sharding.mesh.are_all_axes_explicit:
        return None
    return Placement(tuple(array.shape), sharding)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
