"""Decides which of an engine's arrays a checkpoint supplies, and says what has changed since it was saved."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zerojax.checkpoint.arrays import MODEL_STATE, StateArray, training
from zerojax.checkpoint.counts import count_names
from zerojax.checkpoint.forms import logical_shapes, saved_forms
from zerojax.checkpoint.manifest import STATE, WEIGHTS, ArrayRecord, Training, differences
from zerojax.checkpoint.names import Selection, saved_keys
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.errors import CheckpointError, format_list
from zerojax.params.spec import CUSTOM, FROZEN, REFERENCE_SUFFIX, ParamSpecs


class Match(NamedTuple):
    loaded: dict[StateArray, tuple[str, str]]  # with the item and the name that it is saved under
    fresh: list[StateArray]  # made again, as before a first step; an array in neither list stays as it is
    counts: dict[str, str]  # the names of the step counts to read, by parameter
    notes: list[str]
    converted: set[StateArray]  # the loaded weights that are, or were, quantised in another way


def match_arrays(
    reader: CheckpointReader, arrays: Sequence[StateArray], params: ParamSpecs, selection: Selection
) -> Match:
    """Raises unless the checkpoint is of the model that `arrays` belong to, or of a part of it if that will do."""
    manifest, weights_only = reader.manifest, selection.weights_only
    keys, notes = saved_keys(manifest, {(str(array.item), array.name) for array in arrays}, selection)
    records: dict[str, dict[str, ArrayRecord]] = {WEIGHTS: {}, STATE: {}}
    for (item, name), (saved_item, saved_name) in keys.items():
        records[item][name] = manifest.arrays[saved_item][saved_name]
    forms, shapes, converted = saved_forms(manifest), logical_shapes(manifest), set()
    for array in (x for x in arrays if x.item == WEIGHTS and x.name in records[WEIGHTS]):
        param, (_, name) = params[array.name], keys[WEIGHTS, array.name]
        if forms.get(name) != param.quantised and shapes[name] == param.logical.shape:
            converted.add(array)
            records[WEIGHTS][array.name] = array.record
        elif forms.get(name) != param.quantised:
            records[WEIGHTS][array.name] = ArrayRecord(shape=shapes[name], dtype="float32")
    notes += _check_model(reader.folder, records, arrays, selection)
    groups = {path: saved.group for path, saved in manifest.training.items()}
    same_group = {path for path, param in params.items() if groups.get(path) == param.update.group}

    def is_saved(array: StateArray) -> bool:
        saved = records[array.item].get(array.name) if array.item else None
        if array.item != STATE:
            return saved is not None and saved.shape == array.record.shape
        fits = str(saved) == str(array.record)
        return fits and (array.owner is None or array.owner in same_group)

    loaded = [array for array in arrays if is_saved(array) and (array.is_model or not weights_only)]
    fresh = [array for array in arrays if array.item is None or not (weights_only or is_saved(array))]
    counts = {}
    if not weights_only:
        counts = {path: name for path, name in count_names(params).items() if path in same_group}
        unused = records[STATE].keys() - {array.name for array in loaded} - set(counts.values())
        if manifest.step:  # before that there is no optimizer state to lose, and the groups may have been guesses
            notes += _changes_of_training(manifest.training, params) or _changes_of_form(fresh, unused)
    narrowed = {x.name: x.dtype.name for x in loaded if x.item == WEIGHTS and x.dtype != "float32"}
    if rounded := [path for path in narrowed if records[WEIGHTS][path].dtype == "float32"]:
        notes.append(f"rounded to precision.frozen {narrowed[rounded[0]]}: {format_list(rounded, 12)}")
    if expanded := [array.name for array in loaded if array in converted and keys[WEIGHTS, array.name][1] in forms]:
        notes.append(f"saved quantised, so that their values are rounded: {format_list(expanded, 12)}")
    if not any(array.item == WEIGHTS for array in loaded):
        raise CheckpointError(
            f"{reader.folder} has none of the model's weights; {'; '.join(notes)}; replace the start of the saved "
            "paths with rename={'old/': 'new/'}"
        )
    return Match({array: keys[str(array.item), array.name] for array in loaded}, fresh, counts, notes, converted)


def _check_model(
    folder: object, saved: Mapping[str, Mapping[str, ArrayRecord]], arrays: Sequence[StateArray], selection: Selection
) -> list[str]:
    """Returns a note for each part of the model that the load passes over."""
    saved_state = {name: record for name, record in saved[STATE].items() if name.startswith(MODEL_STATE)}
    in_weights, in_state = (
        differences(records, {own.name: own.record for own in arrays if own.is_model and own.item == item}, item)
        for item, records in ((WEIGHTS, saved[WEIGHTS]), (STATE, saved_state))
    )
    if (in_weights and selection.strict) or (in_state and not selection.weights_only):
        fix = (
            "give the model the settings it was saved with, or call engine.load with weights_only=True"
            + " and strict=False" * bool(in_weights)
        )
        if any(
            x.item == WEIGHTS and x.name.endswith(REFERENCE_SUFFIX) and x.name not in saved[WEIGHTS] for x in arrays
        ):
            fix = "for a loss with a reference model, export these weights, and start a new run from the export"
        raise CheckpointError(f"{folder} is of another model; {'; '.join(in_weights + in_state)}; {fix}")
    kinds = {"weights that are": in_weights, "model state that is": in_state}
    return [f"{kind} not loaded, {difference}" for kind, found in kinds.items() for difference in found]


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
