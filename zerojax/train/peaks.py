"""The peak arithmetic of accelerators, against which MFU is measured."""

# The makers' figures for dense 16-bit products on one JAX device, in TFLOP/s. The first match counts.
_PEAKS = {
    **{"TPU v2": 22.5, "TPU v3": 61.5, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459},
    **{"TPU v6": 918, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989},
    **{"A100": 312, "L40S": 362, "L40": 181, "NVIDIA L4": 121, "V100": 125, "Tesla T4": 65},
}


def peak_flops(device_kind: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_kind), None)
