"""Optional hints with which a model tells XLA how ZeRO should run it.

None of them changes a result, and each does nothing outside an engine's step. They work the same inside a pipeline's
stage, where only the pipeline axis is manual.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import PartitionSpec

from zerojax.params.trees import leaf_paths
from zerojax.sharding.axes import DATA, REPLICA, ZERO_AXES, Dim, Dims, axes_of, axis_size, partition_spec
from zerojax.sharding.experts import expert_dims
from zerojax.sharding.mesh import row_shards

T = TypeVar("T")


def gather(weights: T) -> T:
    """All-gathers `weights` over the ZeRO group at this point of the computation.

    Call it on one layer's weights inside a scan or a `jax.checkpoint`. Only that layer is then whole
    at any time, and XLA moves weights rather than activations. Routed experts stay on their own devices.

    >>> layer = jax.checkpoint(lambda weights, x: x @ gather(weights)["kernel"])

    Args:
        weights: a pytree of arrays, or an NNX module.
    """
    leaves, structure = jax.tree.flatten(weights)
    dims = (expert_dims(path, leaf.ndim) or () for path, leaf in zip(leaf_paths(weights), leaves, strict=True))
    return jax.tree.unflatten(structure, map(gather_weight, leaves, dims))


def gather_weight(weight: jax.Array, dims: Dims, gradient: PartitionSpec | None = None) -> jax.Array:
    """All-gathers `weight` over every axis but those that the meanings of its `dims` give it.

    Its gradient is reduced straight to the sharding `gradient`. Without one it is whole, until XLA scatters it.
    """
    if gradient is None or not _is_in_step():
        return constrain(weight, *dims)
    gathered = jax.custom_jvp(lambda weight: constrain(weight, *dims))
    gathered.defjvp(lambda x, dx: (constrain(x[0], *dims), jax.lax.with_sharding_constraint(dx[0], gradient)))
    return gathered(weight)


def shard_rows(activations: T) -> T:
    """Keeps `activations` sharded by rows, as the batch is.

    >>> layer = lambda kernel, x: shard_rows(x @ kernel)

    Args:
        activations: a pytree of arrays with rows first. Scalars are left alone.
    """
    return jax.tree.map(lambda x: constrain_rows(x, 0) if x.ndim else x, activations)


def constrain_rows(array: jax.Array, dim: int) -> jax.Array:
    """Shards `dim` as rows. XLA may split the other dims over the context and tensor axes."""
    if shard_count(Dim.TOKENS) == 1:
        return constrain(array, *[None] * dim, Dim.ROWS)
    spec = [partition_spec(Dim.ROWS)[0] if index == dim else PartitionSpec.UNCONSTRAINED for index in range(array.ndim)]
    return jax.lax.with_sharding_constraint(array, PartitionSpec(*spec))


def shard_tokens(activations: T) -> T:
    """Shards what passes between layers: by rows, and arrays of [rows, length, ...] also by their positions."""
    return jax.tree.map(lambda x: constrain(x, *token_dims(x.shape)) if x.ndim else x, activations)


def token_dims(shape: tuple[int, ...]) -> tuple[Dim, ...]:
    """The dims by which `shard_tokens` shards an array. Positions are never split unevenly."""
    splits = (dim for dim in (Dim.TOKENS, Dim.LENGTH) if len(shape) > 2 and shape[1] % shard_count(dim) == 0)
    return (Dim.ROWS, *itertools.islice(splits, 1))[: len(shape)]


def shard_count(dim: Dim | None) -> int:
    """Into how many parts a dim with this meaning is split, which is 1 outside a step."""
    mesh = jax.sharding.get_abstract_mesh()
    return axis_size(mesh, *axes_of(dim, mesh)) if _is_in_step() else 1


def constrain(tree: T, *dims: Dim | None) -> T:
    """Shards the arrays of `tree` by the meanings of their first dims, and over no other axis."""
    return jax.lax.with_sharding_constraint(tree, partition_spec(*dims)) if _is_in_step() else tree


def per_shard(function: Callable[..., T], in_specs: Any, out_specs: Any) -> Callable[..., T]:
    """`jax.shard_map` over all the axes that are not manual yet."""
    axes = frozenset(jax.sharding.get_abstract_mesh().auto_axes)
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False)


def map_shards(function: Callable[..., T], in_dims: Sequence[Dims], out_dims: Dims) -> Callable[..., T]:
    """`function` on each device's shards of arrays whose first dims have these meanings.

    The first argument must have rows first. If they do not divide among the devices, and outside a step, the function
    gets whole arrays. A loop inside it communicates nothing: a weight's gradient is reduced once, after it.
    """

    def mapped(*arrays: jax.Array) -> T:
        if not (_is_in_step() and can_run_per_shard(arrays[0])):
            return function(*arrays)
        in_specs = tuple(partition_spec(*dims) for dims in in_dims)
        return per_shard(function, in_specs, partition_spec(*out_dims))(*arrays)

    return mapped


def can_run_per_shard(activations: jax.Array) -> bool:
    """Whether `map_shards` gives its function one device's arrays. Kernels need that, as XLA cannot partition them."""
    mesh = jax.sharding.get_abstract_mesh()
    if _is_in_step():
        return len(activations) % row_shards(mesh) == 0
    return mesh.size == 1 or (not mesh.empty and mesh.are_all_axes_manual)


def zero_group_size() -> int:
    """The number of devices in a ZeRO group, or 1 outside a step."""
    return axis_size(jax.sharding.get_abstract_mesh(), *ZERO_AXES) if _is_in_step() else 1


def _is_in_step() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and {REPLICA, DATA} <= set(mesh.auto_axes)
