"""Finds which operations of a flat graph make up each run of each layer.

A run reaches from the first use of its layer's weights to the last, and on either side as far as the point where the
fewest elements are live. In a transformer that point has only the residual stream.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zerojax.graph.graph import Graph, Layer, LayerName, Op, Value

_LONGEST_PERIOD = 16  # modules that a block may consist of, if they are numbered apart, as in one flat Linen module
_SLICES = ("slice", "dynamic_slice")


@dataclasses.dataclass(eq=False)
class LayerRun:
    """`zerojax.graph.graph.Layer` describes the first two fields."""

    names: tuple[LayerName, ...]
    repeat: int
    ops: list[Op]
    weights: set[Value] = dataclasses.field(default_factory=set)  # the inputs that are its layers' alone


class _Visit(NamedTuple):
    """Consecutive uses of one layer's weights, by their positions among the anchored operations."""

    layer: LayerName
    first: int
    last: int
    weights: frozenset[Value]

    @property
    def label(self) -> Hashable:
        return self.layer.family, *sorted(value.shape for value in self.weights)

    def is_akin_to(self, other: "_Visit") -> bool:
        """Whether they are whole blocks of one family that have a matrix's shape in common, whatever else differs."""
        own, others = ([value.shape for value in visit.weights if value.ndim > 1] for visit in (self, other))
        are_blocks = max(len(own), len(others)) > 1
        return are_blocks and self.layer.family == other.layer.family and not set(own).isdisjoint(others)


class _Block(NamedTuple):
    repeat: int
    visits: Sequence[_Visit]


def find_runs(graph: Graph, owners: Mapping[Value, LayerName], *, joins_blocks: bool = True) -> list[LayerRun]:
    """The runs in order, or none unless there are at least two.

    Args:
        owners: the layer of each layer's weight.
        joins_blocks: whether blocks that differ in turn, as with adapters on every other one, make one run together.
            A scan needs that, and stages can share out more layers without it.
    """
    anchored, layer_of = _anchored(graph), _with_derived_weights(graph, owners)
    reads = [
        (position, value)
        for position, op in enumerate(anchored)
        for value in op.inputs
        if value.sources and value.size > 1  # a scalar made of weights is a penalty or a gain, and needs no gather
    ]
    shared = _shared_weights(_find_visits(reads, layer_of))
    layer_of = {value: layer for value, layer in layer_of.items() if (layer, value.sources) not in shared}
    visits = _find_visits(reads, layer_of)
    if len(visits) < 2:
        return []
    cuts = _Cuts(anchored, _live_elements(anchored), [position for position, _ in reads])
    runs, series = [], _blocks(visits, joins_blocks)
    limits = [*(blocks[0].visits[0].first for blocks in series[1:]), len(anchored)]
    for blocks, limit in zip(series, limits, strict=True):
        bounds = cuts.around([(block.visits[0].first, block.visits[-1].last) for block in blocks], limit)
        for block, (begin, end) in zip(blocks, itertools.pairwise(bounds), strict=True):
            runs.append(LayerRun(tuple(visit.layer for visit in block.visits), block.repeat, anchored[begin:end]))
    _complete(runs, graph, set(anchored), layer_of)
    for run in runs:
        run.weights = {value for op in run.ops for value in op.inputs if layer_of.get(value) in run.names}
    return runs


def span(layers: list[Layer]) -> str:
    return f"{len(layers)} from {layers[0].label} to {layers[-1].label}" if len(layers) > 1 else layers[0].label


def _anchored(graph: Graph) -> list[Op]:
    """The operations that keep their places in the loss's order. Others can run wherever their results are needed."""
    found: dict[Op | None, None] = {}
    for op in graph.ops:
        flows = any(x.uses_batch or (x.uses_weights and x.uses_state) for x in op.outputs)
        if flows or op.effects or any(value.producer in found for value in op.inputs):
            found[op] = None
    return list(filter(None, found))


def _with_derived_weights(graph: Graph, owners: Mapping[Value, LayerName]) -> dict[Value, LayerName]:
    """Adds the values that are made of one layer's weights, and of no other layer's."""
    layers = {value: {layer} for value, layer in owners.items()}
    for op in graph.ops:
        for value in (value for value in op.outputs if value.sources and value not in owners):
            layers[value] = set().union(*(layers.get(each, ()) for each in op.inputs))
    return {value: min(names) for value, names in layers.items() if len(names) == 1}


def _find_visits(reads: list[tuple[int, Value]], layer_of: Mapping[Value, LayerName]) -> list[_Visit]:
    """From the weights that the anchored operations read, with their positions."""
    in_layers = []
    for position, group in itertools.groupby(reads, key=lambda read: read[0]):
        weights = [(layer_of[value], value) for _, value in group if value in layer_of]
        if len({layer for layer, _ in weights}) == 1:
            in_layers += [(layer, position, value) for layer, value in weights]
    visits = []
    for layer, of_layer in itertools.groupby(in_layers, key=lambda read: read[0]):
        _, positions, values = zip(*of_layer, strict=True)
        visits.append(_Visit(layer, positions[0], positions[-1], frozenset(values)))
    return visits


