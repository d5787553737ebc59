"""Shields from autocast the products that 16 bits would spoil.

Such a product asks for the highest precision, since accelerators otherwise round the operands of a float32 product.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.spec import StepSpec
from zerojax.graph.autocast import HIGHEST, should_narrow, with_highest_precision
from zerojax.graph.builder import REWRITABLE, Builder, bodies, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import is_reshape
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.products import PRODUCTS, RANKINGS, free_dims
from zerojax.shared import is_shared

_FACTORISATIONS = (
    *("cholesky", "custom_linear_solve", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve"),
    "tridiagonal_solve",
)


class _Need(enum.Enum):
    ALL = enum.auto()  # float32 throughout
    RESULT = enum.auto()  # 16-bit operands will do, if the result is not rounded


def keep_float32(graph: Graph, spec: StepSpec) -> Graph:
    if (dtype := spec.autocast_dtype) is None or not (needs := _needs(Dataflow(graph), dtype)):
        return graph

    def rule(op: Op, build: Builder) -> Sequence[Value] | None:
        if needs.get(op) is _Need.ALL:
            return build.copy(op, params={**op.params, "precision": HIGHEST})
        if op in needs:
            wide = dataclasses.replace(op, params={**op.params, "preferred_element_type": op.outputs[0].dtype})
            return build.call(lambda a, b, *x: wide.apply(a.astype(dtype), b.astype(dtype), *x), *build.new(op.inputs))
        inside = [] if op.name in REWRITABLE else [each.equation for each in _inside(op) if each in needs]
        return build.copy(op, params=with_highest_precision(op.equation, inside)) if inside else None

    return replace(graph, rule)


def _needs(flow: Dataflow, dtype: Any) -> dict[Op, _Need]:
    products = [
        op for op in flow.ops if op.outputs and should_narrow(op.name, op.params, op.inputs, op.outputs[0], dtype)
    ]
    if not products:
        return {}
    outputs, of_layers = flow.graph.outputs, [layer.results.sums for layer in flow.graph.layers]
    trained_on = flow.upstream([outputs.sums.total, *jax.tree.leaves((outputs.state, of_layers))])
    rankings = [op for op in flow.ops if op.name in RANKINGS]
    ranked = _made_without_weights(flow, rankings)
    deciding = _made_without_weights(flow, (op for op in rankings if not trained_on.isdisjoint(op.outputs)))
    factorised = _made_without_weights(flow, (op for op in flow.ops if op.name in _FACTORISATIONS))
    in_networks, needs = _reached_by_shared_models(flow), {}
    for op in products:
        operands, result = op.inputs[:2], op.outputs[0]
        has_weights = [value.uses_weights or value in in_networks for value in operands]
        if not any(has_weights) or _weighs_a_constant_vector(op, has_weights) or result in factorised:
            needs[op] = _Need.ALL
        elif result in ranked:  # a head stays fast beside an accuracy, which only reports its ranking
            needs[op] = _Need.ALL if result in deciding or result not in trained_on else _Need.RESULT
        elif all(_dtype_before_casts(flow, value) == dtype != value.dtype for value in operands):
            needs[op] = _Need.RESULT  # promotion never widens both operands, so the model has asked for float32
    return needs


def _made_without_weights(flow: Dataflow, readers: Iterable[Op]) -> set[Value]:
    """What these operations read, back to the last product with weights."""

    def passes_through(op: Op) -> bool:
        return op.outputs[0].is_float and not (op.name in PRODUCTS and any(x.sources for x in op.inputs))

    return flow.upstream((value for op in readers for value in op.inputs), passes_through)


def _reached_by_shared_models(flow: Dataflow) -> set[Value]:
    """A `Shared` with several matrices is taken for a model, such as a teacher, and its arrays for weights."""
    parts = (jax.tree.leaves(node) for node in jax.tree.leaves(flow.graph.inputs.batch, is_shared) if is_shared(node))
    reached = {value for leaves in parts if sum(x.is_float and x.ndim > 1 for x in leaves) > 1 for value in leaves}
    for op in flow.ops * (1 + flow.has_cycles) if reached else ():
        reached.update(() if reached.isdisjoint(op.inputs) else op.outputs)
    return reached


def _weighs_a_constant_vector(op: Op, has_weights: list[bool]) -> bool:
    """As in `probabilities @ positions`."""
    return op.name == "dot_general" and any(
        not (has_weights[side] or op.inputs[side].uses_batch or dims) for side, dims in enumerate(free_dims(op))
    )


def _dtype_before_casts(flow: Dataflow, value: Value) -> Any:
    while len(writers := flow.writers[value]) == 1 and value.dtype == jnp.float32:
        op = writers[0]
        if not (op.name in ("convert_element_type", "transpose", "broadcast_in_dim", "pass") or is_reshape(op)):
            break
        value = op.inputs[0]
    return value.dtype


def _inside(call: Op) -> list[Op]:
    return [each for body in bodies(call) for op in body.ops for each in (op, *_inside(op))]
