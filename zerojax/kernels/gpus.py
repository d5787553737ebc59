"""What this process's GPUs can do."""

import jax


def compute_capability() -> float:
    """The CUDA compute capability, such as 9.0 for an H100; 0 without an NVIDIA GPU."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return 0.0
    return float(device.compute_capability)


def half_dtype(capability: float) -> str:
    """The 16-bit dtype to compute in: NVIDIA's GPUs before Ampere have no fast bfloat16."""
    return "float16" if 0 < capability < 8 else "bfloat16"
