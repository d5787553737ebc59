"""Decides which of an engine's arrays a checkpoint supplies, and says what has changed since it was saved."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zerojax.checkpoint.arrays import MODEL_STATE, StateArray, training
from zerojax.checkpoint.counts import count_names
from zerojax.checkpoint.manifest import STATE, WEIGHTS, Manifest, Training, differences
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.errors import CheckpointError, format_list
from zerojax.params.spec import CUSTOM, FROZEN, ParamSpecs


class Match(NamedTuple):
    loaded: dict[StateArray, tuple[str, str]]  # with the item and the name that it is saved under
    fresh: list[StateArray]  # made again, as before a first step; an array in neither list stays as it is
    counts: dict[str, str]  # the names of the step counts to read, by parameter
    notes: list[str]


def match_arrays(
    reader: CheckpointReader,
    arrays: Sequence[StateArray],
    params: ParamSpecs,
    former: frozenset[str],
    weights_only: bool,
) -> Match:
    """Raises unless the checkpoint is of the model that `arrays` belong to.

    Args:
        former: the paths that an older checkpoint may have as weights, and that are now state or no array at all.
    """
    manifest, former = reader.manifest, former & reader.manifest.arrays[WEIGHTS].keys()
    moved = {array.name: path for array in arrays if (path := array.name.removeprefix(MODEL_STATE)) in former}
    weights = {path: record for path, record in manifest.arrays[WEIGHTS].items() if path not in former}
    state = manifest.arrays[STATE] | {name: manifest.arrays[WEIGHTS][path] for name, path in moved.items()}
    manifest = manifest.model_copy(update={"arrays": {WEIGHTS: weights, STATE: state}})
    notes = _check_model(reader.folder, manifest, arrays, weights_only)
    if settings := sorted(former - set(moved.values())):
        notes.append(f"settings that were saved as weights keep the model's own values: {format_list(settings, 12)}")
    same_group = {path for path, param in params.items() if manifest.training[path].group == param.update.group}

    def is_saved(array: StateArray) -> bool:
        if array.item != STATE:
            return array.item == WEIGHTS
        fits = str(manifest.arrays[STATE].get(array.name)) == str(array.record)
        return fits and (array.owner is None or array.owner in same_group)

    loaded = [array for array in arrays if is_saved(array) and (array.is_model or not weights_only)]
    fresh = [array for array in arrays if array.item is None or not (weights_only or is_saved(array))]
    counts = {}
    if not weights_only:
        counts = {path: name for path, name in count_names(params).items() if path in same_group}
        unused = manifest.arrays[STATE].keys() - {array.name for array in loaded} - set(counts.values())
        notes += _changes_of_training(manifest.training, params) or _changes_of_form(fresh, unused)
    saved = manifest.arrays[WEIGHTS]
    narrowed = {path: param.dtype.name for path, param in params.items() if param.dtype != "float32"}
    if rounded := [path for path in narrowed if saved[path].dtype == "float32"]:
        notes.append(f"rounded to precision.frozen {narrowed[rounded[0]]}: {format_list(rounded, 12)}")
    where = {x: (WEIGHTS, moved[x.name]) if x.name in moved else (str(x.item), x.name) for x in loaded}
    return Match(where, fresh, counts, notes)


def _check_model(folder: object, manifest: Manifest, arrays: Sequence[StateArray], weights_only: bool) -> list[str]:
    """Returns a note for each part of the model's state that a load of weights alone passes over."""
    saved = manifest.arrays
    saved_state = {name: record for name, record in saved[STATE].items() if name.startswith(MODEL_STATE)}
    in_weights, in_state = (
        differences(records, {own.name: own.record for own in arrays if own.is_model and own.item == item}, item)
        for item, records in ((WEIGHTS, saved[WEIGHTS]), (STATE, saved_state))
    )
    if in_weights or (in_state and not weights_only):
        fix = "build the model as it was saved" + ("" if in_weights else ", or load with weights_only=True")
        raise CheckpointError(f"{folder} is of another model; {'; '.join(in_weights + in_state)}; {fix}")
    return [f"model state that is not loaded, {difference}" for difference in in_state]


def _changes_of_training(saved: Mapping[str, Training], params: ParamSpecs) -> list[str]:
    """A line for each kind of change, with the parameters that it concerns."""
    dropped, fresh = "newly frozen, so the moments are dropped", "newly trainable, so the moments start from zero"
    changes = collections.defaultdict(list)
    for path, param in params.items():
        before, now = saved[path], training(param.update)
        if before.group != now.group:
            moved = f"moved from {before.group} to {now.group}, so the moments start from zero"
            changes[dropped if now.group == FROZEN else fresh if before.group == FROZEN else moved].append(path)
            continue
        for change, one, other in ((dropped, now, before), (fresh, before, now)):
            if layers := sorted(set(one.frozen_layers) - set(other.frozen_layers)):
                changes[change if now.group != CUSTOM else change.split(",")[0]].append(f"{path} layers {layers}")
    return [f"{change}: {format_list(paths, 12)}" for change, paths in changes.items()]


def _changes_of_form(fresh: list[StateArray], unused: set[str]) -> list[str]:
    """With the same groups, state differs only if the optimizer's own form does, as when SGD gains momentum."""
    kinds = {
        "is not in the checkpoint and starts afresh": [array.name for array in fresh if array.item],
        "is not used and is dropped": sorted(unused),
    }
    return [f"optimizer state that {kind}: {format_list(arrays)}" for kind, arrays in kinds.items() if arrays]
