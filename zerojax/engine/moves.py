"""Takes the state's arrays to other placements, and into and out of stacks, one array at a time."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from zerojax.checkpoint.arrays import StateArray
from zerojax.sharding.layers import stack_layers, take_layer
from zerojax.sharding.transfer import move


def rearranged(arrays: Mapping[StateArray, jax.Array], wanted: Iterable[StateArray]) -> dict[StateArray, Any]:
    """The `wanted` arrays, with None for those that `arrays` lack. Those copied or not wanted are deleted."""
    wanted = list(wanted)
    shapes = {part: part.placement.shape for array in wanted for part in array.parts}
    reshaped = [x for x in arrays if any(shapes.get(y, y.placement.shape) != y.placement.shape for y in x.parts)]
    for array in reshaped:  # as an adapter is, if the loss shows another matrix than was guessed
        arrays[array].delete()
    arrays = {array: value for array, value in arrays.items() if array not in reshaped}
    records = {array: array for array in arrays}
    homes = {part: (array, index) for array in arrays for index, part in enumerate(array.parts)}
    regrouped = [array for array in wanted if array not in arrays and all(part in homes for part in array.parts)]
    readers = collections.Counter(homes[part][0] for array in regrouped for part in array.parts)

    def assemble(array: StateArray) -> jax.Array:
        sources = [homes[part] for part in array.parts]
        layers = [take_layer(arrays[x], x.placement, i) if x.layers else arrays[x] for x, i in sources]
        placements = tuple(x.placement.layer() if x.layers else x.placement for x, _ in sources)
        target = array.placement
        new = stack_layers(layers, placements, target) if array.layers else move(layers[0], placements[0], target)
        jax.block_until_ready(new)
        for source, _ in sources:
            readers[source] -= 1
            if not readers[source]:
                arrays[source].delete()
        return new

    for array in arrays.keys() - readers.keys() - set(wanted):
        arrays[array].delete()
    moved = {x: move(arrays[x], records[x].placement, x.placement) for x in wanted if x in arrays}
    moved |= {array: assemble(array) for array in regrouped}
    return {array: moved.get(array) for array in wanted}
