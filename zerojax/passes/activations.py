"""Keeps activations sharded by rows, so that XLA moves the weights of a product or a look-up, and not its rows."""

import functools

from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.graph.products import PRODUCTS, product_of
from zerojax.graph.rows import Rows
from zerojax.sharding.hints import constrain_rows


def shard_activations(graph: Graph, spec: StepSpec) -> Graph:
    """Constrains what goes into and comes out of each layer, and each result of a product or a look-up of weights."""
    if not graph.layers or spec.mesh.size == 1:
        return graph
    rows = Rows(Dataflow(graph))
    entering = (value for layer in graph.layers for value in layer.inputs if not isinstance(value.producer, Layer))
    at_bounds = {*entering, *(value for layer in graph.layers for value in layer.body.outputs.values)}

    def rule(op: Op, build: Builder) -> list[Value] | None:
        reads_weights = op.name in (*PRODUCTS, "gather") and not all(value.uses_batch for value in op.inputs[:2])
        if spec.splits_tokens and product_of(op):  # the next pass shards its result by positions too
            reads_weights = False
        dims = [rows.dim(value) if reads_weights or value in at_bounds else None for value in op.outputs]
        if all(dim is None for dim in dims):
            return None
        results = zip(build.copy(op), dims, strict=True)
        return [x if dim is None else build.call(functools.partial(constrain_rows, dim=dim), x) for x, dim in results]

    return replace(graph, rule)
