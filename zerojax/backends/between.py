"""Makes the code between two layers that stages share out, such as an encoder's last norm, a part of the first."""

import dataclasses

from zerojax.graph.builder import Builder, replace
from zerojax.graph.graph import Graph, Layer, LayerResults, Op


def join_code_between(graph: Graph, layers: list[Layer]) -> tuple[Graph, list[Layer]]:
    """The same graph with nothing between the `layers`, and what those have become in it.

    Code that depends on none of them, such as a decoder's embedding, comes before the first.
    """
    downstream: set[Op | None] = set(layers)
    for op in graph.ops:
        if any(value.producer in downstream for value in op.inputs):
            downstream.add(op)
    span, needed = graph.ops[graph.ops.index(layers[0]) : graph.ops.index(layers[-1]) + 1], set[Op](layers)
    for op in reversed(span):
        if op in downstream and (op.effects or any(x in needed for value in op.outputs for x in value.consumers)):
            needed.add(op)
    if len(needed) == len(layers) and not any(op.effects for op in span if op not in needed):
        return graph, layers
    groups: list[list[Op]] = []
    for op in (op for op in span if op in needed):
        if op in layers:
            groups.append([])
        groups[-1].append(op)
    before = [op for op in graph.ops if op not in downstream]
    after = [op for op in graph.ops if op in downstream and op not in needed]
    ops = [*before, *map(_joined, layers, groups), *after]
    joined = replace(dataclasses.replace(graph, ops=ops), lambda op, build: None, inside_calls=False)
    start = sum(isinstance(op, Layer) for op in before)
    return joined, joined.layers[start : start + len(layers)]


def _joined(layer: Layer, ops: list[Op]) -> Layer:
    """One layer that runs `ops`, of which `layer` is the first."""
    if len(ops) == 1:
        return layer
    made = dict.fromkeys(value for op in ops for value in op.outputs)
    inputs = list(dict.fromkeys(x for op in ops for x in op.inputs if x not in made and x.constant is None))
    outputs = [value for value in made if value.is_output or not set(ops).issuperset(value.consumers)]
    body = Builder().rebuilt(Graph(inputs, ops, LayerResults(outputs)))
    return dataclasses.replace(layer, inputs=inputs, outputs=outputs, body=body)
