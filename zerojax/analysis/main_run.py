"""Chooses the layers that pipeline stages share out, by what they cost and by what they feed.

A model has numbered parts that are not its body, such as embedders, heads, and adapters in a list of their own.
"""

import collections
import functools
from collections.abc import Mapping
from typing import NamedTuple

from zerojax.analysis.work import Tally
from zerojax.graph.builder import bodies
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.graph.products import PRODUCTS

# Beside the costliest run, another is shared out if it has this much of that one's arithmetic, or of its weights.
_ENOUGH_ARITHMETIC, _ENOUGH_WEIGHTS = 0.1, 0.25
# Every layer keeps room for what any of them passes on. So a run stays out if it passes on this many times as much as
# the run with most weights does, as the convolutions do that encode images for a transformer.
_TOO_BULKY = 8


class _Size(NamedTuple):
    flops: float
    weights: int
    activations: int  # one of each type that its layers read or make


class _Kind(NamedTuple):
    family: str
    is_a_block: bool  # unlike a projection or a norm


def find_main_run(graph: Graph) -> list[Layer]:
    """In order. They may be of several families, as an encoder and a decoder are, and need not be adjacent.

    A projection that is unlike its neighbours, such as a numbered head, counts only if there is nothing else.
    """
    repeats = collections.Counter(layer.repeat for layer in graph.layers)
    if len(repeats) < 2:
        return graph.layers
    flops = {body: _forward_flops(body) for body in {layer.body for layer in graph.layers}}
    blocks = _blocks(graph.layers)
    kinds: dict[Op, set[_Kind]] = {
        layer: {_Kind(name.family, layer in blocks) for name in layer.names} for layer in graph.layers
    }
    chosen = _costliest(graph, {x: kinds[x] for x in graph.layers if repeats[x.repeat] > 1 or x in blocks}, flops)
    return chosen if len(chosen) > 1 else _costliest(graph, kinds, flops)


def _blocks(layers: list[Layer]) -> set[Layer]:
    """Those with several matrices, or with one that such a layer of their family has too, as beside its adapter."""
    matrices = {x: [(x.names[0].family, weight.shape) for weight in x.weights if weight.ndim > 1] for x in layers}
    in_blocks = {each for x in layers if len(matrices[x]) > 1 and len(x.names) == 1 for each in matrices[x]}
    return {x for x in layers if len(matrices[x]) > 1 or not in_blocks.isdisjoint(matrices[x])}


def _costliest(graph: Graph, kinds: Mapping[Op, set[_Kind]], flops: dict[Graph, float]) -> list[Layer]:
    """Among the layers whose `kinds` are given."""
    runs, layers = collections.defaultdict(list), [layer for layer in graph.layers if layer in kinds]
    for layer in layers:
        for kind in kinds[layer]:
            runs[kind].append(layer)
    sizes = {kind: _size(runs[kind], flops) for kind in _chains(graph, kinds) or runs}
    if not sizes:
        return []
    most = max(sizes.values())
    costly = {kind for kind, size in sizes.items() if size.flops >= _ENOUGH_ARITHMETIC * most.flops}
    large = {kind for kind, size in sizes.items() if kind.is_a_block and size.weights >= _ENOUGH_WEIGHTS * most.weights}
    _, usual = max((sizes[kind].weights, sizes[kind].activations) for kind in costly)
    main = {kind for kind in costly | large if sizes[kind].activations <= _TOO_BULKY * usual}
    return [layer for layer in layers if not main.isdisjoint(kinds[layer])]


def _size(layers: list[Layer], flops: dict[Graph, float]) -> _Size:
    passed = (value for layer in layers for value in layer.inputs + layer.outputs)
    return _Size(
        sum(flops[layer.body] for layer in layers),
        sum(weight.size for layer in layers for weight in layer.weights),
        sum({str(value): value.size for value in passed if value.uses_weights and value.is_activation}.values()),
    )


def _chains(graph: Graph, kinds: Mapping[Op, set[_Kind]]) -> set[_Kind]:
    """The kinds of which one layer multiplies what came of another. Parallel ones at most add their results up."""
    found: set[_Kind] = set()
    upstream: dict[Value, set[_Kind]] = {}
    multiplied = functools.cache(_multiplied_inputs)
    for op in graph.ops:
        if isinstance(op, Layer) and op in kinds:
            found.update(*(kinds[op].intersection(upstream.get(op.inputs[i], ())) for i in multiplied(op.body)))
        reached = kinds.get(op, set()).union(*(upstream.get(value, ()) for value in op.inputs))
        upstream |= dict.fromkeys(op.outputs, reached)
    return found


def _multiplied_inputs(body: Graph) -> list[int]:
    """The positions of the inputs that lead to a product, or to a call that may hold one."""
    leading: set[Value] = set()
    for op in reversed(body.ops):
        if (
            op.name in PRODUCTS
            or (bodies(op) and any(x.sources for x in op.inputs))
            or leading.intersection(op.outputs)
        ):
            leading.update(op.inputs)
    return [position for position, value in enumerate(body.inputs) if value in leading]


def _forward_flops(body: Graph) -> float:
    tally = Tally()
    for op in body.ops:
        tally.visit(op)
    return tally.work.forward
