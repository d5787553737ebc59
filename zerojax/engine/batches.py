"""Checks a batch, puts its rows on the devices, and cuts it into microbatches."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from zerojax.config.schema import BatchConfig
from zerojax.errors import ConfigError, format_list
from zerojax.params import equinox
from zerojax.params.trees import PyTree, by_path, leaf_paths
from zerojax.sharding.axes import Dim, axes_of, partition_spec
from zerojax.sharding.mesh import row_shards
from zerojax.sharding.transfer import spans_hosts
from zerojax.sharding.zero import sharded
from zerojax.shared import Constant, Shared, is_shared, over_rows, rows_of


def marked(batch: PyTree) -> PyTree:
    """`batch` with its scalars in a `Shared`, and with only arrays as the leaves of each `Shared`."""

    def mark(node: Any) -> Any:
        is_scalar = isinstance(node, int | float) or (_is_numeric(node) and not node.shape)
        return Shared(_as_arrays(node.tree if is_shared(node) else node)) if is_shared(node) or is_scalar else node

    # A list of numbers is likelier to be rows than scalars, so it is left for `count_rows` to refuse.
    def is_whole(node: Any) -> bool:
        return is_shared(node) or (isinstance(node, list) and all(map(np.isscalar, node)))

    return jax.tree.map(mark, batch, is_leaf=is_whole)


def _as_arrays(tree: PyTree) -> PyTree:
    settings, (leaves, structure) = equinox.module_paths(tree), jax.tree.flatten(tree)

    def convert(path: str, leaf: Any) -> Any:
        if isinstance(leaf, int | np.int64) and abs(int(leaf)) > np.iinfo(jax.dtypes.canonicalize_dtype(int)).max:
            raise ConfigError(f"the batch has the integer {leaf}, which is too large for JAX's; pass it as a float")
        if isinstance(leaf, int | float) and path not in settings:
            return np.asarray(leaf)
        if isinstance(leaf, nnx.Module) or hasattr(leaf, "shape") != _is_numeric(leaf):
            raise ConfigError(f"a Shared should hold a pytree of numeric arrays, but has a {type(leaf).__name__}")
        return leaf if _is_numeric(leaf) else Constant(leaf)

    return jax.tree.unflatten(structure, map(convert, leaf_paths(tree), leaves))


def count_rows(batch: PyTree) -> int:
    """The length of the first dim, on which all the arrays of a `marked` batch must agree unless they are shared."""
    batch = rows_of(batch)
    counts = {leaf.shape[0] if _has_rows(leaf) else 0 for leaf in jax.tree.leaves(batch)}
    if len(counts) == 1 and 0 not in counts:
        return counts.pop()
    leaves = {path or "the batch": leaf for path, leaf in by_path(batch).items()}
    for path, leaf in leaves.items():
        if not _has_rows(leaf):
            found = (
                f"has shape {leaf.shape} and dtype {leaf.dtype}"
                if hasattr(leaf, "shape")
                else f"is a {type(leaf).__name__}"
            )
            converter = "dict" if isinstance(leaf, Mapping) else "np.asarray"
            raise ConfigError(
                f"a batch is a pytree of numeric arrays with rows first, but '{path}' {found}; "
                f"convert it with {converter}, wrap it in zerojax.Shared, or leave it out"
            )
    if len(counts) <= 1:
        raise ConfigError("the batch has no rows; pass a pytree of arrays with at least one row")
    shapes = format_list(f"'{path}' has {leaf.shape[0]}" for path, leaf in leaves.items())
    raise ConfigError(
        f"the arrays of a batch must have the same number of rows, in their first dim, but {shapes}; "
        "wrap what is not rows in zerojax.Shared"
    )


def check_rows(rows: int, config: BatchConfig, mesh: Mesh | AbstractMesh) -> None:
    """Raises unless a training batch of `rows` global rows is the configured size and divides."""
    if config.size is not None and rows != config.size:
        raise ConfigError(
            f"the batch has {rows} rows but batch.size is {config.size}; pass {config.size} rows, "
            "counted over all processes, or set batch.size to null"
        )
    unit = config.microbatches * math.lcm(row_shards(mesh), config.group)
    if rows % unit:
        below = rows // unit * unit
        groups = f", in groups of {config.group}" if config.group > 1 else ""
        nearby = f"{below} or {below + unit}" if below else unit
        raise ConfigError(
            f"{'batch.size' if config.size else 'a batch of size'} {rows} does not divide into "
            f"{config.microbatches} microbatches x {row_shards(mesh)} data shards{groups}; try {nearby}"
        )


def resolve_batch(config: BatchConfig, mesh: Mesh | AbstractMesh) -> BatchConfig:
    """`config` with `rows_per_device` turned into a size and a number of microbatches. Raises unless those divide."""
    shards = row_shards(mesh)
    if rows := config.rows_per_device:
        is_derived = config.size and "microbatches" not in config.model_fields_set
        microbatches = max(1, (config.size or 0) // (rows * shards)) if is_derived else config.microbatches
        size = rows * microbatches * shards
        if config.size not in (None, size):
            raise ConfigError(
                f"batch.size {config.size} is not batch.rows_per_device {rows} x {microbatches} microbatches x "
                f"{shards} data shards = {size}; change one of them, or set batch.rows_per_device to null"
            )
        config = BatchConfig(size=size, microbatches=microbatches, group=config.group)
    if config.size is not None:
        check_rows(config.size, config, mesh)
    return config


def global_rows(batch: PyTree, config: BatchConfig, mesh: Mesh) -> int:
    """The rows of all processes together. An array that spans processes already has them all."""
    rows = count_rows(batch)
    if all(map(spans_hosts, jax.tree.leaves(rows_of(batch)))) or (rows == config.size and rows % mesh.size):
        return rows  # where devices share rows, a batch.size may be too small to share out; each process passes all
    if mesh.is_multi_process and rows % len(mesh.local_devices):
        raise ConfigError(
            f"this process's {rows} rows do not divide among its {len(mesh.local_devices)} devices; pad the batch "
            "and leave the padding out of the count of a zerojax.Loss, or, if stages, mesh.context or mesh.tensor "
            "share the rows, set batch.size and pass the rows that engine.local_rows names"
        )
    return rows * mesh.size // len(mesh.local_devices)


def local_rows(rows: int, mesh: Mesh) -> np.ndarray:
    """Which rows of a global batch this process's devices get, in the order that it passes them."""
    indices = row_sharding(rows, mesh).addressable_devices_indices_map((rows,))
    return np.unique(np.concatenate([np.arange(rows)[index] for index in indices.values()]))


