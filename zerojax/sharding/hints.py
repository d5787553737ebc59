"""Optional hints with which a model tells XLA how ZeRO should run it.

None changes a result, and each does nothing outside an engine's step.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.sharding import PartitionSpec

from zerojax.sharding.mesh import DATA, ROWS, row_shards

T = TypeVar("T")


def gather(weights: T) -> T:
    """Puts whole copies of `weights` on every device at this point of the computation.

    Call it on one layer's weights inside a scan or a `jax.checkpoint`: only that layer is then whole
    at any time, and XLA moves weights rather than activations.
    """
    return _constrain(weights, PartitionSpec())


def shard_rows(activations: T) -> T:
    """Keeps `activations` sharded by rows, as the batch is."""
    return jax.tree.map(lambda x: _constrain(x, PartitionSpec(ROWS)) if x.ndim else x, activations)


def map_rows(function: Callable[..., T], weights: jax.Array, *activations: jax.Array) -> T:
    """`function(weights, *activations)` on each device's rows, with whole weights.

    `function` must treat rows independently and return arrays with rows first. A loop inside it
    communicates nothing: the weights' gradient is reduced once, after it.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not _in_step() or activations[0].shape[0] % row_shards(mesh):
        return function(weights, *activations)
    rows = PartitionSpec(ROWS)
    in_specs = (PartitionSpec(), *[rows] * len(activations))
    return jax.shard_map(function, in_specs=in_specs, out_specs=rows, check_vma=False)(weights, *activations)


def can_run_per_shard(activations: jax.Array) -> bool:
    """Whether `map_rows` runs its function on one device's part, as a kernel needs: XLA cannot partition those."""
    mesh = jax.sharding.get_abstract_mesh()
    if _in_step():
        return len(activations) % row_shards(mesh) == 0
    return mesh.size == 1 or (not mesh.empty and mesh.are_all_axes_manual)


def zero_shards() -> int:
    """The size of the ZeRO group whose placement is left to XLA: 1 in a pipeline, and outside a step."""
    return jax.sharding.get_abstract_mesh().shape[DATA] if _in_step() else 1


def _in_step() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and set(ROWS) <= set(mesh.auto_axes)


def _constrain(tree: T, spec: PartitionSpec) -> T:
    return jax.lax.with_sharding_constraint(tree, spec) if _in_step() else tree
