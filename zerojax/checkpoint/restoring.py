"""Loads a checkpoint into a state of any layout: it matches, reads and verifies, and only then swaps the arrays."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from zerojax.checkpoint.arrays import APPLIED, StateArray
from zerojax.checkpoint.counts import count_names, from_count
from zerojax.checkpoint.manifest import STATE, WEIGHTS
from zerojax.checkpoint.matching import match_arrays
from zerojax.checkpoint.naming import Selection
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.params.spec import CUSTOM, ParamSpecs
from zerojax.sharding.placement import replicated
from zerojax.sharding.transfer import Region, from_regions, local_regions, slices

_log = logging.getLogger("zerojax")


class Restored(NamedTuple):
    arrays: dict[StateArray, jax.Array]
    since: dict[str, int | tuple[int, ...]]  # each `UpdateSpec.since` that the checkpoint decides, by path


def restore(
    reader: CheckpointReader,
    arrays: Mapping[StateArray, Any],
    params: ParamSpecs,
    first_values: Callable[[dict[StateArray, jax.Array], list[StateArray]], list[jax.Array]],
    selection: Selection,
) -> Restored:
    """The state in `reader`'s checkpoint. Those of `arrays` that it replaces are deleted, unless this raises.

    Args:
        arrays: the present state, with None for an array that does not exist yet.
        first_values: makes the arrays that the checkpoint lacks, from the loaded weights.
    """
    match, arrays = match_arrays(reader, list(arrays), params, selection), dict(arrays)
    request: dict[str, dict[str, Any]] = {WEIGHTS: {}, STATE: {}}
    for array, (item, name) in match.loaded.items():
        request[item][name] = local_regions(array.plain().placement)
    for path, name in match.counts.items():
        mesh = params[path].placements.master.sharding.mesh
        request[STATE][name] = local_regions(replicated(reader.manifest.arrays[STATE][name].shape, mesh))
    read = reader.read(request)
    since = {}
    if not selection.weights_only:
        counts = {path: next(iter(read[STATE][name].values())) for path, name in match.counts.items()}
        applied = int(read[STATE][APPLIED][()])
        since = {path: from_count(counts.get(path, 0), params[path].update, applied) for path in count_names(params)}

    # Nothing above has touched the devices. Each old array now goes before its successor comes.
    for array in match.fresh:
        _delete(arrays[array])
    for array, (item, name) in match.loaded.items():
        _delete(arrays[array])
        values = _adapted(array, read[item].pop(name), params)
        arrays[array] = array.from_plain(from_regions(values, array.plain().placement))
        del values  # frees this array's host memory before the next one is placed
    if match.fresh:
        arrays |= zip(match.fresh, first_values(arrays, match.fresh), strict=True)
    for note in match.notes if reader.hosts.is_leader else ():
        _log.warning("%s", note)
    return Restored(arrays, since)


def _delete(value: jax.Array | None) -> None:
    if value is not None:
        value.delete()


def _adapted(array: StateArray, values: dict[Region, np.ndarray], params: ParamSpecs) -> Callable[[Region], np.ndarray]:
    """What each region of an array is to hold, from the `values` that were read."""
    if array.item == WEIGHTS:
        return lambda region: values[region].astype(array.dtype, copy=False)
    update = params[array.owner].update if array.owner else None
    if update is None or update.group == CUSTOM or update.scales.all():
        return values.__getitem__
    # The moments of frozen layers are zeroed, so that those layers start afresh if they are trained later.
    is_trained = np.broadcast_to(update.scales != 0, update.shape)
    return lambda region: np.where(is_trained[slices(region)], values[region], np.float32(0))
