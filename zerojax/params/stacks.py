"""The like parameters of a list of layers are stored as one array, so that a step's size does not grow with its depth.

Only the engine's state and its step know of these stacks. Rules, copies and checkpoints have the model's own paths.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Hashable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from zerojax.graph.graph import LayerName
from zerojax.params.spec import Matrix, ParamInfo, ParamSpec, ParamSpecs, UpdateSpec, as_tuples
from zerojax.params.trees import Arrays
from zerojax.sharding.axes import Dim


def group_like(params: ParamSpecs, layer_of: Mapping[str, LayerName], fewest: int) -> dict[str, list[ParamSpec]]:
    """The members of each stack in the order of their layers, by a name such as `h/*/up`. None has under `fewest`."""
    by_pattern: dict[str, dict[Hashable, list[ParamSpec]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    numbers = {path: [*map(int, re.findall(r"\d+", layer.name))] for path, layer in layer_of.items()}
    for path in sorted(layer_of, key=numbers.__getitem__):
        param, (name, family) = params[path], layer_of[path]
        if math.prod(param.shape) and Dim.LAYERS not in param.dims:
            update = dataclasses.replace(param.update, lr_scale=np.shape(param.update.lr_scale), since=0)
            by_pattern[family + path.removeprefix(name)][
                update, param.logical.dims, param.split_by, param.quantised
            ].append(param)
    return {
        pattern if len(kinds) == 1 else f"{members[0].name} to {members[-1].name}": members
        for pattern, kinds in by_pattern.items()
        for members in kinds.values()
        if len(members) >= fewest
    }


def stacked(name: str, members: Sequence[ParamSpec]) -> tuple[ParamInfo, UpdateSpec]:
    """The stack's record, and the update that does to each of its layers what that member's own would."""
    first, updates = members[0].logical, [member.update for member in members]
    shape, matrix = (len(members), *first.shape), updates[0].matrix
    update = dataclasses.replace(
        updates[0],
        shape=shape,
        lr_scale=tuple(each.lr_scale for each in updates) if updates[0].trainable else 0.0,
        matrix=matrix and Matrix(*(tuple(dim + 1 for dim in side) for side in matrix)),
    )
    if any(each.since != updates[0].since or np.ndim(each.since) for each in updates):
        by_layer = np.broadcast_arrays(*(np.asarray(each.since).T for each in updates))
        update = dataclasses.replace(update, since=tuple(as_tuples(each.T) for each in by_layer))
    paths = tuple(member.name for member in members)
    dims = (Dim.LAYERS, *first.dims)
    return dataclasses.replace(first, paths=(name,), shape=shape, dims=dims, form="unknown", members=paths), update


def unstacked(stored: Arrays, params: ParamSpecs) -> Arrays:
    """Arrays that have the names and the first dims of stored parameters, by the model's own paths.

    Those that are quantised are expanded, to float32.
    """
    by_path: Arrays = {}
    for name, array in stored.items():
        members, form = params[name].members, params[name].quantised
        array = form.expand(array) if form else array
        by_path |= dict(zip(members, jnp.unstack(array), strict=True)) if members else {name: array}
    return by_path
