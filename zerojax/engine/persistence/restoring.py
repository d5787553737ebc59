"""Loads a checkpoint into an engine of any layout: match, read and verify, and only then swap."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from zerojax.checkpoint.manifest import STATE, WEIGHTS, ArrayRecord
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.engine.adapters import ModelArrays
from zerojax.engine.persistence.counts import count_names, from_count
from zerojax.engine.persistence.matching import match_arrays
from zerojax.engine.persistence.naming import APPLIED, Name, names
from zerojax.engine.program import Program
from zerojax.engine.state import State
from zerojax.sharding.placement import Placement, replicated
from zerojax.sharding.transfer import Region, from_regions, local_regions

_log = logging.getLogger("zerojax")


def restore(program: Program, state: State, reader: CheckpointReader, *, weights_only: bool) -> tuple[Program, State]:
    """The state in `reader`'s checkpoint, and the program for it. `state` is deleted, unless this raises."""
    manifest, structure = reader.manifest, jax.tree.structure(state)
    leaves = dict(zip(names(program), jax.tree.leaves(state), strict=True))
    placements: dict[Name, Placement] = dict(zip(leaves, jax.tree.leaves(program.placements), strict=True))
    records = {name: ArrayRecord(shape=placements[name].shape, dtype=leaf.dtype.name) for name, leaf in leaves.items()}
    match = match_arrays(reader, records, program.plan, weights_only)

    request: dict[str, dict[str, Any]] = {WEIGHTS: {}, STATE: {}}
    for name in match.loaded:
        request[name.item][name.name] = local_regions(placements[name])
    for key in match.counts.values():
        request[STATE][key] = local_regions(replicated(manifest.arrays[STATE][key].shape, program.plan.mesh))
    read = reader.read(request)
    if not weights_only:
        program = _with_counts(program, match.counts, read[STATE])

    # Nothing above has touched the devices. Each old array now goes before its successor comes.
    for name in match.fresh:
        leaves[name].delete()
    for name in match.loaded:
        leaves[name].delete()
        leaves[name] = from_regions(_adapted(name, read[name.item].pop(name.name), program), placements[name])
    if match.fresh:
        partial = jax.tree.unflatten(structure, leaves.values())

        def pick(state: State) -> list[Any]:
            return list(map(dict(zip(leaves, jax.tree.leaves(state), strict=True)).get, match.fresh))

        leaves |= zip(match.fresh, program.first_arrays(ModelArrays(partial.params, partial.model), pick), strict=True)
    for note in match.notes if reader.hosts.is_leader else ():
        _log.warning("%s", note)
    return program, jax.tree.unflatten(structure, leaves.values())


def _with_counts(program: Program, counts: Mapping[str, str], read: Mapping[str, Any]) -> Program:
    """The counts are constants of the step, so it compiles again only if some now lag the clock by another amount."""
    treatments, applied = program.plan.treatments, int(read[APPLIED][()])
    saved = {path: next(iter(read[key].values())) for path, key in counts.items()}
    since = {path: from_count(saved.get(path, 0), treatments[path], applied) for path in count_names(treatments)}
    if all(treatments[path].since == value for path, value in since.items()):
        return program
    return program.following(program.plan.trained_since(since))


def _adapted(name: Name, values: dict[Region, np.ndarray], program: Program) -> Callable[[Region], np.ndarray]:
    """What each region of an array is to hold, from the `values` that were read."""
    if name.item == WEIGHTS:
        return lambda region: values[region].astype(program.plan.master_dtypes[name.name], copy=False)
    if name.owner is None:
        return values.__getitem__
    scales = program.plan.treatments[name.owner].scales
    if scales.all():
        return values.__getitem__
    # Zeros in the moments of frozen layers are what lets those start afresh later.
    return lambda region: np.where(scales[slice(*region[0])] != 0, values[region], np.float32(0))
