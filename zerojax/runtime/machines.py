"""How fast each kind of accelerator computes and communicates. Rates are in GB/s, in one direction."""

from typing import NamedTuple

from zerojax.errors import divisors

# The makers' figures for dense 16-bit products on one JAX device, in TFLOP/s. The first match counts.
_PEAKS = {
    **{"TPU v2": 22.5, "TPU v3": 61.5, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459},
    **{"TPU v6": 918, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989},
    **{"A100": 312, "L40S": 362, "L40": 181, "NVIDIA L4": 121, "V100": 125, "Tesla T4": 65},
}


def peak_flops(device_kind: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_kind), None)


class Machine(NamedTuple):
    name: str  # as in JAX's `device_kind`
    efficiency: float  # the share of the peak arithmetic that large products sustain
    memory: float
    link: float  # a GPU's to the others in its host, or one of a TPU's to a neighbour
    network: float  # a GPU's share of its host's
    host: float  # to host memory, while all the host's devices use it
    host_memory: float  # GB of it for each device, in a typical machine
    attention: float = 0.8  # the speed of attention's kernel, relative to that of a large product
    float32: float = 0.5  # the same for products in float32
    grouped: float = 0.5  # and for the experts' products, which pad their tiles where there is no kernel for them

    @property
    def flops(self) -> float:
        return self.efficiency * (peak_flops(self.name) or 0)


MACHINES = {
    "t4": Machine("Tesla T4", 0.4, 320, 8, 1.5, 16, 24, float32=0.2),
    "l4": Machine("NVIDIA L4", 0.5, 300, 16, 1.5, 32, 48),
    "a100-40gb": Machine("A100", 0.7, 1555, 300, 25, 16, 85),
    "a100": Machine("A100", 0.7, 2039, 300, 25, 16, 170),
    "h100": Machine("H100", 0.55, 3352, 450, 50, 40, 230, grouped=0.75),
    "h200": Machine("H200", 0.55, 4800, 450, 50, 40, 230, grouped=0.75),
    "b200": Machine("B200", 0.55, 7672, 900, 50, 40, 230),
    # A TPU multiplies float32 arrays in bfloat16. The arrays of a v6e are twice as wide as a head of 128.
    "v4": Machine("TPU v4", 0.85, 1200, 45, 0, 16, 100, 0.6, 1, 0.75),
    "v5e": Machine("TPU v5e", 0.85, 819, 45, 0, 16, 48, 0.6, 1, 0.75),
    "v5p": Machine("TPU v5", 0.85, 2765, 90, 0, 16, 112, 0.6, 1, 0.75),
    "v6e": Machine("TPU v6", 0.7, 1640, 90, 0, 32, 176, 0.5, 1, 0.75),
}


def machine_like(device_kind: str) -> Machine:
    """The one whose arithmetic is nearest to this device's. An unknown device is taken for an H100."""
    named = [machine for machine in MACHINES.values() if machine.name in device_kind]
    peak = peak_flops(device_kind) or _PEAKS["H100"] * 1e12
    return min(named or MACHINES.values(), key=lambda machine: abs((peak_flops(machine.name) or 0) - peak))


def gpus_in_a_host(count: int) -> int:
    """`count` GPUs are taken to be in equal hosts of at most eight."""
    return max(size for size in divisors(count) if size <= 8)
