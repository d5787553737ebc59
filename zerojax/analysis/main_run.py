"""Chooses the layers that pipeline stages share out, by what they cost and by what they feed.

A model has numbered parts that are not its body, such as embedders, heads, and adapters in a list of their own.
"""

import collections
from typing import NamedTuple

from zerojax.analysis.work import Tally
from zerojax.graph.graph import Graph, Layer, Value

# Beside the costliest run, another is shared out if it has this much of that one's arithmetic, or of its weights.
_ENOUGH_ARITHMETIC, _ENOUGH_WEIGHTS = 0.1, 0.25


class _Kind(NamedTuple):
    family: str
    is_a_block: bool  # with several matrices, unlike a projection or a norm


def find_main_run(graph: Graph) -> list[Layer]:
    """In order. They may be of several families, as an encoder and a decoder are, and need not be adjacent.

    A projection that is unlike its neighbours, such as a numbered head, counts only if there is nothing else.
    """
    repeats = collections.Counter(layer.repeat for layer in graph.layers)
    if len(repeats) < 2:
        return graph.layers
    flops = {body: _forward_flops(body) for body in {layer.body for layer in graph.layers}}
    chosen = _costliest(graph, [x for x in graph.layers if repeats[x.repeat] > 1 or _is_a_block(x)], flops)
    return chosen if len(chosen) > 1 else _costliest(graph, graph.layers, flops)


def _costliest(graph: Graph, layers: list[Layer], flops: dict[Graph, float]) -> list[Layer]:
    runs = collections.defaultdict(list)
    for layer in layers:
        for kind in _kinds(layer):
            runs[kind].append(layer)
    sizes = {
        kind: (sum(flops[x.body] for x in runs[kind]), sum(weight.size for x in runs[kind] for weight in x.weights))
        for kind in _chains(graph, set(layers)) or runs
    }
    most_flops, its_weights = max(sizes.values(), default=(0, 0))
    main = {
        kind
        for kind, (own_flops, weights) in sizes.items()
        if own_flops >= _ENOUGH_ARITHMETIC * most_flops
        or (kind.is_a_block and weights >= _ENOUGH_WEIGHTS * its_weights)
    }
    return [layer for layer in layers if not main.isdisjoint(_kinds(layer))]


def _chains(graph: Graph, layers: set[Layer]) -> set[_Kind]:
    """The kinds of which one layer reads what came of another. A running total of the loss does not count."""
    found: set[_Kind] = set()
    upstream: dict[Value, set[_Kind]] = {}
    for op in graph.ops:
        kinds = set().union(*(upstream.get(value, ()) for value in op.inputs if value.ndim > 1))
        if isinstance(op, Layer) and op in layers:
            found |= kinds & _kinds(op)
            kinds |= _kinds(op)
        upstream |= dict.fromkeys(op.outputs, kinds)
    return found


def _kinds(layer: Layer) -> set[_Kind]:
    return {_Kind(name.family, _is_a_block(layer)) for name in layer.names}


def _is_a_block(layer: Layer) -> bool:
    return sum(weight.ndim > 1 for weight in layer.weights) > 1


def _forward_flops(body: Graph) -> float:
    tally = Tally()
    for op in body.ops:
        tally.visit(op)
    return tally.work.forward
