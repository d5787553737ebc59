"""The front end for a `Pipeline`. It traces each part once, and its graph has the layers that the stack declares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.frontends.base import FrontEnd
from zerojax.graph.builder import Builder, as_input, of_type
from zerojax.graph.graph import Graph, Layer, LayerName, LayerResults, LossInputs, LossOutputs, Value
from zerojax.loss import to_sums
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.params.changes import check_no_loose_arrays
from zerojax.params.trees import Arrays, PyTree, is_linen
from zerojax.pipeline.parts import BoundParts, Unit, refuse_writes
from zerojax.pipeline.protocol import Pipeline
from zerojax.pipeline.stack import LayerStack
from zerojax.pipeline.units import make_unit
from zerojax.shared import rows_in


class PipelineFrontEnd(FrontEnd):
    def __init__(self, pipeline: Pipeline, adapter: ModelAdapter, shapes: ModelArrays, *, evaluating: bool) -> None:
        super().__init__(pipeline, adapter, evaluating=evaluating)
        self._pipeline, self._stack = pipeline, LayerStack.of(pipeline.layers, adapter, shapes.params)
        self.stacked, self.layer_count, self.can_chunk = self._stack.stacked, self._stack.layers, bool(pipeline.keeps)
        jax.eval_shape(self._read_model, shapes)

    def _read_model(self, arrays: ModelArrays) -> None:
        model = self.adapter.for_loss(arrays)
        self.remat, self._is_linen = self._pipeline.remat_of(model), is_linen(model)

    def _trace(self, build: Builder, inputs: LossInputs, chunks: int) -> tuple[LossInputs, LossOutputs]:
        if chunks > 1:
            inputs = inputs._replace(chunk=Value((), jnp.dtype("int32"), uses_state=True))
        outer, stacks = self._stack.divide(inputs.params)
        x = self._part(build, lambda parts, weights, unit: parts.before(weights, unit), outer, inputs, chunks)
        slices = {path: build.unstack(stack) for path, stack in stacks.items()}
        layers = [{path: each[index] for path, each in slices.items()} for index in range(self.layer_count)]
        indices = build.unstack(build.call(lambda: jnp.arange(self.layer_count, dtype=jnp.int32)))
        if chunks > 1:
            kept = self._part(build, _keeps, layers[0], inputs, chunks, x, indices[0])
            past = (Value((chunks, *each.shape), each.dtype, uses_state=True) for each in jax.tree.leaves(kept))
            inputs = inputs._replace(past=jax.tree.unflatten(jax.tree.structure(kept), past))
        body = self._body(layers[0], x, indices[0], inputs, chunks)
        for number, (weights, index) in enumerate(zip(layers, indices, strict=True)):
            name = LayerName(f"{self._stack.path}[{number}]", f"{self._stack.path}[*]")
            operands = jax.tree.leaves((weights, x, index, inputs[1:]))
            layer = Layer("layer", operands, body=body, names=(name,), repeat=0, weight_count=len(weights))
            build.add(layer, jax.tree.leaves(body.outputs))
            x = jax.tree.unflatten(jax.tree.structure(x), layer.results.values)

        def after(parts: BoundParts, weights: Arrays, unit: Unit, x: PyTree) -> Any:
            sums, returned = to_sums(parts.after(weights, x, unit), rows_in(unit.whole), chunks)
            if self._is_linen and returned is None and not self.evaluating:
                check_no_loose_arrays(parts.model_state)
            return sums

        return inputs, LossOutputs(self._part(build, after, outer, inputs, chunks, x), {}, inputs.state)

    def _body(self, weights: dict[str, Value], x: PyTree, index: Value, inputs: LossInputs, chunks: int) -> Graph:
        """Whatever the first layer is given, the later ones get activations."""
        x = jax.tree.map(lambda value: of_type(value, uses_weights=True, uses_batch=True), x)
        build, (weights, index, rest) = Builder(), jax.tree.map(as_input, (weights, index, inputs[1:]))
        given = LossInputs({}, *rest)
        results = self._part(build, _block, weights, given, chunks, x, index, given.past)
        return build.finish(jax.tree.leaves((weights, x, index, rest)), results)

    def _part(
        self, build: Builder, part: Callable[..., Any], weights: Any, inputs: LossInputs, chunks: int, *rest: PyTree
    ) -> Any:
        """Adds the operations of `part(parts, weights, unit, *rest)`."""

        def on_arrays(weights: Arrays, state: Arrays, batch: PyTree, key: Any, chunk: Any, *rest: Any) -> Any:
            parts = BoundParts(self._pipeline, self._stack, state, self.evaluating, {})
            return part(parts, weights, make_unit(batch, key, chunks, chunk), *rest), parts.replaced

        result, replaced = build.call(on_arrays, weights, *inputs[1:5], *rest)
        refuse_writes(replaced, weights)
        return result


def _keeps(parts: BoundParts, weights: Arrays, unit: Unit, x: PyTree, index: jax.Array) -> PyTree:
    return parts.keeps(weights, x, dataclasses.replace(unit, layer=index))


def _block(parts: BoundParts, weights: Arrays, unit: Unit, x: PyTree, index: jax.Array, past: PyTree) -> LayerResults:
    y, kept, sums = parts.block(weights, x, dataclasses.replace(unit, layer=index, past=past))
    return LayerResults(jax.tree.leaves(y), kept, sums)
