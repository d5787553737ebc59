"""Decides which of an engine's arrays a checkpoint supplies, and says what has changed since it was saved."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from zerojax.checkpoint.manifest import STATE, WEIGHTS, ArrayRecord, Training, differences
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.engine.persistence.counts import count_names
from zerojax.engine.persistence.naming import Name, training
from zerojax.engine.state import Blueprint
from zerojax.errors import CheckpointError, format_list
from zerojax.optim.treatment import CUSTOM, FROZEN, Treatment


class Match(NamedTuple):
    loaded: list[Name]
    fresh: list[Name]  # made again, as before a first step; an array in neither list stays as it is
    counts: dict[str, str]  # the names of the step counts to read, by parameter
    notes: list[str]


def match_arrays(
    reader: CheckpointReader, records: Mapping[Name, ArrayRecord], plan: Blueprint, weights_only: bool
) -> Match:
    """`records` are of the engine's arrays. Raises unless the checkpoint is of this model."""
    manifest, notes = reader.manifest, _check_model(reader, records, weights_only)
    same_group = {
        path for path, treatment in plan.treatments.items() if manifest.training[path].group == treatment.group
    }

    def is_saved(name: Name) -> bool:
        saved = manifest.arrays[name.item].get(name.name)
        fits = name.item == WEIGHTS or str(saved) == str(records[name])
        return fits and (name.owner is None or name.owner in same_group)

    saved = {name: is_saved(name) for name in records if name.item and (name.is_model or not weights_only)}
    loaded = [name for name in saved if saved[name]]
    fresh = [name for name in records if not name.item or not (weights_only or saved[name])]
    counts = {}
    if not weights_only:
        counts = {path: key for path, key in count_names(plan.treatments).items() if path in same_group}
        unused = manifest.arrays[STATE].keys() - {name.name for name in loaded} - set(counts.values())
        notes += _changes_of_training(manifest.training, plan.treatments) or _changes_of_form(fresh, unused)
    weights = manifest.arrays[WEIGHTS]
    if rounded := [path for path, dtype in plan.master_dtypes.items() if weights[path].dtype == "float32" != dtype]:
        notes.append(f"rounded to precision.frozen {plan.config.precision.frozen}: {format_list(rounded, 12)}")
    return Match(loaded, fresh, counts, notes)


def _check_model(reader: CheckpointReader, records: Mapping[Name, ArrayRecord], weights_only: bool) -> list[str]:
    """Returns what a load of weights alone passes over."""
    saved_state = {name: record for name, record in reader.manifest.arrays[STATE].items() if Name(STATE, name).is_model}
    in_weights, in_state = (
        differences(
            saved, {name.name: record for name, record in records.items() if name.is_model and name.item == item}, item
        )
        for item, saved in ((WEIGHTS, reader.manifest.arrays[WEIGHTS]), (STATE, saved_state))
    )
    if in_weights or (in_state and not weights_only):
        fix = "build the model as it was saved" + ("" if in_weights else ", or load with weights_only=True")
        raise CheckpointError(f"{reader.folder} is of another model; {'; '.join(in_weights + in_state)}; {fix}")
    return [f"model state that is not loaded, {difference}" for difference in in_state]


def _changes_of_training(saved: Mapping[str, Training], treatments: Mapping[str, Treatment]) -> list[str]:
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
    return [f"{change}: {format_list(paths, 12)}" for change, paths in changes.items()]


def _changes_of_form(fresh: list[Name], unused: set[str]) -> list[str]:
    """With the same groups, state differs only if the optimizer's own form does, as when SGD gains momentum."""
    kinds = {
        "is not in the checkpoint and starts afresh": [name.name for name in fresh if name.item],
        "is not used and is dropped": sorted(unused),
    }
    return [f"optimizer state that {kind}: {format_list(arrays)}" for kind, arrays in kinds.items() if arrays]
