"""The mesh's axes, and the one table that says which of them an array's dim is sharded over.

An "axis" always belongs to the mesh, and a "dim" to an array.
"""

import enum
import math
from collections.abc import Mapping

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

REPLICA = "replica"
PIPELINE = "pipeline"
DATA = "data"
# A mesh has the next three only if they are longer than 1.
EXPERT = "expert"  # the inner part of what the config calls the data axis
CONTEXT = "context"
TENSOR = "tensor"

ZERO_AXES = (DATA, EXPERT, CONTEXT)
"""The ZeRO group: devices that need the same weights for different tokens."""


class Dim(enum.Enum):
    """What a dim of a parameter or an activation means."""

    ROWS = enum.auto()
    LENGTH = enum.auto()  # the positions of a row, within a layer
    TOKENS = enum.auto()  # the same between layers, where no other dim is split
    LAYERS = enum.auto()
    HEADS = enum.auto()
    HIDDEN = enum.auto()  # the inner width of an MLP
    VOCABULARY = enum.auto()
    EXPERTS = enum.auto()
    EXPERT_COPIES = enum.auto()  # the devices that hold the same experts and run other rows


Dims = tuple[Dim | None, ...]
"""The meaning of each dim of an array, or None where the layout does not depend on it."""

MESH_AXES: Mapping[Dim | None, tuple[str, ...]] = {
    Dim.ROWS: (REPLICA, DATA, EXPERT),
    Dim.LENGTH: (CONTEXT,),
    Dim.TOKENS: (CONTEXT, TENSOR),
    Dim.LAYERS: (PIPELINE,),
    Dim.HEADS: (TENSOR,),
    Dim.HIDDEN: (TENSOR,),
    Dim.VOCABULARY: (TENSOR,),
    Dim.EXPERTS: (EXPERT,),
    Dim.EXPERT_COPIES: (REPLICA, DATA),
    None: (),
}
"""ZeRO is not in this table: it shards one of a parameter's dims that has no axis here."""


def axis_size(mesh: Mesh | AbstractMesh, *axes: str) -> int:
    """The product of the sizes of `axes`, where one that the mesh lacks has size 1."""
    return math.prod(mesh.shape.get(axis, 1) for axis in axes)


def axes_of(dim: Dim | None, mesh: Mesh | AbstractMesh) -> tuple[str, ...]:
    """The axes of `mesh` over which a dim with this meaning is sharded."""
    return tuple(axis for axis in MESH_AXES[dim] if axis in mesh.shape)


def partition_spec(*dims: Dim | None) -> PartitionSpec:
    """On the current mesh, the sharding of an array whose first dims have these meanings."""
    return PartitionSpec(*(axes_of(dim, jax.sharding.get_abstract_mesh()) or None for dim in dims))


def axes_by_dim(spec: PartitionSpec, ndim: int) -> list[tuple[str, ...]]:
    """For each dim of an array, the mesh axes that it is sharded over."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [() if axes is None else (axes,) if isinstance(axes, str) else tuple(axes) for axes in entries]
