"""Adam's step counts. A checkpoint holds one for each parameter or layer; the engine holds only when each began."""

import numpy as np

from zerojax.params.spec import ParamSpecs, UpdateSpec

_COUNTING = ("adamw", "lamb", "lion")


def count_names(params: ParamSpecs) -> dict[str, str]:
    """The name in a checkpoint of each parameter's count, for those that have one."""
    return {path: f"optimizer/{path}/count" for path, param in params.items() if param.update.group in _COUNTING}


def to_count(update: UpdateSpec, applied: int) -> np.ndarray:
    """There is a count for each layer if the rates or the counts differ by layer. A frozen layer's is 0."""
    is_trained = update.scales.reshape(update.scales.shape[:1]) != 0
    return np.asarray(is_trained * (applied - np.asarray(update.since)), np.int32)


def from_count(count: np.ndarray | int, update: UpdateSpec, applied: int) -> int | tuple[int, ...]:
    """The `UpdateSpec.since` that gives `count`. It is one number if the layers that are trained agree."""
    since, scales = np.broadcast_arrays(applied - np.atleast_1d(count), update.scales.ravel())
    of_trained = since[scales != 0]
    return int(of_trained[0]) if len(set(of_trained)) == 1 else tuple(since.tolist())
