"""Moves the bounds of calls out of the way, so that a region and its masks lie in one graph."""

from collections.abc import Sequence
from typing import Any

import jax

from zerojax.fusion.axes import only_moves
from zerojax.fusion.regions import LEAST_SIZE, is_large_product
from zerojax.graph.builder import Builder, around, bodies, carried_inputs, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Evaluator, Graph, Op, Value
from zerojax.graph.moves import ELEMENTWISE, library_function

# Their custom derivatives only save work, so what JAX derives from their bodies is the same function.
_SOFTMAXES = ("_softmax", "_logsumexp_impl", "weighted_logsoftmax")


def with_softmaxes_opened(graph: Graph) -> Graph:
    def rule(op: Op, build: Builder) -> list[Value] | None:
        if library_function(op) not in _SOFTMAXES or 2 * op.inputs[0].size < LEAST_SIZE:
            return None
        return build.inline(replace(bodies(op)[0], without_a_derivative), build.new(op.inputs))

    def without_a_derivative(op: Op, build: Builder) -> list[Value] | None:
        """For the largest score, which cancels."""
        return build.call(jax.lax.stop_gradient, build.copy(op)) if op.name == "reduce_max" else None

    return replace(graph, rule)


def with_masks_moved_in(graph: Graph) -> Graph:
    """A checkpoint or a scan that is given a mask or a bias gets what that is made of, and makes it for itself."""
    moved = []

    def rule(op: Op, build: Builder) -> Sequence[Value] | None:
        if op.name not in ("remat2", "scan"):
            return None
        (body,), shared = bodies(op), op.inputs[: carried_inputs(op).start] if op.name == "scan" else op.inputs
        products = [each.outputs[0].shape for each in Dataflow(body).ops if is_large_product(each)]
        masks = {i: x for i, x in enumerate(shared) if _is_cheap(x) and any(_spans(x, shape) for shape in products)}
        if not masks:
            return None
        leaves = _leaves(list(masks.values()))
        others = [value for index, value in enumerate(op.inputs) if index not in masks]

        def call(arrays: list[Any], rest: list[Any]) -> Sequence[Any]:
            def run(given: Sequence[Any]) -> Any:
                made = Evaluator(leaves, arrays)(masks)
                return body.run([made.get(index, array) for index, array in enumerate(given)])

            remaining = iter(rest)
            return around(op, run)(*(None if index in masks else next(remaining) for index in range(len(op.inputs))))

        moved.append(op)
        return build.call(call, *build.new((leaves, others)))

    new = replace(graph, rule)
    return with_masks_moved_in(new) if moved else graph


def _spans(value: Value, shape: tuple[int, ...]) -> bool:
    """Whether it has the two longest dims of an array of this `shape`. It is a guess that changes no result."""
    return sorted(value.shape)[-2:] == sorted(shape)[-2:]


def _is_cheap(value: Value) -> bool:
    op = value.producer
    is_simple = op and (op.name in ELEMENTWISE or op.name in ("iota", "gather", "slice") or only_moves(op))
    return bool(is_simple) and not (value.uses_weights and value.is_activation) and not value.param


def _leaves(values: list[Value]) -> list[Value]:
    seen, leaves = set(values), []
    for value in values:  # which grows
        if _is_cheap(value) and value.producer:
            values += [each for each in dict.fromkeys(value.producer.inputs) if each not in seen]
            seen.update(value.producer.inputs)
        elif value.constant is None:
            leaves.append(value)
    return leaves