def row_sharding(rows: int, mesh: Mesh) -> NamedSharding:
    # Processes bring different rows, even to devices that share theirs, such as stages. The step gathers those.
    axes = mesh.axis_names if isinstance(mesh, Mesh) and mesh.is_multi_process else axes_of(Dim.ROWS, mesh)
    divides = rows % math.prod(mesh.shape[axis] for axis in axes) == 0
    return NamedSharding(mesh, PartitionSpec(axes) if divides else PartitionSpec())


def place(batch: PyTree, config: BatchConfig, mesh: Mesh) -> PyTree:
    """A `marked` batch with its rows spread over the devices, or whole on each if they do not divide."""
    rows = global_rows(batch, config, mesh)
    sharding = row_sharding(rows, mesh)

    def put(leaf: Any) -> Any:
        dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), dtype, sharding=sharding)
        if isinstance(leaf, jax.Array) and (spans_hosts(leaf) or not mesh.is_multi_process):
            return jax.device_put(_strongly_typed(leaf), sharding)
        # A copy, since the transfer is asynchronous and a loader may reuse its buffer.
        copy = np.array(leaf, dtype)
        if mesh.is_multi_process:
            return jax.make_array_from_process_local_data(sharding, copy, (rows, *leaf.shape[1:]))
        return jax.device_put(copy, sharding)

    return jax.tree.map(
        lambda node: jax.tree.map(lambda leaf: _put_shared(leaf, mesh), node) if is_shared(node) else put(node),
        batch,
        is_leaf=is_shared,
    )


def shared_sharding(leaf: Any, mesh: Mesh) -> NamedSharding:
    """A shared array stays sharded if it is, and is otherwise whole on each device."""
    own = getattr(leaf, "sharding", None)
    if own is None or own.is_fully_replicated:
        return NamedSharding(mesh, PartitionSpec())
    is_on_mesh = isinstance(own, NamedSharding) and own.mesh == mesh
    return own if is_on_mesh else sharded(leaf.shape, mesh, mesh.axis_names[:0:-1]).unpadded().sharding


def _put_shared(leaf: Any, mesh: Mesh) -> Any:
    dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    sharding = shared_sharding(leaf, mesh)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)
    if isinstance(leaf, jax.Array) and (spans_hosts(leaf) or not mesh.is_multi_process):
        return jax.device_put(_strongly_typed(leaf), sharding)
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        with jax.set_mesh(None):
            bits = jax.random.key_data(leaf)
        return jax.random.wrap_key_data(_put_shared(bits, mesh), impl=jax.random.key_impl(leaf))
    return jax.make_array_from_callback(leaf.shape, sharding, np.array(leaf, dtype).__getitem__)


def count_microbatches(rows: int, config: BatchConfig) -> int:
    """Held-out data ends in a batch of any size, which gets as many microbatches as its groups allow."""
    if rows % config.group:
        raise ConfigError(f"the batch's {rows} rows are not whole groups of batch.group {config.group}")
    return math.gcd(rows // config.group, config.microbatches)


def split_microbatches(batch: PyTree, microbatches: int, group: int) -> PyTree:
    """[rows, ...] to [microbatches, rows / microbatches, ...].

    Microbatch m has the groups m, m + microbatches, ... Then no row need leave its device, and a microbatch has
    the same rows on any number of devices.
    """

    def one(leaf: jax.Array) -> jax.Array:
        rows, rest = len(leaf) // microbatches, leaf.shape[1:]
        if microbatches > 1 and rows % (group * row_shards(jax.sharding.get_abstract_mesh())):
            # Rows must change devices. XLA would do that through a whole copy too, and warn of it.
            leaf = jax.lax.with_sharding_constraint(leaf, PartitionSpec())
        stacked = leaf.reshape(rows // group, microbatches, group, *rest).swapaxes(0, 1)
        stacked = stacked.reshape(microbatches, rows, *rest)
        return jax.lax.with_sharding_constraint(stacked, partition_spec(None, Dim.ROWS))

    return over_rows(one, batch)


def in_batch_order(by_microbatch: jax.Array, config: BatchConfig) -> jax.Array:
    """From the rows of one microbatch after another, to the order that they had in the batch."""
    rows, count = len(by_microbatch), count_microbatches(len(by_microbatch), config)
    grouped = by_microbatch.reshape(count, rows // count // config.group, config.group, *by_microbatch.shape[1:])
    return grouped.swapaxes(0, 1).reshape(by_microbatch.shape)


def _strongly_typed(array: jax.Array) -> jax.Array:
    """A weak type in one batch and not in the next would compile the step twice."""
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
    )


def _has_rows(leaf: Any) -> bool:
    return _is_numeric(leaf) and len(leaf.shape) > 0
