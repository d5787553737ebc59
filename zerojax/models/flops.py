"""The arithmetic that a training step of the Llama needs, and what accelerators can do."""

import math
from collections.abc import Mapping

import numpy as np

from zerojax.config.schema import ModelConfig
from zerojax.optim.treatment import Treatment

# The makers' figures for dense 16-bit products on one JAX device, in TFLOP/s. The first match counts.
_PEAKS = {
    **{"TPU v2": 22.5, "TPU v3": 61.5, "TPU v4": 275, "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459},
    **{"TPU v6": 918, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989},
    **{"A100": 312, "L40S": 362, "L40": 181, "NVIDIA L4": 121, "V100": 125, "Tesla T4": 65},
}


def peak_flops(device_kind: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAKS.items() if name in device_kind), None)


def flops_per_token(config: ModelConfig, treatments: Mapping[str, Treatment], length: int) -> float:
    """Of the matrix products that the result needs: none for remat, the masked half of attention or frozen weights."""
    trained = {path: np.atleast_1d(t.scales).ravel() != 0 for path, t in treatments.items()}
    first = min((live.argmax() for path, live in trained.items() if live.any() and "layers/" in path), default=None)
    above = 1 if trained["embed/embedding"].any() else 0 if first is None else 1 - first / config.layers
    head = "embed/embedding" if config.tie_embeddings else "lm_head/kernel"
    # A weight costs a product forward, one for its input's gradient and one for its own.
    products = sum(
        math.prod(treatment.shape) * (1 + (1 if path == head else above) + trained[path].mean())
        for path, treatment in treatments.items()
        if path.endswith("/kernel") or path == head
    )
    seen = min(length, config.sliding_window or length)
    keys = seen - seen * (seen - 1) / (2 * length)  # that a query sees, on average
    attention = 2 * config.layers * config.heads * (config.spelled_out().head_width or 0) * keys * (1 + 2 * above)
    return float(2 * (products + attention))
