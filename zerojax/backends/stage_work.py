"""The three parts that the executor runs, evaluated from a graph as a `StageCut` divides it."""

import collections
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.backends.balance import with_backward_pass
from zerojax.backends.cut import StageCut
from zerojax.backends.remat import remat_policy
from zerojax.backends.stage_stacks import StageStacks, has_gradient
from zerojax.backends.weights import gather
from zerojax.engine.spec import StepSpec
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Evaluator, Graph, Layer, LayerResults, Value
from zerojax.graph.products import RANKINGS
from zerojax.graph.signatures import are_the_same
from zerojax.loss import LossSums
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.block import ResultShapes, Work
from zerojax.pipeline.units import spread_per_row
from zerojax.sharding.hints import shard_tokens
from zerojax.shared import over_rows


class _Code(NamedTuple):
    """What layers must have in common for one piece of code to run them."""

    body: Graph
    inputs: tuple[str | int | None, ...]  # the stack or the slot that each comes from, if any
    results: tuple[int, ...]  # the slot of each
    constants: frozenset[int]  # the positions of the inputs that need no gradient


@dataclasses.dataclass(frozen=True)
class StageWork:
    """Each part takes the number of a unit, which is one sequence chunk of one microbatch."""

    cut: StageCut
    stacks: StageStacks
    spec: StepSpec
    chunks: int
    state: Arrays
    microbatches: PyTree  # the batch, the state that changes, and a key, with a first dim of microbatches

    def work(self) -> Work:
        """Each part is jitted so that it is traced once, though the executor calls it in several places."""
        before, block, after = (jax.jit(functools.partial(part)) for part in (self._before, self._layer, self._after))
        return Work(before, block, after, self._policy)

    @property
    def can_keep_residuals(self) -> bool:
        """Layers that differ cannot, or each would write zeros in place of what the others keep."""
        return len(self._by_code()) == 1 and not any(layer.effects for layer in self.cut.layers)

    @property
    def _policy(self) -> Any:
        remat = self.cut.layers[0].remat or "full"
        has_rankings = any(op.name in RANKINGS for op in Dataflow(self.cut.layers[0].body, enters_all=True).ops)
        return remat_policy(remat) if self.can_keep_residuals and (remat != "full" or has_rankings) else None

    def result_shapes(self) -> ResultShapes:
        by_slot = {slot: value for value, slot in self.cut.slot_of.items()}
        _, kept, layer_sums = self.cut.layers[0].results
        shapes = [by_slot[slot] for slot in sorted(by_slot)], kept, self.cut.graph.outputs.sums, layer_sums
        x, kept, *sums = jax.tree.map(lambda value: jax.ShapeDtypeStruct(value.shape, value.dtype), shapes)
        return ResultShapes(
            [jax.eval_shape(_as_floats, each) for each in x], kept, *jax.eval_shape(self._spread, sums, 0)
        )

    def _before(self, weights: Arrays, unit: jax.Array) -> list[jax.Array]:
        cut, evaluator = self.cut, self._evaluator(weights, unit)
        for op in itertools.takewhile(lambda op: op is not cut.layers[0], cut.graph.ops):
            if op.effects:
                evaluator.run(op)
        first = {slot: value for value, slot in reversed(cut.slot_of.items())}
        arrays = (
            jnp.zeros(x.shape, x.dtype) if x.producer in cut.layers else jnp.asarray(evaluator(x), x.dtype)
            for _, x in sorted(first.items())
        )
        return shard_tokens([*map(_as_floats, arrays)])

    def _layer(self, weights: Arrays, x: list[Any], past: PyTree, index: jax.Array, unit: jax.Array) -> LayerResults:
        """Layers that differ are the branches of one `switch`, so each gathers and computes only what is its own."""
        cut, groups = self.cut, self._by_code()

        def branch(code: _Code, layers: list[Layer], weights: Arrays, x: list[Any]) -> LayerResults:
            own = {name: value for name, value in zip(code.inputs, layers[0].inputs, strict=True) if name in weights}
            weights = {name: gather(own[name], weight, self.spec) for name, weight in weights.items() if name in own}
            outer, inputs = self._evaluator({}, unit), []
            outer.learn(cut.graph.inputs.past, past)
            for source, *values in zip(code.inputs, *(layer.inputs for layer in layers), strict=True):
                if source is not None:
                    inputs.append(weights[source] if isinstance(source, str) else _from_floats(x[source], values[0]))
                elif are_the_same(values):
                    inputs.append(outer(values[0]))
                else:
                    rank = jnp.array([layers.index(layer) if layer in layers else 0 for layer in cut.layers])[index]
                    inputs.append(outer.stack(values)[rank])
            if len(groups) > 1:  # JAX would compute a gradient for every input that any branch needs one for
                inputs = [jax.lax.stop_gradient(each) if i in code.constants else each for i, each in enumerate(inputs)]
            results = code.body.run(inputs)
            new = dict(zip(code.results, map(_as_floats, results.values), strict=True))
            return results._replace(values=[new.get(slot, old) for slot, old in enumerate(x)])

        branches: list[Any] = [functools.partial(branch, *group) for group in groups.items()]
        if len(groups) > 1 and not any(layer.effects for layer in cut.layers):
            # Otherwise each branch would write zeros in place of all that the others keep for their backward pass.
            branches = [jax.checkpoint(each, prevent_cse=False) for each in branches]
        number = {layer: i for i, layers in enumerate(groups.values()) for layer in layers}
        values, kept, sums = jax.lax.switch(jnp.array([*map(number.get, cut.layers)])[index], branches, weights, x)
        return LayerResults(shard_tokens(values), kept, self._spread(sums, unit))

    def _by_code(self) -> dict[_Code, list[Layer]]:
        cut, groups, backward = self.cut, collections.defaultdict(list), with_backward_pass(self.cut, self.spec)
        stack_of = {placed: name for name, stack in self.stacks.stacks.items() for placed in stack.items()}
        for index, layer in enumerate(cut.layers):
            inputs = tuple(stack_of.get((index, value), cut.slot_of.get(value)) for value in layer.inputs)
            results = tuple(cut.slot_of[value] for value in layer.results.values)
            constants = frozenset(
                i
                for i, value in enumerate(layer.inputs)
                if layer not in backward or (isinstance(inputs[i], str) and not has_gradient(value, self.spec))
            )
            groups[_Code(layer.body, inputs, results, constants)].append(layer)
        return groups

    def _after(self, weights: Arrays, x: list[jax.Array], unit: jax.Array) -> LossSums:
        cut, evaluator = self.cut, self._evaluator(weights, unit)
        evaluator.known |= {
            value: _from_floats(x[slot], value) for value, slot in cut.slot_of.items() if value.producer in cut.layers
        }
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


def _as_floats(array: jax.Array) -> jax.Array:
    """The executor differentiates all that passes between layers. Integers, such as a tokenizer's ids, pass exactly."""
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    halves = jax.lax.bitcast_convert_type(array, jnp.uint16) if array.dtype.itemsize > 2 else array
    return halves.astype(jnp.float32)


def _from_floats(array: jax.Array, like: Value) -> jax.Array:
    if jnp.issubdtype(like.dtype, jnp.inexact):
        return array
    if like.dtype.itemsize > 2:
        return jax.lax.bitcast_convert_type(array.astype(jnp.uint16), like.dtype)
    return array.astype(like.dtype)
