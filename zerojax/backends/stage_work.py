"""The three parts that the executor runs, evaluated from a graph as a `StageCut` divides it."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.backends.cut import StageCut
from zerojax.backends.weights import gather
from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Evaluator, Layer, LayerResults
from zerojax.graph.signatures import are_the_same
from zerojax.loss import LossSums
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.executor import ResultShapes, Work
from zerojax.pipeline.units import spread_per_row
from zerojax.sharding.hints import shard_tokens
from zerojax.shared import over_rows


@dataclasses.dataclass(frozen=True)
class StageWork:
    """Each part takes the number of a unit, which is one sequence chunk of one microbatch."""

    cut: StageCut
    spec: StepSpec
    chunks: int
    state: Arrays
    microbatches: PyTree  # the batch, the state that changes, and a key, with a first dim of microbatches

    def work(self) -> Work:
        """Each part is jitted so that it is traced once, though the executor calls it in several places."""
        return Work(*(jax.jit(functools.partial(part)) for part in (self._before, self._layer, self._after)))

    def result_shapes(self) -> ResultShapes:
        by_slot = {slot: value for value, slot in self.cut.slot_of.items()}
        _, kept, layer_sums = self.cut.layers[0].results
        shapes = [by_slot[slot] for slot in sorted(by_slot)], kept, self.cut.graph.outputs.sums, layer_sums
        x, kept, *sums = jax.tree.map(lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype), shapes)
        return ResultShapes(x, kept, *jax.eval_shape(self._spread, sums, 0))

    def _before(self, weights: Arrays, unit: jax.Array) -> list[jax.Array]:
        cut, evaluator = self.cut, self._evaluator(weights, unit)
        for op in itertools.takewhile(lambda op: op is not cut.layers[0], cut.graph.ops):
            if op.effects:
                evaluator.run(op)
        first = {slot: value for value, slot in reversed(cut.slot_of.items())}
        return shard_tokens(
            [
                jnp.zeros(value.shape, value.dtype)
                if value.producer in cut.layers
                else jnp.asarray(evaluator(value), value.dtype)
                for _, value in sorted(first.items())
            ]
        )

    def _layer(self, weights: Arrays, x: list[Any], past: PyTree, index: jax.Array, unit: jax.Array) -> LayerResults:
        """Layers that differ in code are the branches of one `switch`."""
        cut, groups = self.cut, self.cut.branches()
        weights = {name: gather(cut.stacked[name][0], weight, self.spec) for name, weight in weights.items()}

        def branch(layers: list[Layer]) -> LayerResults:
            outer, inputs = self._evaluator({}, unit), []
            outer.learn(cut.graph.inputs.past, past)
            for values in zip(*(layer.inputs for layer in layers), strict=True):
                if values[0] in cut.name_of:
                    inputs.append(weights[cut.name_of[values[0]]])
                elif values[0] in cut.slot_of:
                    inputs.append(x[cut.slot_of[values[0]]])
                elif are_the_same(values):
                    inputs.append(outer(values[0]))
                else:
                    rank = jnp.array([layers.index(layer) if layer in layers else 0 for layer in cut.layers])[index]
                    inputs.append(outer.stack(values)[rank])
            results = layers[0].body.run(inputs)
            new = dict(zip(map(cut.slot_of.get, layers[0].results.values), results.values, strict=True))
            return results._replace(values=[new.get(slot, old) for slot, old in enumerate(x)])

        which = jnp.array([next(i for i, group in enumerate(groups) if layer in group) for layer in cut.layers])
        values, kept, sums = jax.lax.switch(which[index], [functools.partial(branch, group) for group in groups])
        return LayerResults(shard_tokens(values), kept, self._spread(sums, unit))

    def _after(self, weights: Arrays, x: list[jax.Array], unit: jax.Array) -> LossSums:
        cut, evaluator = self.cut, self._evaluator(weights, unit)
        evaluator.known |= {value: x[slot] for value, slot in cut.slot_of.items() if value.producer in cut.layers}
        for op in cut.graph.ops[cut.graph.ops.index(cut.layers[-1]) + 1 :]:
            if op.effects:
                evaluator.run(op)
        return self._spread(jax.tree.map(jnp.asarray, evaluator(cut.graph.outputs.sums)), unit)

    def _evaluator(self, weights: Arrays, unit: jax.Array) -> Evaluator:
        microbatch, chunk = jnp.divmod(unit, self.chunks)
        batch, changing, key = over_rows(lambda leaf: leaf[microbatch], self.microbatches)
        inputs = self.cut.graph.inputs
        evaluator = Evaluator(inputs[1:5], (self.state | changing, batch, key, chunk if self.chunks > 1 else None))
        for name, weight in weights.items():
            value = self.cut.outer[name]
            is_a_slice = value.producer is not None and value.producer.name == "slice"
            evaluator.known[value] = gather(value, weight, self.spec) if is_a_slice else weight
        return evaluator

    def _spread(self, sums: PyTree, unit: jax.Array) -> PyTree:
        batch, _, keys = self.microbatches
        return spread_per_row(sums, batch, len(keys), self.chunks, unit)
