"""Loads a checkpoint into an engine of any layout: match, read and verify, and only then swap."""

import logging
from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import numpy as np

from zerojax.checkpoint.manifest import STATE, WEIGHTS, ArrayRecord, Manifest, differences
from zerojax.checkpoint.reader import Reader
from zerojax.engine import changes
from zerojax.engine.adapters import ModelArrays
from zerojax.engine.naming import Name, names
from zerojax.engine.program import Program
from zerojax.engine.state import State
from zerojax.errors import CheckpointError, some
from zerojax.sharding.placement import Placement, replicated
from zerojax.sharding.transfer import Region, from_regions, local_regions, slices

_log = logging.getLogger("zerojax")


def restore(program: Program, state: State, reader: Reader, *, weights_only: bool) -> tuple[Program, State]:
    """The state in `reader`'s checkpoint, and the program for it. `state` is deleted, unless this raises."""
    manifest, treatments, structure = reader.manifest, program.plan.treatments, jax.tree.structure(state)
    leaves = dict(zip(names(program), jax.tree.leaves(state), strict=True))
    placements: dict[Name, Placement] = dict(zip(leaves, jax.tree.leaves(program.placements), strict=True))
    records = {name: ArrayRecord(shape=placements[name].shape, dtype=leaf.dtype.name) for name, leaf in leaves.items()}
    notes = _check_model(reader, records, weights_only)
    considered = [name for name in leaves if name.item and (name.is_model or not weights_only)]
    loaded = [name for name in considered if _is_saved(name, records[name], manifest, program)]
    missing = set() if weights_only else set(considered) - set(loaded)
    is_fresh = [not name.item or name in missing for name in leaves]
    fresh = list(compress(leaves, is_fresh))
    if not weights_only:
        notes += changes.describe(manifest.training, treatments) or _unexplained(fresh, loaded, manifest)
    if rounded := [
        name.name
        for name in loaded
        if name.item == WEIGHTS and manifest.arrays[WEIGHTS][name.name].dtype == "float32" != records[name].dtype
    ]:
        notes.append(f"rounded to precision.frozen {program.plan.config.precision.frozen}: {some(rounded, 12)}")

    request: dict[str, dict[str, Any]] = {WEIGHTS: {}, STATE: {}}
    for name in loaded:
        as_saved = replicated(manifest.arrays[name.item][name.name].shape, program.plan.mesh)
        request[name.item][name.name] = local_regions(as_saved if _is_count(name) else placements[name])
    read = reader.read(request)
    values = {name: _adapted(name, read[name.item].pop(name.name), program) for name in loaded}

    # Unfreezing some layers can leave a leaf with a count for each, though it has one rate.
    shapes = {name: values[name](()).shape for name in loaded if _is_count(name)}
    if any(shape != records[name].shape for name, shape in shapes.items()):
        logical = [jax.ShapeDtypeStruct(shapes.get(name, records[name].shape), leaves[name].dtype) for name in leaves]
        program = program.for_state(jax.tree.unflatten(structure, logical))
        placements = dict(zip(leaves, jax.tree.leaves(program.placements), strict=True))

    # Nothing above has touched the devices. Each old array now goes before its successor comes.
    for name in fresh:
        leaves[name].delete()
    for name in loaded:
        leaves[name].delete()
        leaves[name] = from_regions(values.pop(name), placements[name])
    if fresh:
        partial = jax.tree.unflatten(structure, leaves.values())
        made = program.first_arrays(
            ModelArrays(partial.params, partial.model), lambda state: list(compress(jax.tree.leaves(state), is_fresh))
        )
        leaves |= zip(fresh, made, strict=True)
    for note in notes if reader.hosts.is_leader else ():
        _log.warning("%s", note)
    return program, jax.tree.unflatten(structure, leaves.values())


def _check_model(reader: Reader, records: dict[Name, ArrayRecord], weights_only: bool) -> list[str]:
    """Raises unless the checkpoint is of this model. Returns what a load of weights alone passes over."""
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


def _is_count(name: Name) -> bool:
    return name.owner is not None and name.name.endswith("/count")


def _is_saved(name: Name, record: ArrayRecord, manifest: Manifest, program: Program) -> bool:
    saved = manifest.arrays[name.item].get(name.name)
    if name.owner is not None and manifest.training[name.owner].group != program.plan.treatments[name.owner].group:
        return False
    return saved is not None and (_is_count(name) or name.item == WEIGHTS or str(saved) == str(record))


def _unexplained(fresh: list[Name], loaded: list[Name], manifest: Manifest) -> list[str]:
    """With the same groups, state differs only if the optimizer's own form does, as when SGD gains momentum."""
    kinds = {
        "is not in the checkpoint and starts afresh": [name.name for name in fresh if name.item],
        "is not used and is dropped": sorted(manifest.arrays[STATE].keys() - {name.name for name in loaded}),
    }
    return [f"optimizer state that {kind}: {some(arrays)}" for kind, arrays in kinds.items() if arrays]


def _adapted(name: Name, values: dict[Region, np.ndarray], program: Program) -> Callable[[Region], np.ndarray]:
    """What each region of an array is to hold, from the `values` that were read. A count was read whole."""
    if name.item == WEIGHTS:
        return lambda region: values[region].astype(program.plan.master_dtypes[name.name], copy=False)
    if name.owner is None:
        return values.__getitem__
    treatment = program.plan.treatments[name.owner]
    if _is_count(name):
        count = changes.count_by_layer(next(iter(values.values())), treatment)
        return lambda region: count[slices(region)]
    return lambda region: changes.without_frozen_layers(values[region], region, treatment)
