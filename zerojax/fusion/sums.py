"""Extends a region to the one sum over all positions through which its gradient comes back, if there is one.

That gradient is then known up to a factor as soon as a tile has been computed, so no tile needs computing twice.
"""

import dataclasses

from zerojax.fusion.regions import Region, downstream, read_outside
from zerojax.graph.graph import Graph, Value
from zerojax.graph.moves import move
from zerojax.graph.rows import Digit


def up_to_its_sum(region: Region, graph: Graph) -> Region | None:
    """`graph` is that of a whole loss. `Tiles` still has to confirm that what is added treats each position alone."""
    longs = _long_axes(region, graph)
    differentiated = _upstream(graph.outputs.sums.total, graph, by_gradients=True)
    ends = [value for value, axis in longs.items() if axis is None and value in differentiated]
    if len(ends) != 1 or (total := ends[0]).shape or not total.producer or total.producer.name != "reduce_sum":
        return None
    later = downstream(region.inner, graph.ops)
    if any(op.effects and not later.isdisjoint(op.inputs) for op in graph.ops):  # a mutable array may carry gradients
        return None
    added = later.intersection(_upstream(total, graph, by_gradients=False)) - region.inner
    largest = max(value.size for value in region.reduced)
    if any(not longs.get(value) or value.size > largest for value in added - {total}):
        return None
    reduced = region.reduced | {value: axis for value, axis in longs.items() if value in added}
    extended = dataclasses.replace(region, reduced=reduced, inner=region.inner | added, total=total)
    read = read_outside(extended, graph)
    return dataclasses.replace(extended, exits=[value for value in reduced if value in read])


def _long_axes(region: Region, graph: Graph) -> dict[Value, Digit | None]:
    """Follows the long axis on from the region's small values. It gives None for each value in which that ends."""
    longs = dict(region.reduced)
    for op in graph.ops:
        read = [(position, axis) for position, value in enumerate(op.inputs) if (axis := longs.get(value))]
        for out in op.outputs if read and region.inner.isdisjoint(op.outputs) else ():
            first, *others = {new for position, axis in read for new in move(op, position, (axis,), out)}
            longs[out] = first if isinstance(first, Digit) and not others else None
    return longs


def _upstream(value: Value, graph: Graph, *, by_gradients: bool) -> set[Value]:
    found = {value}
    for op in reversed(graph.ops):
        if not found.isdisjoint(op.outputs) and not (by_gradients and op.name == "stop_gradient"):
            found.update(x for x in op.inputs if x.is_inexact or not by_gradients)
    return found
