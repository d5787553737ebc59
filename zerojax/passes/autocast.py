"""Runs matrix products and convolutions on 16-bit operands, whatever dtype the model has promoted them to."""

import dataclasses

import jax

from zerojax.engine.spec import StepSpec
from zerojax.graph.autocast import should_narrow
from zerojax.graph.builder import Builder, replace
from zerojax.graph.graph import Graph, Op, Value


def autocast(graph: Graph, spec: StepSpec) -> Graph:
    """The products in calls that no pass may change get their turn after differentiation."""
    if (dtype := spec.autocast_dtype) is None:
        return graph

    def rule(op: Op, build: Builder) -> list[Value] | None:
        if not (op.outputs and should_narrow(op.name, op.params, op.inputs, op.outputs[0], dtype)):
            return None
        narrow = dataclasses.replace(op, params={**op.params, "preferred_element_type": dtype})

        def product(left: jax.Array, right: jax.Array, *rest: jax.Array) -> list[jax.Array]:
            return [narrow.apply(left.astype(dtype), right.astype(dtype), *rest)[0].astype(op.outputs[0].dtype)]

        return build.call(product, *build.new(op.inputs))

    return replace(graph, rule)
