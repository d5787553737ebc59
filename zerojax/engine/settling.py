"""Settles the keys whose values depend on the devices."""

from jax.sharding import AbstractMesh, Mesh

from zerojax.config import Config
from zerojax.config.schema import BatchConfig, PrecisionConfig
from zerojax.engine.batches import check_rows
from zerojax.errors import ConfigError
from zerojax.kernels.gpus import compute_capability, half_dtype
from zerojax.sharding.mesh import platform_of, row_shards


def settle_batch(config: Config, mesh: Mesh | AbstractMesh) -> Config:
    """`config` with `batch.rows_per_device` turned into a size and a number of microbatches, and those checked."""
    batch, shards = config.batch, row_shards(mesh)
    if rows := batch.rows_per_device:
        is_free = batch.size and "microbatches" not in batch.model_fields_set
        microbatches = max(1, (batch.size or 0) // (rows * shards)) if is_free else batch.microbatches
        size = rows * microbatches * shards
        if batch.size not in (None, size):
            raise ConfigError(
                f"batch.size {batch.size} is not batch.rows_per_device {rows} x {microbatches} microbatches x {shards} "
                f"data shards = {size}; change one of them, or set batch.rows_per_device to null"
            )
        batch = BatchConfig(size=size, microbatches=microbatches)
        config = config.model_copy(update={"batch": batch})
    if batch.size is not None:
        check_rows(batch.size, batch, mesh)
    return config


def compute_dtype(config: PrecisionConfig, mesh: Mesh) -> str:
    if config.compute != "auto":
        return config.compute
    return {"cpu": "float32", "gpu": half_dtype(compute_capability(mesh))}.get(platform_of(mesh), "bfloat16")
