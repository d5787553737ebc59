"""Adam's step counts. A checkpoint holds one for each parameter or layer; the engine holds only when each began."""

from typing import Any

import numpy as np

from zerojax.params.spec import ParamSpecs, UpdateSpec, as_tuples

_COUNTING = ("adamw", "lamb", "lion")


def count_names(params: ParamSpecs) -> dict[str, str]:
    """The name in a checkpoint of each parameter's count, for those that have one."""
    return {path: f"optimizer/{path}/count" for path, param in params.items() if param.update.group in _COUNTING}


def to_count(update: UpdateSpec, applied: int) -> np.ndarray:
    """There is a count for each layer if the rates or the counts differ by layer. A frozen layer's is 0."""
    scales, since = _aligned(update.lr_scale, update.since)
    return np.asarray((scales != 0) * (applied - since), np.int32)


def from_count(count: np.ndarray | int, update: UpdateSpec, applied: int) -> int | tuple[int, ...]:
    """The `UpdateSpec.since` that gives `count`. It is one number if the layers that are trained agree."""
    since, scales = _aligned(applied - np.atleast_1d(count), update.lr_scale)
    of_trained = since[scales != 0]
    return int(of_trained[0]) if len(set(of_trained)) == 1 else as_tuples(since)


def _aligned(*values: Any) -> list[np.ndarray]:
    """Broadcasts arrays whose first dims correspond."""
    return [array.T for array in np.broadcast_arrays(*(np.asarray(value).T for value in values))]
