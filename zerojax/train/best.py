"""Follows the lowest held-out loss of a run, across its restarts."""

import math
from typing import Any

from zerojax.checkpoint import retention


def best_so_far(checkpoints: str, fingerprint: str) -> dict[str, Any] | None:
    """The `step` and `loss` of the best checkpoint that was evaluated on the held-out data with this fingerprint."""
    saved = retention.readable_manifests(checkpoints)
    # A checkpoint of format version 1 has only the first part of a fingerprint.
    steps = (step for data, step in retention.best_by_data(saved).items() if f"{fingerprint}:".startswith(f"{data}:"))
    step = max(steps, default=None)
    return None if step is None else {"step": step, "loss": saved[step].held_out["loss"]}


def improves(loss: float, best: dict[str, Any] | None) -> bool:
    return math.isfinite(loss) and (best is None or loss < best["loss"])
