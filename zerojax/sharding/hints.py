"""Optional hints with which a model tells XLA how ZeRO should run it.

None of them changes a result, and each does nothing outside an engine's step. They work the same inside a pipeline's
stage, where only the pipeline axis is manual.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from zerojax.sharding.axes import DATA, ROW_AXES, Dim, partition_spec
from zerojax.sharding.mesh import row_shards

T = TypeVar("T")


def gather(weights: T) -> T:
    """All-gathers `weights` over the ZeRO group at this point of the computation.

    Call it on one layer's weights inside a scan or a `jax.checkpoint`. Only that layer is then whole
    at any time, and XLA moves weights rather than activations.

    >>> layer = jax.checkpoint(lambda weights, x: x @ gather(weights)["kernel"])

    Args:
        weights: a pytree of arrays, or an NNX module.
    """
    return constrain(weights)


def shard_rows(activations: T) -> T:
    """Keeps `activations` sharded by rows, as the batch is.

    >>> layer = lambda kernel, x: shard_rows(x @ kernel)

    Args:
        activations: a pytree of arrays with rows first. Scalars are left alone.
    """
    return jax.tree.map(lambda x: constrain(x, Dim.ROWS) if x.ndim else x, activations)


def constrain(tree: T, *dims: Dim | None) -> T:
    """Shards the arrays of `tree` by the meanings of their first dims, and over no other axis."""
    return jax.lax.with_sharding_constraint(tree, partition_spec(*dims)) if _is_in_step() else tree


def per_shard(function: Callable[..., T], in_specs: Any, out_specs: Any) -> Callable[..., T]:
    """`jax.shard_map` over all the axes that are not manual yet."""
    axes = frozenset(jax.sharding.get_abstract_mesh().auto_axes)
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)


def map_rows(function: Callable[..., T], weights: jax.Array, *activations: jax.Array) -> T:
    """Runs `function(weights, *activations)` on each device's rows, with whole weights.

    `function` must treat rows independently and return arrays with rows first. A loop inside it
    communicates nothing: the weights' gradient is reduced once, after it.
    """
    if not (_is_in_step() and can_run_per_shard(activations[0])):
        return function(weights, *activations)
    rows = partition_spec(Dim.ROWS)
    return per_shard(function, (PartitionSpec(), *[rows] * len(activations)), rows)(weights, *activations)


def can_run_per_shard(activations: jax.Array) -> bool:
    """Whether `map_rows` gives its function one device's arrays. Kernels need that, as XLA cannot partition them."""
    mesh = jax.sharding.get_abstract_mesh()
    if _is_in_step():
        return len(activations) % row_shards(mesh) == 0
    return mesh.size == 1 or (not mesh.empty and mesh.are_all_axes_manual)


def zero_group_size() -> int:
    """The number of devices in a ZeRO group, or 1 outside a step."""
    return jax.sharding.get_abstract_mesh().shape[DATA] if _is_in_step() else 1


def _is_in_step() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and set(ROW_AXES) <= set(mesh.auto_axes)
