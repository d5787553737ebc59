"""Ends a microbatch's graph at the line where the loss goes on with the whole batch.

The graph hands over the values on the line as metrics. Its total is zero, with the derivatives that it is given.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from zerojax.graph.builder import Builder, as_input, of_type
from zerojax.graph.graph import Graph, Op, Value
from zerojax.loss import LossSums
from zerojax.metrics import PerRow
from zerojax.microbatches.counterparts import Counterparts
from zerojax.microbatches.division import Division, with_totals_opened
from zerojax.params.trees import PyTree

LINE = "zerojax/line"  # the name of the metric


class WithLine(NamedTuple):
    """The batch that such a graph takes."""

    batch: PyTree
    feeds: list[PyTree]
    cotangents: list[PyTree]  # in float32


def end_at_line(graph: Graph, division: Division | None) -> Graph:
    if division is None:
        return graph
    graph = with_totals_opened(graph)
    other = Counterparts(division.whole, graph)
    line = [other.values[crossing.value] for crossing in division.line]
    feeds, fed = [], dict[Op, dict[int, Value]]()
    for readers in division.feeds.values():
        feeds.append(of_type(other.ops[readers[0][0]].inputs[readers[0][1]], uses_batch=True))
        for op, position in readers:
            fed.setdefault(other.ops[op], {})[position] = feeds[-1]
    cotangents = [Value(x.shape, jnp.dtype("float32"), uses_batch=True) for x in line[: division.differentiable]]

    def rule(op: Op, build: Builder) -> list[Value] | None:
        if op not in fed:
            return None
        return build.copy(op, inputs=[fed[op].get(i) or build.new(value) for i, value in enumerate(op.inputs)])

    build, inputs = Builder(rule), jax.tree.map(as_input, graph.inputs)
    for path, value in inputs.params.items():
        value.param = path
    outputs = build.inline(graph, inputs)
    sums = build.call(_handed_over, build.new(line), cotangents)
    return build.finish(inputs._replace(batch=WithLine(inputs.batch, feeds, cotangents)), outputs._replace(sums=sums))


def _handed_over(line: list[jax.Array], cotangents: list[jax.Array]) -> LossSums:
    line = [value.astype(jnp.float32 if jnp.issubdtype(value.dtype, jnp.floating) else int) for value in line]
    terms = (jnp.sum(x * (value - jax.lax.stop_gradient(value))) for x, value in zip(cotangents, line, strict=False))
    metrics = {LINE: PerRow([value[None] for value in line])}
    return LossSums(sum(terms, jnp.float32(0)), jnp.float32(0), metrics)
