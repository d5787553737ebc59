"""Adam's step counts. A checkpoint holds one for each leaf or layer, and the engine only when each began."""

from collections.abc import Mapping

import numpy as np

from zerojax.optim.treatment import Treatment

_COUNTING = ("adamw", "lamb", "lion")


def count_names(treatments: Mapping[str, Treatment]) -> dict[str, str]:
    """The name in a checkpoint of each parameter's count, for those that have one."""
    return {path: f"optimizer/{path}/count" for path, t in treatments.items() if t.group in _COUNTING}


def to_count(treatment: Treatment, applied: int) -> np.ndarray:
    """One for each layer if the rates or the counts differ by layer, and 0 for a frozen one."""
    is_trained = treatment.scales.reshape(treatment.scales.shape[:1]) != 0
    return np.asarray(is_trained * (applied - np.asarray(treatment.since)), np.int32)


def from_count(count: np.ndarray | int, treatment: Treatment, applied: int) -> int | tuple[int, ...]:
    """`treatment.since`: one number if the layers that are trained agree."""
    since, scales = np.broadcast_arrays(applied - np.atleast_1d(count), treatment.scales.ravel())
    live = since[scales != 0]
    return int(live[0]) if len(set(live)) == 1 else tuple(since.tolist())
