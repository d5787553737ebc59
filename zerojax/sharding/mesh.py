"""The device mesh: `replica` copies of a ZeRO group, which lies along `data`."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from zerojax.config.schema import MeshConfig
from zerojax.errors import ConfigError

REPLICA = "replica"
DATA = "data"
ROWS = (REPLICA, DATA)
"""The axes that a batch's rows are spread over."""


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = list(jax.devices() if devices is None else np.ravel(np.array(devices, dtype=object)))
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise ConfigError(f"devices should be a list of devices, such as jax.devices()[:2]; got {devices}")
    if len(set(devices)) < len(devices):
        raise ConfigError(f"devices lists a device twice: {devices}")
    if len(devices) % config.replicas:
        divisors = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0]
        raise ConfigError(
            f"mesh.replicas {config.replicas} does not divide the {len(devices)} devices; try one of {divisors}"
        )
    return Mesh(_arrange(devices, (config.replicas, len(devices) // config.replicas)), ROWS)


def _arrange(devices: list[jax.Device], shape: tuple[int, int]) -> np.ndarray:
    if devices[0].platform == "tpu":
        try:
            return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        except (AssertionError, NotImplementedError, ValueError):
            pass  # not one whole torus, so there is no ring to follow
    # Neighbours share a ZeRO group, which communicates most.
    ordered = sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.process_index))
    return np.array(ordered).reshape(shape)


def platform_of(mesh: Mesh | AbstractMesh) -> str:
    """`cpu`, `gpu` or `tpu`: what the code is compiled for, which need not be what this process has."""
    device = mesh.abstract_mesh.abstract_device
    platform = jax.default_backend() if device is None else device.platform
    return "gpu" if platform in ("cuda", "rocm") else platform


def axes_by_dim(spec: PartitionSpec, ndim: int) -> list[tuple[str, ...]]:
    """For each dim of an array, the mesh axes that it is sharded over."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [() if axes is None else (axes,) if isinstance(axes, str) else tuple(axes) for axes in entries]
