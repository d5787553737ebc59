"""Takes the state to host memory, and describes it in a manifest."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from zerojax.checkpoint.arrays import APPLIED, StateArray, training
from zerojax.checkpoint.counts import count_names, to_count
from zerojax.checkpoint.manifest import STATE, WEIGHTS, ArrayRecord, Manifest
from zerojax.checkpoint.shards import Pieces
from zerojax.errors import CheckpointError
from zerojax.params.spec import ParamSpecs
from zerojax.sharding.placement import replicated
from zerojax.sharding.transfer import local_regions, to_regions


def check_keep(keep: int | None) -> None:
    if keep is not None and (not isinstance(keep, int) or keep < 1):
        raise CheckpointError(f"keep should be 1 or more, or None to keep every checkpoint; got {keep!r}")


def snapshot(
    arrays: Mapping[StateArray, jax.Array],
    params: ParamSpecs,
    mesh: Mesh,
    attachments: Mapping[str, bytes],
    *,
    written: Mapping[str, ArrayRecord],
    extra: Any,
    **fields: Any,
) -> tuple[Manifest, dict[str, dict[str, Pieces]]]:
    """Returns once the next step may overwrite `arrays`.

    Weights that are `written` already stay on the devices. The other keywords are fields of the manifest.
    """
    try:
        extra = json.loads(json.dumps(extra, default=_as_number))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"extra should be made of dicts, lists, strings and numbers: {error}") from None
    for name, contents in attachments.items():
        if not isinstance(name, str) or {"", ".", ".."} & set(name.split("/")) or not isinstance(contents, bytes):
            raise CheckpointError(f"attachments should map relative file names to bytes, and {name!r} does not")
    applied = next(int(value) for array, value in arrays.items() if (array.item, array.name) == (STATE, APPLIED))
    plain = {array.plain(): array.to_plain(value) for array, value in arrays.items() if array.item}
    plain = {x: value for x, value in plain.items() if x.item != WEIGHTS or any(y.name not in written for y in x.parts)}
    items = _on_the_host(plain, params, mesh, applied)
    items[WEIGHTS] = {name: pieces for name, pieces in items[WEIGHTS].items() if name not in written}
    manifest = Manifest(
        applied_updates=applied,
        attachments={name: hashlib.sha256(contents).hexdigest() for name, contents in attachments.items()},
        extra=extra,
        arrays={
            item: {
                name: ArrayRecord(shape=x.shape, dtype=x.dtype.name, shard=x.shard_shape) for name, x in named.items()
            }
            | dict(written if item == WEIGHTS else {})
            for item, named in items.items()
        },
        training={path: training(param.update) for path, param in params.items()},
        **fields,
    )
    return manifest, items


def _on_the_host(
    arrays: Mapping[StateArray, jax.Array], params: ParamSpecs, mesh: Mesh, applied: int
) -> dict[str, dict[str, Pieces]]:
    """The pieces that this process writes, by item and name."""
    items: dict[str, dict[str, Pieces]] = {WEIGHTS: {}, STATE: {}}
    regions = to_regions(list(arrays.values()), [array.placement for array in arrays])
    for (array, value), pieces in zip(arrays.items(), regions, strict=True):
        filled = {region: piece for region, piece in pieces.items() if piece.size}
        shard_shape = value.sharding.shard_shape(value.shape)
        for part, values in array.by_part(filled, lambda piece, index: piece[index, ...]).items():
            shape = part.placement.shape
            items[str(part.item)][part.name] = Pieces(shape, part.dtype, shard_shape[value.ndim - len(shape) :], values)
    for path, name in count_names(params).items():
        count = to_count(params[path].update, applied)
        own = {region: count for region, is_first in local_regions(replicated(count.shape, mesh)).items() if is_first}
        items[STATE][name] = Pieces(count.shape, count.dtype, count.shape, own)
    return items


def _as_number(value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic) or value.ndim:
        raise TypeError(f"it has a {type(value).__name__}")
    return value.item()
