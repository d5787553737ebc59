"""Follows the lowest held-out loss of a run, across its restarts."""

import logging
import math
from typing import Any

from zerojax.checkpoint import best_step, read_manifest

_log = logging.getLogger("zerojax")


def best_so_far(checkpoints: str, fingerprint: str) -> dict[str, Any] | None:
    """The `step` and `loss` of the best checkpoint, if it was evaluated on the held-out data with this fingerprint."""
    if (step := best_step(checkpoints)) is None:
        return None
    extra = read_manifest(checkpoints, step).extra
    held_out = extra.get("held_out", {}) if isinstance(extra, dict) else {}
    if held_out.get("data") == fingerprint:
        return {"step": step, "loss": held_out["loss"]}
    _log.warning(
        "the held-out data has changed, so its losses cannot be compared with that of the best checkpoint, step %d; "
        "the next evaluation will take its place, so copy it now if you need it",
        step,
    )
    return None


def improves(loss: float, best: dict[str, Any] | None) -> bool:
    return math.isfinite(loss) and (best is None or loss < best["loss"])
