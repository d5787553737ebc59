"""The capabilities of the GPUs that a program is compiled for, which need not be attached to this process."""

import jax
from jax.sharding import AbstractMesh, Mesh

from zerojax.runtime.compat import mesh_in_context


def compute_capability(mesh: Mesh | AbstractMesh | None = None) -> float:
    """The CUDA compute capability of a mesh's devices, such as 9.0 for H100s, or 0 if they are not NVIDIA's.

    The default is the current mesh. A computation outside any mesh runs on the default backend.
    """
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    if (kind := mesh.abstract_mesh.abstract_device) is None:
        return own_compute_capability()
    # An abstract mesh knows only the name of its devices, so the capability is read from a real one of that kind.
    real = mesh if isinstance(mesh, Mesh) else mesh_in_context()
    device = jax.local_devices()[0] if real.empty else real.devices.flat[0]
    return _of_device(device) if device.device_kind == kind.device_kind else 0.0


def own_compute_capability() -> float:
    """The compute capability of this process's default backend, or 0 if that is not an NVIDIA GPU."""
    return _of_device(jax.local_devices()[0])


def half_dtype(capability: float) -> str:
    """The 16-bit dtype to compute in: NVIDIA's GPUs before Ampere have no fast bfloat16."""
    return "float16" if 0 < capability < 8 else "bfloat16"


def _of_device(device: jax.Device) -> float:
    capability = str(getattr(device, "compute_capability", ""))  # AMD's are names, such as gfx942
    return float(capability) if device.platform == "gpu" and capability[:1].isdigit() else 0.0
