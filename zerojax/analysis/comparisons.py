"""Finds where a loss compares rows that microbatches may part. It may miss a comparison that hides the rows."""

import jax

from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Op, Value
from zerojax.graph.products import DOTS, PRODUCTS
from zerojax.graph.rows import Rows

_NONLINEAR = ("integer_pow", "square", "pow", "abs", "sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "max", "min")


def find_comparison(flow: Dataflow, group: int) -> Op | None:
    """The first operation on the way to the loss that combines different groups, other than by adding them all up.

    A layer's batch statistics are meant to be those of a microbatch. They are the sums that the model keeps in its
    state, or from which it goes on to a product with weights.
    """
    graph, rows = flow.graph, Rows(flow, group)
    totals = [sums.total for sums in (graph.outputs.sums, *(layer.results.sums for layer in graph.layers)) if sums]
    products = (op.inputs[:2] for op in flow.ops if op.name in PRODUCTS and any(x.sources for x in op.inputs))
    in_model = flow.upstream(value for operands in products for value in operands)
    live, statistics = flow.upstream(totals), flow.upstream(jax.tree.leaves(graph.outputs.state))
    for op in (op for op in flow.ops if not live.isdisjoint(op.outputs)):
        if op in rows.mixing:
            return op
        pooled = [value for value in op.inputs if rows.digits.get(value) == ()]
        is_in_model = not in_model.isdisjoint(op.outputs) and all(value.uses_weights for value in pooled)
        if pooled and (is_in_model or statistics.issuperset(pooled)):
            statistics.update(op.outputs)
        elif pooled and _uses_as_values(op, pooled, is_by_row=any(map(rows.digits.get, op.inputs))):
            return op
    return None


def _uses_as_values(op: Op, pooled: list[Value], *, is_by_row: bool) -> bool:
    """Whether `op` makes of these sums over the rows something that a mean over microbatches does not give."""
    means = [value for value in pooled if value.uses_weights]
    if is_by_row and (means or op.name not in ("div", "mul")):  # dividing by a count is a way to take a mean
        return True
    if op.name in ("mul", *DOTS):
        return len(means) == 2
    return bool(means) and (op.name in _NONLINEAR or (op.name == "div" and op.inputs[1] in means))
