"""Cuts a loss's graph into pieces, each of which is one run of one layer.

A piece reaches from the first use of its layer's weights to the last, and on either side as far as the point where the
fewest elements are live. In a transformer that point has only the residual stream.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from zerojax.tracing.graph import Evaluator, Graph, Op, Source, Value
from zerojax.tracing.paths import Layer, LayerPaths
from zerojax.tracing.signatures import are_equal_constants, op_signature

_LONGEST_PERIOD = 16  # modules that a block may consist of, if they are numbered apart, as in one flat Linen module
_SLICES = ("index", "slice", "dynamic_slice")


@dataclasses.dataclass(eq=False)
class Piece:
    layers: tuple[Layer, ...]  # several if a block's modules are numbered apart
    repeat: int  # consecutive pieces whose weights have the same shapes share this number
    ops: list[Op]
    results: list[Value] = dataclasses.field(default_factory=list)  # what it makes that is read outside it
    weights: list[Value] = dataclasses.field(default_factory=list)  # the inputs that are its layers' alone

    @property
    def name(self) -> str:
        return " + ".join(layer.name for layer in self.layers)

    @functools.cached_property
    def made(self) -> dict[Value, int]:
        """Everything that it makes, with its position. Pieces of equal signature agree on those positions."""
        return {value: index for index, value in enumerate(value for op in self.ops for value in op.outputs)}

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return list(dict.fromkeys(value for op in self.ops for value in op.inputs if value not in self.made))

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for pieces that are the same function of their inputs. Constants count as inputs."""
        numbers = self.made | {value: -1 - index for index, value in enumerate(self.inputs)}
        kinds = tuple((value.aval.shape, value.aval.dtype, bool(value.sources)) for value in self.inputs)
        return kinds, tuple((op_signature(op), *map(numbers.get, op.inputs)) for op in self.ops)

    def run(self, evaluator: Evaluator, positions: Sequence[int]) -> list[jax.Array]:
        """What it makes at `positions`. `evaluator` must know its inputs."""
        for op in self.ops:
            evaluator.run(op)
        made = list(self.made)
        return evaluator([made[position] for position in positions])


def are_the_same(values: Sequence[Value]) -> bool:
    return all(value is values[0] or are_equal_constants(value.constant, values[0].constant) for value in values)


class _Visit(NamedTuple):
    """Consecutive uses of one layer's weights, by their positions among the anchored operations."""

    layer: Layer
    first: int
    last: int
    weights: frozenset[Value]

    @property
    def label(self) -> Hashable:
        return self.layer.family, *sorted(value.aval.shape for value in self.weights)


def find_pieces(graph: Graph, paths: LayerPaths) -> list[Piece]:
    """The pieces in the order that they run, or none unless there are at least two."""
    anchored = [op for op in graph.ops if op.is_anchored]
    reads = [
        (position, value)
        for position, op in enumerate(anchored)
        for value in op.inputs
        if value.sources and value.size > 1  # a scalar made of weights is a penalty or a gain, and needs no gather
    ]
    shared = _shared_weights(_find_visits(reads, paths))
    visits = _find_visits([read for read in reads if read[1].sources not in shared], paths)
    if len(visits) < 2:
        return []
    cuts = _Cuts(anchored, _live_elements(anchored), [position for position, _ in reads])
    segments, start = [], 0
    for number, (period, count) in enumerate(_repeats([visit.label for visit in visits])):
        blocks = [visits[first : first + period] for first in range(start, start + period * count, period)]
        start += period * count
        limit = visits[start].first if start < len(visits) else len(anchored)
        bounds = cuts.around([(block[0].first, block[-1].last) for block in blocks], limit)
        for block, (begin, end) in zip(blocks, itertools.pairwise(bounds), strict=True):
            segments.append(Piece(tuple(visit.layer for visit in block), number, anchored[begin:end]))
    _complete(segments, graph)
    for piece in segments:
        piece.weights = [x for x in piece.inputs if _layer_of(x, paths) in piece.layers and x.sources not in shared]
    return segments


def _layer_of(value: Value, paths: LayerPaths) -> Layer | None:
    """The one layer of whose weights `value` is made."""

    def of_source(source: Source) -> Layer | None:
        if source.stack is None:
            return paths.layer_of.get(source.path)
        return Layer(f"{source.stack}[{source.index}]", f"{source.stack}[*]")

    layers = set(map(of_source, value.sources)) - {None}
    return layers.pop() if len(layers) == 1 else None


def _find_visits(reads: list[tuple[int, Value]], paths: LayerPaths) -> list[_Visit]:
    """From the weights that the anchored operations read, with their positions."""
    in_layers = []
    for position, group in itertools.groupby(reads, key=lambda read: read[0]):
        weights = [(layer, value) for _, value in group if (layer := _layer_of(value, paths))]
        if len({layer for layer, _ in weights}) == 1:
            in_layers += [(layer, position, value) for layer, value in weights]
    visits = []
    for layer, own in itertools.groupby(in_layers, key=lambda read: read[0]):
        _, positions, values = zip(*own, strict=True)
        visits.append(_Visit(layer, positions[0], positions[-1], frozenset(values)))
    return visits


def _shared_weights(visits: list[_Visit]) -> set[frozenset[Source]]:
    """The weights that are read more often than the rest of their layer, such as a position bias kept in the first."""
    counts = collections.Counter((visit.layer, x) for visit in visits for x in {y.sources for y in visit.weights})
    fewest = {layer: count for (layer, _), count in counts.most_common()}
    return {sources for (layer, sources), count in counts.items() if count > fewest[layer]}


def _repeats(labels: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Covers `labels` with `(period, count)`s, taking at each point the repetition that reaches furthest."""
    found, start = [], 0
    while start < len(labels):
        options = [(1, 1)]
        for period in range(1, _LONGEST_PERIOD + 1):
            end = start + period
            while end < len(labels) and labels[end] == labels[end - period]:
                end += 1
            if (count := (end - start) // period) > 1:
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
    taken: int = 0  # where the last piece ended

    def around(self, spans: list[tuple[int, int]], limit: int) -> list[int]:
        """The bounds of consecutive pieces that hold these first and last uses of weights, and end by `limit`."""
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
        self.taken = end
        return [begin, *inner, end]

    def _narrowest(self, earliest: int, latest: int) -> int:
        return latest - int(self.live[earliest : latest + 1][::-1].argmin())

    def _names(self, begin: int, end: int) -> list[str]:
        return [op.name for op in self.anchored[begin:end]]


def _complete(pieces: list[Piece], graph: Graph) -> None:
    """Gives each piece the operations that only it needs, such as its dropout masks, and finds its results."""
    owner: dict[Op, Piece | None] = {op: piece for piece in pieces for op in piece.ops}
    for op in reversed(graph.ops):
        # A piece that took its own slice of something shared, as in `keys[i]`, would differ from the other pieces.
        takes_its_slice = op.name == "index" or (op.name in _SLICES and len(op.inputs[0].consumers) > 1)
        if not (op.is_anchored or takes_its_slice) and not any(value.is_output for value in op.outputs):
            readers = {owner.get(reader) for value in op.outputs for reader in value.consumers}
            owner[op] = readers.pop() if len(readers) == 1 else None
    for piece in pieces:
        piece.ops = []
    for op in graph.ops:
        if home := owner.get(op):
            home.ops.append(op)
            home.results += [x for x in op.outputs if x.is_output or any(owner.get(y) is not home for y in x.consumers)]
