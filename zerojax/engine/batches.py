"""Checks a batch, puts its rows on the devices, and cuts it into microbatches."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from zerojax.config.schema import BatchConfig
from zerojax.errors import ConfigError, format_list
from zerojax.sharding.axes import ROW_AXES, Dim, partition_spec
from zerojax.sharding.mesh import row_shards
from zerojax.trees import PyTree, by_path


def count_rows(batch: PyTree) -> int:
    """The length of the first dim, which all the leaves of `batch` must share."""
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
            raise ConfigError(
                f"a batch is a pytree of numeric arrays with rows first, but '{path}' {found}; "
                "convert it with np.asarray, repeat it for each row, or leave it out"
            )
    if len(counts) <= 1:
        raise ConfigError("the batch has no rows; pass a pytree of arrays with at least one row")
    shapes = format_list(f"'{path}' has {leaf.shape[0]}" for path, leaf in leaves.items())
    raise ConfigError(f"the arrays of a batch must have the same number of rows, in their first dim, but {shapes}")


def check_rows(rows: int, config: BatchConfig, mesh: Mesh | AbstractMesh) -> None:
    """Raises unless a training batch of `rows` global rows is the configured size and divides."""
    if config.size is not None and rows != config.size:
        raise ConfigError(
            f"the batch has {rows} rows but batch.size is {config.size}; pass {config.size} rows, "
            "counted over all processes, or set batch.size to null"
        )
    unit = config.microbatches * row_shards(mesh)
    if rows % unit:
        below = rows // unit * unit
        nearby = f"{below} or {below + unit}" if below else unit
        raise ConfigError(
            f"{'batch.size' if config.size else 'a batch of size'} {rows} does not divide into "
            f"{config.microbatches} microbatches x {row_shards(mesh)} data shards; try {nearby}"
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
        config = BatchConfig(size=size, microbatches=microbatches)
    if config.size is not None:
        check_rows(config.size, config, mesh)
    return config


def global_rows(batch: PyTree, config: BatchConfig, mesh: Mesh) -> int:
    """The rows of all processes together. An array that spans processes already has them all."""
    rows = count_rows(batch)
    if all(map(_is_global, jax.tree.leaves(batch))) or (rows == config.size and rows % mesh.size):
        return rows  # in a pipeline, a batch.size may be too small to share out; then each process passes all
    if mesh.is_multi_process and rows % len(mesh.local_devices):
        raise ConfigError(
            f"this process's {rows} rows do not divide among its {len(mesh.local_devices)} devices; pad the batch "
            "and leave the padding out of the count of a zerojax.Loss, or in a pipeline set batch.size and pass "
            "the rows that engine.local_rows names"
        )
    return rows * mesh.size // len(mesh.local_devices)


def local_rows(rows: int, mesh: Mesh) -> np.ndarray:
    """Which rows of a global batch this process's devices get, in the order that it passes them."""
    indices = row_sharding(rows, mesh).addressable_devices_indices_map((rows,))
    return np.unique(np.concatenate([np.arange(rows)[index] for index in indices.values()]))


def row_sharding(rows: int, mesh: Mesh) -> NamedSharding:
    # Processes bring different rows, though the stages of a pipeline share theirs: the step gathers those.
    axes = mesh.axis_names if mesh.is_multi_process else ROW_AXES
    divides = rows % math.prod(mesh.shape[axis] for axis in axes) == 0
    return NamedSharding(mesh, PartitionSpec(axes) if divides else PartitionSpec())


def place(batch: PyTree, config: BatchConfig, mesh: Mesh) -> PyTree:
    """`batch` with its rows spread over the devices, or whole on each if they do not divide."""
    rows = global_rows(batch, config, mesh)
    sharding = row_sharding(rows, mesh)

    def put(leaf: Any) -> Any:
        dtype: Any = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), dtype, sharding=sharding)
        if isinstance(leaf, jax.Array) and (_is_global(leaf) or not mesh.is_multi_process):
            return jax.device_put(leaf.astype(dtype) if leaf.weak_type else leaf, sharding)  # type: ignore[attr-defined]
        # A copy, since the transfer is asynchronous and a loader may reuse its buffer.
        copy = np.array(leaf, dtype)
        if mesh.is_multi_process:
            return jax.make_array_from_process_local_data(sharding, copy, (rows, *leaf.shape[1:]))
        return jax.device_put(copy, sharding)

    return jax.tree.map(put, batch)


def split_microbatches(batch: PyTree, microbatches: int) -> PyTree:
    """[rows, ...] to [microbatches, rows / microbatches, ...].

    Microbatch m has rows m, m + microbatches, ... Then no row leaves its device, and a microbatch has
    the same rows on any number of devices.
    """

    def one(leaf: jax.Array) -> jax.Array:
        stacked = leaf.reshape(len(leaf) // microbatches, microbatches, *leaf.shape[1:]).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(stacked, partition_spec(None, Dim.ROWS))

    return jax.tree.map(one, batch)


def _has_rows(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    )
    return is_array and len(leaf.shape) > 0


def _is_global(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
