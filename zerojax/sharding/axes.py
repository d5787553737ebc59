"""The mesh's axes, and the one table that says which of them an array's dim is sharded over.

An "axis" always belongs to the mesh, and a "dim" to an array.
"""

import enum
from collections.abc import Mapping

from jax.sharding import PartitionSpec

REPLICA = "replica"
PIPELINE = "pipeline"
DATA = "data"  # the ZeRO group


class Dim(enum.Enum):
    """What a dim of a parameter or an activation means."""

    ROWS = enum.auto()
    LENGTH = enum.auto()
    LAYERS = enum.auto()
    HEADS = enum.auto()
    HIDDEN = enum.auto()  # the inner width of an MLP
    VOCABULARY = enum.auto()


Dims = tuple[Dim | None, ...]
"""The meaning of each dim of an array, or None where the layout does not depend on it."""

MESH_AXES: Mapping[Dim | None, tuple[str, ...]] = {
    Dim.ROWS: (REPLICA, DATA),
    Dim.LENGTH: (),
    Dim.LAYERS: (PIPELINE,),
    Dim.HEADS: (),
    Dim.HIDDEN: (),
    Dim.VOCABULARY: (),
    None: (),
}
"""ZeRO is not in this table: it shards one of a parameter's dims that has no axis here."""

ROW_AXES = MESH_AXES[Dim.ROWS]


def partition_spec(*dims: Dim | None) -> PartitionSpec:
    """The sharding of an array whose first dims have these meanings."""
    return PartitionSpec(*(MESH_AXES[dim] or None for dim in dims))


def axes_by_dim(spec: PartitionSpec, ndim: int) -> list[tuple[str, ...]]:
    """For each dim of an array, the mesh axes that it is sharded over."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [() if axes is None else (axes,) if isinstance(axes, str) else tuple(axes) for axes in entries]
