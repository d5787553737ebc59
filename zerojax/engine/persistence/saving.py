"""Takes the state to host memory and hands it to the checkpoint writer."""

import concurrent.futures
import json
from typing import Any

import jax
import numpy as np

from zerojax.checkpoint import writer
from zerojax.checkpoint.directory import PathLike
from zerojax.checkpoint.manifest import STATE, WEIGHTS, ArrayRecord, Manifest
from zerojax.checkpoint.pieces import Pieces
from zerojax.engine.persistence.counts import count_names, to_count
from zerojax.engine.persistence.naming import names, training
from zerojax.engine.program import Program
from zerojax.engine.state import State
from zerojax.errors import CheckpointError
from zerojax.hosts import Hosts
from zerojax.sharding.placement import replicated
from zerojax.sharding.transfer import local_regions, to_regions


def save(
    program: Program,
    state: State,
    rows_seen: int,
    directory: PathLike,
    *,
    keep: int | None,
    extra: Any,
    overwrite: bool,
) -> concurrent.futures.Future[None]:
    """Returns once the next step may overwrite `state`."""
    plan = program.plan
    if keep is None and "keep" in plan.config.checkpoint.model_fields_set:
        keep = plan.config.checkpoint.keep
    if keep is not None and (not isinstance(keep, int) or keep < 1):
        raise CheckpointError(f"keep should be 1 or more, or None to keep every checkpoint; got {keep!r}")
    try:
        extra = json.loads(json.dumps(extra, default=_as_number))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"extra should be made of dicts, lists, strings and numbers: {error}") from None

    everything = zip(names(program), jax.tree.leaves(state), jax.tree.leaves(program.placements), strict=True)
    saved, arrays, placements = map(list, zip(*(entry for entry in everything if entry[0].item), strict=True))
    items: dict[str, dict[str, Pieces]] = {WEIGHTS: {}, STATE: {}}
    for name, array, placement, values in zip(saved, arrays, placements, to_regions(arrays, placements), strict=True):
        filled = {region: piece for region, piece in values.items() if piece.size}
        items[name.item][name.name] = Pieces(
            placement.shape, array.dtype, array.sharding.shard_shape(array.shape), filled
        )
    for path, key in count_names(plan.treatments).items():
        count = to_count(plan.treatments[path], int(state.optimizer.applied))
        own = {region: count for region, first in local_regions(replicated(count.shape, plan.mesh)).items() if first}
        items[STATE][key] = Pieces(count.shape, count.dtype, count.shape, own)
    manifest = Manifest(
        step=int(state.step),
        rows_seen=rows_seen,
        config=plan.config.model_dump(mode="json"),
        extra=extra,
        arrays={
            item: {name: ArrayRecord(shape=pieces.shape, dtype=pieces.dtype.name) for name, pieces in named.items()}
            for item, named in items.items()
        },
        training={path: training(treatment) for path, treatment in plan.treatments.items()},
    )
    seconds = plan.config.checkpoint.timeout_seconds
    return writer.save(directory, manifest, items, Hosts.of(plan.mesh), keep=keep, overwrite=overwrite, seconds=seconds)


def _as_number(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic) or value.ndim:
        raise TypeError(f"it has a {type(value).__name__}")
    return value.item()
