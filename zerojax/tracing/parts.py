"""The three parts of a plain loss, run from its graph as a `StageCut` divides it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.params.adapters import ModelArrays
from zerojax.params.spec import ParamSpecs
from zerojax.pipeline.parts import Unit
from zerojax.pipeline.stack import LayerStack
from zerojax.tracing.cutting import StageCut
from zerojax.tracing.graph import Evaluator, Value
from zerojax.tracing.pieces import Piece, are_the_same
from zerojax.tracing.rewriting import gather_weight, keeping_rows_sharded, shard_by_rows
from zerojax.trees import Arrays


@dataclasses.dataclass(frozen=True)
class TracedParts:
    """Takes the place of a `Pipeline`'s `BoundParts`. A unit's batch is `(batch, the state that changes)`.

    Attributes:
        cut: gives the cut for the mesh in context. A jaxpr records which axes were manual when it was traced, so the
            stages need a trace of their own.
    """

    cut: Callable[[], StageCut]
    stack: LayerStack
    model_state: Arrays
    rows: int
    params: ParamSpecs

    def before(self, weights: Arrays, unit: Unit) -> list[jax.Array]:
        cut = self.cut()
        evaluator, made = self._evaluator(cut, weights, unit), set().union(*(piece.made for piece in cut.layers))
        for op in itertools.takewhile(lambda op: op not in cut.layers[0].ops or not op.is_anchored, cut.graph.ops):
            if op.has_effects:
                evaluator.run(op)
        first = {slot: value for value, slot in reversed(cut.slot_of.items())}
        return [
            self._sharded(value, jnp.zeros(value.aval.shape, value.aval.dtype) if value in made else evaluator(value))
            for _, value in sorted(first.items())
        ]

    def block(self, weights: Arrays, x: list[jax.Array], unit: Unit) -> tuple[list[jax.Array], None, None]:
        cut, layer = self.cut(), unit.layer
        weights = {name: gather_weight(cut.stacked[name][0], x, self.params) for name, x in weights.items()}
        groups = cut.branches()

        def branch(pieces: list[Piece]) -> list[jax.Array]:
            first, outer = pieces[0], self._evaluator(cut, {}, unit)
            rank = jnp.array([pieces.index(piece) if piece in pieces else 0 for piece in cut.layers])[layer]
            inputs = {values[cut.layers.index(first)]: weights[name] for name, values in cut.stacked.items()}
            for values in zip(*(piece.inputs for piece in pieces), strict=True):
                if values[0] in cut.slot_of:
                    inputs[values[0]] = x[cut.slot_of[values[0]]]
                elif values[0] not in inputs:
                    inputs[values[0]] = outer(values[0]) if are_the_same(values) else outer.stack(values)[rank]
            passed = cut.passed_on(first)
            results = first.run(keeping_rows_sharded(inputs, self.rows), [first.made[value] for value in passed])
            new = {cut.slot_of[value]: self._sharded(value, y) for value, y in zip(passed, results, strict=True)}
            return [new.get(slot, old) for slot, old in enumerate(x)]

        which = jnp.array([next(i for i, group in enumerate(groups) if piece in group) for piece in cut.layers])
        return jax.lax.switch(which[layer], [lambda group=group: branch(group) for group in groups]), None, None

    def after(self, weights: Arrays, x: list[jax.Array], unit: Unit) -> Any:
        cut = self.cut()
        evaluator, last = self._evaluator(cut, weights, unit), cut.layers[-1]
        evaluator.known |= {value: x[cut.slot_of[value]] for piece in cut.layers for value in cut.passed_on(piece)}
        for op in cut.graph.ops[cut.graph.ops.index(last.ops[-1]) + 1 :]:
            if op.has_effects:
                evaluator.run(op)
        return evaluator(cut.graph.outputs[0])

    def _evaluator(self, cut: StageCut, weights: Arrays, unit: Unit) -> Evaluator:
        batch, changing = unit.batch
        known = cut.graph.bind(ModelArrays({}, self.model_state | changing), batch, unit.key)
        for name, weight in weights.items():
            value = cut.outer[name]
            is_a_slice = value.producer is not None and value.producer.name == "slice"
            known[value] = gather_weight(value, weight, self.params) if is_a_slice else weight
        return keeping_rows_sharded(known, self.rows)

    def _sharded(self, value: Value, array: Any) -> jax.Array:
        array = jnp.asarray(array, value.aval.dtype)
        return shard_by_rows(array, self.rows) if value.uses_batch else array
