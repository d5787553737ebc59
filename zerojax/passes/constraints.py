"""Settles the sharding constraints that a model brings along, which were written for some other layout.

One that shards the rows goes on doing that, over all the axes that hold rows here. What it says of the tensor axis has
already been read by `Splits`. The rest would only move arrays away from where the layout wants them.
"""

import functools

from jax.sharding import PartitionSpec

from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import constrained_over
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.rows import Rows
from zerojax.sharding.axes import DATA, REPLICA
from zerojax.sharding.hints import constrain_rows


def settle_constraints(graph: Graph, spec: StepSpec) -> Graph:
    flow = Dataflow(graph)
    if not any(map(_is_for_another_layout, flow.ops)):
        return graph
    rows = Rows(flow)

    def rule(op: Op, build: Builder) -> list[Value] | None:
        if not _is_for_another_layout(op):
            return None
        x, dim = build.new(op.inputs[0]), rows.dim(op.inputs[0])
        if dim is None or dim != constrained_over(DATA, op):
            return [x]
        return [build.call(functools.partial(constrain_rows, dim=dim), x)]

    return replace(graph, rule)


def _is_for_another_layout(op: Op) -> bool:
    """The engine's own constraints either name the replica axis, as one of those for rows, or gather a weight."""
    if op.name != "sharding_constraint" or constrained_over(REPLICA, op) is not None:
        return False
    is_partial = PartitionSpec.UNCONSTRAINED in getattr(op.params["sharding"], "spec", ())
    return op.inputs[0].uses_batch or is_partial or constrained_over(DATA, op) is not None