def _shared_weights(visits: list[_Visit]) -> set[tuple[LayerName, frozenset[str]]]:
    """The weights that are read more often than the rest of their layer, such as a position bias kept in the first."""
    counts = collections.Counter((visit.layer, x) for visit in visits for x in {y.sources for y in visit.weights})
    fewest = {layer: count for (layer, _), count in counts.most_common()}
    return {(layer, sources) for (layer, sources), count in counts.items() if count > fewest[layer]}


def _blocks(visits: Sequence[_Visit], joins_blocks: bool) -> list[list[_Block]]:
    """Divides the visits into blocks, and those into series that are alike or akin, and so are cut in the same way."""
    series: list[list[_Block]] = []
    start = 0
    for repeat, (period, count) in enumerate(_repeats(visits, joins_blocks)):
        last = series[-1][-1].visits if series else ()
        if not (len(last) == period == 1 and visits[start].is_akin_to(last[0])):
            series.append([])
        series[-1] += [_Block(repeat, visits[i : i + period]) for i in range(start, start + period * count, period)]
        start += period * count
    return series


def _repeats(visits: Sequence[_Visit], joins_blocks: bool) -> list[tuple[int, int]]:
    """Covers `visits` with `(period, count)`s, taking at each point the repetition that reaches furthest."""
    found, start, labels = [], 0, [visit.label for visit in visits]
    while start < len(labels):
        options = [(1, 1)]
        for period in range(1, _LONGEST_PERIOD + 1):
            end = start + period
            while end < len(labels) and labels[end] == labels[end - period]:
                end += 1
            others = [visit for visit in visits[start : start + period] if visit.label != labels[start]]
            stay_apart = not joins_blocks and others and all(map(visits[start].is_akin_to, others))
            if (count := (end - start) // period) > 1 and not stay_apart:
                options.append((period, count))
        found.append(max(options, key=lambda option: option[0] * option[1]))
        start += found[-1][0] * found[-1][1]
    return found


def _live_elements(anchored: list[Op]) -> np.ndarray:
    """For each position, the elements that are made before it and read at or after it."""
    position = {op: index for index, op in enumerate(anchored)}
    changes = np.zeros(len(anchored) + 2, np.int64)
    for op, made in position.items():
        for value in op.outputs:
            last = (
                len(anchored)
                if value.is_output
                else max((position.get(x, made) for x in value.consumers), default=made)
            )
            changes[made + 1] += value.size
            changes[last + 1] -= value.size
    return changes.cumsum()


@dataclasses.dataclass
class _Cuts:
    anchored: list[Op]
    live: np.ndarray
    weight_reads: list[int]
    taken: int = 0  # where the last run ended

    def around(self, spans: list[tuple[int, int]], limit: int) -> list[int]:
        """The bounds of consecutive runs that hold these first and last uses of weights, and end by `limit`."""
        inner = [self._narrowest(last + 1, first) for (_, last), (first, _) in itertools.pairwise(spans)]
        (first, _), (_, last) = spans[0], spans[-1]
        earliest = max([self.taken, *(read + 1 for read in self.weight_reads if read < first)])
        latest = min([len(self.anchored), *(read for read in self.weight_reads if read > last)])
        begin, end = self._narrowest(earliest, first), self._narrowest(last + 1, latest)
        if inner:  # the ends are cut like their neighbours, if they have the same operations there
            lead, tail = self._names(inner[0], spans[1][0]), self._names(spans[-2][1] + 1, inner[-1])
            if first - len(lead) >= self.taken and self._names(first - len(lead), first) == lead:
                begin = first - len(lead)
            if last + 1 + len(tail) <= limit and self._names(last + 1, last + 1 + len(tail)) == tail:
                end = last + 1 + len(tail)
            elif (as_narrow := np.flatnonzero(self.live[last + 1 : end] <= self.live[inner[-1]])).size:
                end = last + 1 + int(as_narrow[0])  # the narrowest point of all may be the loss itself
        self.taken = end
        return [begin, *inner, end]

    def _narrowest(self, earliest: int, latest: int) -> int:
        return latest - int(self.live[earliest : latest + 1][::-1].argmin())

    def _names(self, begin: int, end: int) -> list[str]:
        return [op.name for op in self.anchored[begin:end]]


def _complete(runs: list[LayerRun], graph: Graph, anchored: set[Op], layer_of: Mapping[Value, LayerName]) -> None:
    """Gives each run the operations that only it needs, such as its dropout masks.

    It also takes away those that use no weight and are needed elsewhere too, such as a mask that it makes first.
    """
    owner: dict[Op, LayerRun | None] = {op: run for run in runs for op in run.ops}
    for op in reversed(graph.ops):
        readers = {owner.get(reader) for value in op.outputs for reader in value.consumers}
        is_private = len(readers) == 1 and not any(value.is_output for value in op.outputs)
        if op not in anchored:
            # A run that took its own slice of something shared, as in `keys[i]`, would differ from the other runs.
            is_a_slice = op.name == "unstack" or (op.name in _SLICES and len(op.inputs[0].consumers) > 1)
            home = readers.pop() if is_private else None
            owner[op] = None if home and is_a_slice and layer_of.get(op.inputs[0]) not in home.names else home
        elif not (op.effects or op.outputs[0].uses_weights or (is_private and owner.get(op) in readers)):
            owner[op] = None
    for run in runs:
        run.ops = []
    for op in graph.ops:
        if home := owner.get(op):
            home.ops.append(op)
