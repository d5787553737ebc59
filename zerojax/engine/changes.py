"""What becomes of saved optimizer state when a parameter is now trained in another way."""

import collections
from collections.abc import Mapping

import numpy as np

from zerojax.checkpoint.manifest import Training
from zerojax.engine.naming import training
from zerojax.errors import some
from zerojax.optim.groups import CUSTOM, FROZEN, Treatment
from zerojax.sharding.transfer import Region


def describe(saved: Mapping[str, Training], treatments: Mapping[str, Treatment]) -> list[str]:
    """A line for each kind of change, with the parameters that it concerns."""
    dropped, fresh = "newly frozen, so the moments are dropped", "newly trainable, so the moments start from zero"
    changes = collections.defaultdict(list)
    for path, treatment in treatments.items():
        before, now = saved[path], training(treatment)
        if before.group != now.group:
            moved = f"moved from {before.group} to {now.group}, so the moments start from zero"
            changes[dropped if now.group == FROZEN else fresh if before.group == FROZEN else moved].append(path)
            continue
        for change, one, other in ((dropped, now, before), (fresh, before, now)):
            if layers := sorted(set(one.frozen_layers) - set(other.frozen_layers)):
                changes[change if now.group != CUSTOM else change.split(",")[0]].append(f"{path} layers {layers}")
    return [f"{change}: {some(paths, 12)}" for change, paths in changes.items()]


def count_by_layer(saved: np.ndarray, treatment: Treatment) -> np.ndarray:
    """Adam's step count for `treatment`: one for each layer if the rates or the counts differ by layer."""
    if treatment.scales.ndim:
        return np.where(treatment.scales.ravel() != 0, saved, 0).astype(saved.dtype)
    return saved if len(np.unique(saved)) > 1 else np.asarray(saved.flat[0])


def without_frozen_layers(moment: np.ndarray, region: Region, treatment: Treatment) -> np.ndarray:
    """A region of a moment, with zeros in frozen layers, which is what lets those start afresh later."""
    if treatment.scales.all():
        return moment
    return np.where(treatment.scales[slice(*region[0])] != 0, moment, moment.dtype.type(0))
