"""Carries a weight in parts, through layers, loops and checkpoints, to the operations that use it.

A weight with an adapter, or a quantised one, should never exist whole. A pass therefore puts a `Deferred` in its place,
and that says what becomes of each operation which reads it.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax

from zerojax.graph.builder import Builder, around, as_input, bodies, carried_inputs
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.params.trees import PyTree

Handlers = Mapping[str, Callable[..., Sequence[Any]]]
"""By an operation's name, the function of the operation and its operands that takes its place, whatever those are."""


class Deferred(abc.ABC):
    """A pytree of the arrays that a weight is made of."""

    @abc.abstractmethod
    def whole(self) -> Any:
        """The weight itself, for an operation that cannot do without it."""

    @abc.abstractmethod
    def through(self, op: Op, position: int, operands: Sequence[Any]) -> Sequence[Any] | None:
        """The results of an operation that has it at this `position`, or None if that needs it whole."""

    @abc.abstractmethod
    def as_layers(self) -> Self | None:
        """The record of one of its layers, around arrays that still have a first dim of them. None if some lack it."""


def whole(operand: Any) -> Any:
    return whole(operand.whole()) if isinstance(operand, Deferred) else operand


def defer(graph: Graph, build: Builder, inputs: Sequence[Any], handlers: Handlers) -> PyTree:
    """Copies `graph` into `build`, and returns its outputs. Each of its `inputs` is a `Value` or a `Deferred`."""
    known, new_bodies = dict(zip(jax.tree.leaves(graph.inputs), inputs, strict=True)), dict[Any, Graph]()

    def new(value: Value) -> Any:
        return known[value] if value.constant is None else build.new(value)

    for op in graph.ops:
        operands = [*map(new, op.inputs)]
        is_plain = op.name not in handlers and not any(isinstance(each, Deferred) for each in operands)
        if isinstance(op, Layer):
            results: Sequence[Any] = _layer(op, operands, build, handlers, new_bodies)
        elif is_plain:
            results = build.add(dataclasses.replace(op, inputs=operands), op.outputs)
        elif op.name == "unstack" and op.params["axis"] == 0 and (layers := operands[0].as_layers()):
            stacks, structure = jax.tree.flatten(layers)
            results = [jax.tree.unflatten(structure, layer) for layer in zip(*map(build.unstack, stacks), strict=True)]
        else:
            results = build.call(functools.partial(_apply, op, handlers), *operands)
        known.update(zip(op.outputs, results, strict=True))
    return jax.tree.map(lambda x: build.call(whole, new(x)) if isinstance(new(x), Deferred) else new(x), graph.outputs)


def _layer(op: Layer, operands: list[Any], build: Builder, handlers: Handlers, made: dict[Any, Graph]) -> list[Value]:
    """The layer with an input for each array of its operands. Layers that had one body share the new one."""
    leaves, structure = jax.tree.flatten(operands)
    positions = [position for position, operand in enumerate(operands) for _ in jax.tree.leaves(operand)]
    is_weight = [i < op.weight_count and x.uses_weights for i, x in zip(positions, leaves, strict=True)]
    order = sorted(range(len(leaves)), key=lambda index: not is_weight[index])
    if (key := (op.body, structure)) not in made:
        inner, inputs = Builder(), []
        for position, leaf in zip(positions, leaves, strict=True):
            like = leaf if positions.count(position) > 1 else op.body.inputs[position]
            inputs.append(dataclasses.replace(as_input(like), shape=leaf.shape, dtype=leaf.dtype))
        results = defer(op.body, inner, jax.tree.unflatten(structure, inputs), handlers)
        made[key] = inner.finish([inputs[index] for index in order], results)
    layer = dataclasses.replace(op, inputs=[leaves[i] for i in order], body=made[key], weight_count=sum(is_weight))
    return build.add(layer, op.outputs)


def _apply(op: Op, handlers: Handlers, *operands: Any) -> Sequence[Any]:
    """The results of `op` for arrays, of which some may be deferred."""
    if op.name in handlers:
        return handlers[op.name](op, *operands)
    position = next((index for index, each in enumerate(operands) if isinstance(each, Deferred)), None)
    if position is None:
        return list(op.apply(*operands))
    if op.name in ("scan", "remat2", "cond"):
        return _call(op, handlers, list(operands))
    if (results := operands[position].through(op, position, operands)) is not None:
        return results
    return _apply(op, handlers, *operands[:position], operands[position].whole(), *operands[position + 1 :])


def _call(op: Op, handlers: Handlers, operands: list[Any]) -> Sequence[Any]:
    def run(body: Graph, inputs: Sequence[Any]) -> list[Any]:
        known = dict(zip(body.inputs, inputs, strict=True))
        for inner in body.ops:
            given = (known.get(value, value.constant) for value in inner.inputs)
            known.update(zip(inner.outputs, _apply(inner, handlers, *given), strict=True))
        return [whole(known.get(value, value.constant)) for value in body.outputs]

    runs = [functools.partial(run, body) for body in bodies(op)]
    if op.name == "cond":
        return jax.lax.switch(operands[0], runs, operands[1:])
    for index in range(carried_inputs(op).start, len(operands)) if op.name == "scan" else ():
        is_scanned = isinstance(operands[index], Deferred) and index not in carried_inputs(op)
        operands[index] = (is_scanned and operands[index].as_layers()) or whole(operands[index])
    return around(op, runs[0])(*operands)
