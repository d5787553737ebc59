"""The arithmetic that a training step of a built-in model needs."""

import math
from collections.abc import Mapping

import numpy as np

from zerojax.config.schema import ModelConfig
from zerojax.params.spec import BALANCE, UpdateSpec
from zerojax.sharding.experts import ROUTED


def flops_per_token(
    config: ModelConfig, updates: Mapping[str, UpdateSpec], length: int, *, has_reference: bool = False
) -> float:
    """Counts the matrix products that the result needs: no remat, masked scores, frozen weights or idle experts.

    A reference model adds a forward pass.
    """
    config = config.spelled_out()
    active = (config.active_experts or 1) / (config.experts or 1)  # the share of the routed experts that a token uses
    trained = {path: (update.scales != 0) & (update.group != BALANCE) for path, update in updates.items()}
    in_layers = (updates[path] for path, live in trained.items() if live.any() and "layers/" in path)
    first = min((update.trained_layers.start for update in in_layers), default=None)
    trains_inputs = any(live.any() for path, live in trained.items() if path.endswith("/embedding"))
    above = 1 if trains_inputs else 0 if first is None else 1 - first / config.layers
    head = "embed/embedding" if config.tie_embeddings else "lm_head/kernel"
    # A weight costs a product forward, one for its input's gradient and one for its own.
    products = sum(
        math.prod(update.shape)
        * (1 + (1 if path == head else above) + trained[path].mean() + (has_reference and "/lora/" not in path))
        * (active if f"/{ROUTED}/" in path else 1)
        for path, update in updates.items()
        if path.endswith("/kernel") or path == head
    )
    seen = np.array([min(length, window or length) for window in config.windows])
    keys = np.sum(seen - seen * (seen - 1) / (2 * length))  # that a query sees in all the layers, on average
    attention = 2 * config.heads * (config.head_width or 0) * keys * (1 + has_reference + 2 * above)
    return float(2 * (products + attention))
