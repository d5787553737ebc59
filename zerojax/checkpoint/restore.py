"""Loads a checkpoint into a state of any layout: it matches, reads and verifies, and only then swaps the arrays."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from zerojax.checkpoint.arrays import APPLIED, StateArray
from zerojax.checkpoint.counts import count_names, from_count
from zerojax.checkpoint.differences import match_arrays
from zerojax.checkpoint.forms import saved_forms
from zerojax.checkpoint.manifest import STATE, WEIGHTS
from zerojax.checkpoint.names import Selection
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.params.spec import CUSTOM, ParamSpec, ParamSpecs
from zerojax.sharding.layers import with_layers
from zerojax.sharding.placement import replicated
from zerojax.sharding.transfer import Region, from_regions, local_regions, slices

_log = logging.getLogger("zerojax")


class Restored(NamedTuple):
    arrays: dict[StateArray, jax.Array]
    since: dict[str, int | tuple[int, ...]]  # each `UpdateSpec.since` that the checkpoint decides, by path


def restore(
    reader: CheckpointReader,
    records: Sequence[StateArray],
    present: Callable[[], dict[StateArray, Any]],
    params: ParamSpecs,
    first_values: Callable[[dict[StateArray, jax.Array], list[StateArray]], list[jax.Array]],
    selection: Selection,
) -> Restored:
    """The state in `reader`'s checkpoint. The arrays that it replaces are deleted, unless this raises.

    Args:
        present: gives the present array for each of the `records`, or None. It is called once nothing can fail.
        params: by path.
        first_values: makes the arrays that the checkpoint lacks, from the loaded weights.
    """
    match = match_arrays(reader, [part for array in records for part in array.parts], params, selection)
    request: dict[str, dict[str, Any]] = {WEIGHTS: {}, STATE: {}}
    converted: dict[str, dict[Region, np.ndarray]] = {}
    loaded = [array for array in records if not match.loaded.keys().isdisjoint(array.parts)]
    for array in loaded:
        by_part = array.by_part(local_regions(array.plain().placement), lambda is_first, _: is_first)
        for part in (part for part in array.parts if part in match.loaded):
            item, name = match.loaded[part]
            if part in match.converted:
                converted[name] = _converted(reader, name, params[part.name], by_part[part])
            else:
                request[item][name] = by_part[part]
    for path, name in match.counts.items():
        mesh = params[path].placements.master.sharding.mesh
        request[STATE][name] = local_regions(replicated(reader.manifest.arrays[STATE][name].shape, mesh))
    read = reader.read({item: dict(sorted(named.items())) for item, named in request.items()})
    read[WEIGHTS] |= converted
    since = {}
    if not selection.weights_only:
        counts = {path: next(iter(read[STATE][name].values())) for path, name in match.counts.items()}
        applied = int(read[STATE][APPLIED][()])
        since = {path: from_count(counts.get(path, 0), params[path].update, applied) for path in count_names(params)}

    def place(array: StateArray) -> None:
        """Each old array goes before its successor comes, unless it is a stack of which some layers stay."""
        keys = {index: match.loaded[part] for index, part in enumerate(array.parts) if part in match.loaded}
        values = {i: _adapted(array.parts[i], read[item].pop(name), params) for i, (item, name) in keys.items()}
        rest = arrays[array] if len(values) < len(array.parts) else None
        if rest is None:
            _delete(arrays[array])
        if array.layers:
            arrays[array] = with_layers(values, array.placement, array.dtype, rest)
        else:
            arrays[array] = array.from_plain(from_regions(values[0], array.plain().placement))
        _delete(rest)

    arrays, fresh_parts = present(), set(match.fresh)  # nothing before this has touched the devices
    fresh = [array for array in records if not fresh_parts.isdisjoint(array.parts)]
    for array in fresh:
        _delete(arrays[array])
    for array in (array for array in loaded if array not in fresh):
        place(array)
    if fresh:
        arrays |= zip(fresh, first_values(arrays, fresh), strict=True)
    for array in (array for array in loaded if array in fresh):
        place(array)
    for note in match.notes if reader.hosts.is_leader else ():
        _log.warning("%s", note)
    return Restored(arrays, since)


def _converted(
    reader: CheckpointReader, name: str, param: ParamSpec, regions: Iterable[Region]
) -> dict[Region, np.ndarray]:
    """Regions of a weight in the form that `param` has. Every process reads all of it."""
    saved, form = reader.read_whole(WEIGHTS, name), saved_forms(reader.manifest).get(name)
    logical = form.expand(saved) if form else saved
    if param.quantised:
        return {region: param.quantised.streamed(logical).read(region) for region in regions}
    return {region: logical[slices(region)].astype(param.dtype) for region in regions}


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
