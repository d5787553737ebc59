"""The device mesh: `replica` copies of a `pipeline` of stages, each split along the other axes.

Those are `data`, `expert`, `context` and `tensor`. The axes are in the order of how much they communicate, and
neighbouring devices lie along the last.
"""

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
from zerojax.sharding.axes import CONTEXT, DATA, EXPERT, MESH_AXES, PIPELINE, REPLICA, TENSOR, Dim, axis_size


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
    inner = {axis: size for axis, size in {CONTEXT: config.context, TENSOR: config.tensor}.items() if size > 1}
    keys = {f"mesh.{axis}": size for axis, size in reversed(inner.items())}
    if config.shards:
        replicas, left_over = divmod(count, config.shards * stages * math.prod(inner.values()))
        if left_over or config.replicas not in (1, replicas):
            given = _product({"mesh.shards": config.shards, **keys, "pipeline.stages": stages})
            possible = divisors(max(count // stages // math.prod(inner.values()), 1))
            raise ConfigError(
                f"{given} x mesh.replicas {config.replicas} does not divide the {count} devices; set mesh.shards to "
                f"one of {possible}, or to null"
            )
    else:
        replicas = config.replicas
    sizes, left = {"mesh.replicas": replicas, "pipeline.stages": stages, **keys}, count
    for index, (key, size) in enumerate(sizes.items()):
        if left % size:
            others = _product({other: n for other, n in list(sizes.items())[:index] if n > 1})
            held = f"{left} devices that {others} leaves of {count}" if others else f"{count} devices"
            raise ConfigError(
                f"{key} {size} does not divide the {held}; try one of {divisors(left)}, or a multiple of "
                f"{math.prod(sizes.values())} devices (on a CPU, set JAX_NUM_CPU_DEVICES)"
            )
        left //= size
    if left % config.expert:
        raise ConfigError(
            f"mesh.expert {config.expert} does not divide the data axis, which has {left} of the {count} devices; "
            f"try one of {divisors(left)} (on a CPU, JAX_NUM_CPU_DEVICES sets the number of devices)"
        )
    inner = {DATA: left // config.expert} | ({EXPERT: config.expert} if config.expert > 1 else {}) | inner
    return AbstractMesh((replicas, stages, *inner.values()), (REPLICA, PIPELINE, *inner))


def _product(sizes: dict[str, int]) -> str:
    return " x ".join(f"{key} {size}" for key, size in sizes.items())


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    """Into how many parts a batch's rows are spread. All the stages of a pipeline see the same rows."""
    return axis_size(mesh, *MESH_AXES[Dim.ROWS])


def _count_slices(devices: list[jax.Device]) -> int:
    """TPU slices are joined only by the data centre's network, which is far slower than the links inside one."""
    return len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1


def _within_slices(config: MeshConfig, slices: int, stages: int) -> MeshConfig:
    """Chooses the fewest replicas that keep each ZeRO group inside a slice, unless the config sets the mesh."""
    is_set = config.shards or "replicas" in config.model_fields_set
    return config if is_set else config.model_copy(update={"replicas": slices // math.gcd(slices, stages)})


def _arrange(devices: list[jax.Device], shape: tuple[int, ...]) -> np.ndarray:
    across: list[int] = []  # how many slices each axis spans; the outer axes, which communicate least, go first
    for size in shape:
        across.append(math.gcd(size, _count_slices(devices) // math.prod(across)))
    if (spanned := math.prod(across[2:])) > 1:
        warnings.warn(
            f"each ZeRO group spans {spanned} TPU slices, so every layer's weights cross the network between them; "
            f"unless the model needs that memory, set mesh.replicas to {shape[0] * spanned}",
            stacklevel=2,
        )
    if devices[0].platform == "tpu":
        within = [size // span for size, span in zip(shape, across, strict=True)]
        # They raise if a slice is not one whole torus, which leaves no ring to follow.
        with contextlib.suppress(AssertionError, NotImplementedError, ValueError):
            if math.prod(across) > 1:
                return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
            return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # The last axes, which communicate most, stay within a host.
    ordered = sorted(devices, key=lambda device: (getattr(device, "slice_index", 0), device.process_index))
    return np.array(ordered).reshape(shape)


def platform_of(mesh: Mesh | AbstractMesh) -> str:
    """`cpu`, `gpu` or `tpu`: what the code is compiled for, which need not be what this process has."""
    device = mesh.abstract_mesh.abstract_device
    platform = jax.default_backend() if device is None else device.platform
    return "gpu" if platform in ("cuda", "rocm") else platform
