"""The device mesh: `replica` copies of a `pipeline` of stages, each a ZeRO group along `data`."""

import contextlib
import math
import warnings
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh

from zerojax.config.schema import MeshConfig
from zerojax.errors import ConfigError, divisors
from zerojax.sharding.axes import DATA, PIPELINE, REPLICA, ROW_AXES


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None, stages: int = 1) -> Mesh:
    devices = list(jax.devices() if devices is None else np.ravel(np.array(devices, dtype=object)))
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise ConfigError(f"devices should be a list of devices, such as jax.devices()[:2]; got {devices}")
    if len(set(devices)) < len(devices):
        raise ConfigError(f"devices lists a device twice: {devices}")
    named = abstract_mesh(_within_slices(config, _count_slices(devices), stages), len(devices), stages)
    return Mesh(_arrange(devices, named.axis_sizes), named.axis_names)


def abstract_mesh(config: MeshConfig, count: int, stages: int) -> AbstractMesh:
    """The mesh's axes and their sizes for `count` devices."""
    if config.shards:
        replicas, left_over = divmod(count, config.shards * stages)
        if left_over or config.replicas not in (1, replicas):
            raise ConfigError(
                f"mesh.shards {config.shards} x pipeline.stages {stages} x mesh.replicas {config.replicas} does not "
                f"divide the {count} devices; set mesh.shards to one of {divisors(max(count // stages, 1))}, or to null"
            )
        config = MeshConfig(replicas=replicas)
    if count % config.replicas:
        raise ConfigError(
            f"mesh.replicas {config.replicas} does not divide the {count} devices; try one of {divisors(count)}"
        )
    each = count // config.replicas
    if each % stages:
        held = (
            f"{count} devices" if config.replicas == 1 else f"{each} devices of each of the {config.replicas} replicas"
        )
        raise ConfigError(
            f"pipeline.stages {stages} does not divide the {held}; try one of {divisors(each)}, or a multiple of "
            f"{stages * config.replicas} devices (on a CPU, set JAX_NUM_CPU_DEVICES)"
        )
    return AbstractMesh((config.replicas, stages, each // stages), (REPLICA, PIPELINE, DATA))


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    """Into how many parts a batch's rows are spread. All the stages of a pipeline see the same rows."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def _count_slices(devices: list[jax.Device]) -> int:
    """TPU slices are joined only by the data centre's network, which is far slower than the links inside one."""
    return len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1


def _within_slices(config: MeshConfig, slices: int, stages: int) -> MeshConfig:
    """Chooses the fewest replicas that keep each ZeRO group inside a slice, unless the config sets the mesh."""
    is_set = config.shards or "replicas" in config.model_fields_set
    return config if is_set else MeshConfig(replicas=slices // math.gcd(slices, stages))


def _arrange(devices: list[jax.Device], shape: tuple[int, ...]) -> np.ndarray:
    across: list[int] = []  # how many slices each axis spans; the outer axes, which communicate least, go first
    for size in shape:
        across.append(math.gcd(size, _count_slices(devices) // math.prod(across)))
    if across[-1] > 1:
        warnings.warn(
            f"each ZeRO group spans {across[-1]} TPU slices, so every layer's weights cross the network between them; "
            f"unless the model needs that memory, set mesh.replicas to {shape[0] * across[-1]}",
            stacklevel=2,
        )
    if devices[0].platform == "tpu":
        within = [size // span for size, span in zip(shape, across, strict=True)]
        # They raise if a slice is not one whole torus, which leaves no ring to follow.
        with contextlib.suppress(AssertionError, NotImplementedError, ValueError):
            if math.prod(across) > 1:
                return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
            return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # Neighbours share a ZeRO group, which communicates most.
    ordered = sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.process_index))
    return np.array(ordered).reshape(shape)


def platform_of(mesh: Mesh | AbstractMesh) -> str:
    """`cpu`, `gpu` or `tpu`: what the code is compiled for, which need not be what this process has."""
    device = mesh.abstract_mesh.abstract_device
    platform = jax.default_backend() if device is None else device.platform
    return "gpu" if platform in ("cuda", "rocm") else platform
