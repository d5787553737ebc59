"""ZeRO is placement: a parameter's shape and the stage give its shardings, and XLA's partitioner does the rest."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from zerojax.config.schema import ZeroConfig
from zerojax.sharding.axes import MESH_AXES, PIPELINE, TENSOR, ZERO_AXES, Dim, Dims, axis_size
from zerojax.sharding.placement import Placement, round_up

_TOLERABLE_PADDING = 1.05
_FAR_LONGER = 8


class ZeroPlacements(NamedTuple):
    """Where each copy of one parameter lives."""

    master: Placement
    working: Placement | None  # a second copy in the compute dtype, if the stage keeps one
    accumulator: Placement
    update: Placement  # where the update is computed, from the gradient once it is reduced
    moments: Placement  # the same shards, which may be in host memory

    @property
    def resident(self) -> Placement:
        """That of the copy from which the loss gets its weights."""
        return self.working or self.master

    @classmethod
    def all_like(cls, placement: Placement) -> Self:
        return cls(placement, None, placement, placement, placement)

    def map(self, function: Callable[[Placement], Placement]) -> "ZeroPlacements":
        changed: list[Any] = [placement and function(placement) for placement in self]
        return ZeroPlacements(*changed)


def zero_placements(
    shape: tuple[int, ...], mesh: Mesh, config: ZeroConfig, *, dims: Dims | None = None, needs_cast: bool = False
) -> ZeroPlacements:
    """The placements of an array at `config.stage`. docs/zero.md has the table.

    Each dim takes the axes that its meaning gives it, and ZeRO shards one of the dims that are left. Under pipeline
    stages, an array without layers is spread over all the stages too, so that it is stored only once. Likewise,
    ZeRO also spreads an array that tensor parallelism does not split over the tensor axis.

    Args:
        needs_cast: whether the loss reads the array in a narrower dtype than that of the master weights.
    """
    dims = dims or (None,) * len(shape)
    is_large = math.prod(shape) >= max(config.min_shard_size, 2)
    is_offloaded = config.offload_optimizer or config.offload_params
    stage_axes = (PIPELINE,) if is_large and Dim.LAYERS not in dims else ()
    is_split = any(TENSOR in MESH_AXES[dim] for dim in dims)
    zero_axes = (*ZERO_AXES, *[TENSOR] * (not is_split)) if is_large and config.stage > 0 else ()
    # Offload takes an array a few indices of its first dim at a time, and a scan takes a stack one layer at a time.
    # Above rank 2 the first dim may be such a stack even though nothing says so.
    sliced_dims = {0} if is_offloaded or len(shape) > 2 else set()
    whole, part = (place(shape, dims, mesh, axes, sliced_dims) for axes in (stage_axes, zero_axes + stage_axes))
    has_working_copy = needs_cast and config.stage in (1, 2) and not config.offload_params

    def stored(placement: Placement, host: bool) -> Placement:
        return dataclasses.replace(placement, host=host and math.prod(shape) > 1)

    # Beside a working copy, only the optimizer reads the master weights.
    master_on_host = config.offload_params or (config.offload_optimizer and has_working_copy)
    return ZeroPlacements(
        master=stored(part if config.stage == 3 or has_working_copy else whole, master_on_host),
        working=whole if has_working_copy else None,
        accumulator=part if config.stage >= 2 else whole,
        update=part,
        moments=stored(part, config.offload_optimizer),
    )


def sharded(shape: tuple[int, ...], mesh: Mesh | AbstractMesh, axes: Sequence[str]) -> Placement:
    """An array of which nothing is known but its shape, sharded over `axes` as ZeRO would."""
    return place(shape, (None,) * len(shape), mesh, axes, {0} if len(shape) > 2 else set())


def place(
    shape: tuple[int, ...],
    dims: Dims,
    mesh: Mesh | AbstractMesh,
    spread_over: Sequence[str],
    sliced_dims: Collection[int],
) -> Placement:
    """Gives each dim the axes of its meaning, and gives `spread_over` to the first free dim that needs least padding.

    The first dim's shards are the longest runs of memory, which collectives move without transposing them. A far
    longer dim, such as a vocabulary, comes before it. `sliced_dims` come last, since each device should hold a part
    of every slice.
    """
    axes = [tuple(axis for axis in MESH_AXES[dim] if axis_size(mesh, axis) > 1) for dim in dims]
    extra = tuple(axis for axis in spread_over if axis_size(mesh, axis) > 1 and axis not in sum(axes, ()))
    free = [index for index, dim in enumerate(dims) if not axes[index] and dim != Dim.LAYERS]
    shards = math.prod(mesh.shape[axis] for axis in extra)

    def cost(index: int) -> tuple[float, bool, float, bool]:
        growth = round_up(shape[index], shards) / shape[index]
        is_far_shorter = _FAR_LONGER * shape[index] <= max(shape[other] for other in free)
        return max(growth, _TOLERABLE_PADDING), index in sliced_dims, growth, is_far_shorter

    if extra and math.prod(shape[index] for index in free) > 1:
        axes[min(free, key=cost)] = extra
    while axes and not axes[-1]:
        axes.pop()
    return Placement(shape, NamedSharding(mesh, PartitionSpec(*(own or None for own in axes))))
