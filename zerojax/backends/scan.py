"""Runs a loss's graph with each layer under `jax.checkpoint`, gathering its weights only while it runs.

Consecutive layers with one body become a `scan` over their stacked weights, which keeps the program small and lets XLA
gather the next layer's weights while this one runs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.backends.remat import layer_input, remat_policy
from zerojax.backends.weights import gather, is_trained, like_a_parameter, stored_at
from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Evaluator, Graph, Layer, LayerResults, LossInputs, LossOutputs, Value, sliced_from
from zerojax.graph.signatures import are_the_same
from zerojax.loss import LossSums, add_layer_sums
from zerojax.metrics import combine, combine_stacked
from zerojax.offload.fetch import read_layer, with_grad_sink
from zerojax.params.spec import ParamSpec, ParamSpecs
from zerojax.params.trees import Arrays

# Bytes on a device. The backward pass frees each scan's stacked weights before it makes the next one's gradients, so
# weights that are not stored as a stack are copied at no more cost than this.
_LARGEST_COPY = 2**30


def run_by_scans(graph: Graph, spec: StepSpec, inputs: LossInputs, masters: Arrays) -> LossOutputs:
    """The graph's outputs. A layer may read its weights from `masters`, in place of the casts of them in `inputs`.

    A stack of weights may come as the list of its layers, which unrolled layers then read without a copy.
    """
    apart = {name: layers for name, layers in inputs.params.items() if isinstance(layers, list)}
    whole = inputs.params | {name: jnp.stack(layers) for name, layers in apart.items()}
    runner = _Runner(spec, masters, Evaluator(graph.inputs, inputs._replace(params=whole)))
    for op in graph.ops:
        if op.name == "unstack" and op.params["axis"] == 0 and op.inputs[0].param in apart:
            runner.outer.learn(op.outputs, apart[op.inputs[0].param or ""])
    groups, layer_sums = {group[0]: group for group in group_into_scans(graph.layers, spec.params)}, []
    for op in graph.ops:
        if isinstance(op, Layer):
            layer_sums += [runner.run(groups[op])] if op in groups else []
        elif op.effects or any(value.is_activation for value in op.outputs):  # the others run if they are needed
            runner.outer.run(op)
    outputs = runner.outer(graph.outputs)
    return outputs._replace(sums=add_layer_sums(outputs.sums, functools.reduce(combine, layer_sums or [None])))


def group_into_scans(layers: list[Layer], params: ParamSpecs) -> Iterator[list[Layer]]:
    """Groups consecutive layers that one scan can run. Frozen layers are apart, so they may need no backward pass."""

    def kind(layer: Layer) -> Hashable:
        return layer.repeat, layer.body, layer.remat, *(is_trained(weight, params) for weight in layer.weights)

    for _, group in itertools.groupby(layers, key=kind):
        alike, length = list(group), 1
        copied = [x for x in _by_input(alike) if x[0].sources and not (sliced_from(x) or are_the_same(x))]
        if alike[0].remat and _carried(alike) is not None and all(_is_cheap_to_copy(x[0], params) for x in copied):
            scans = math.ceil(sum(len(x) * _bytes_on_a_device(x[0], params) for x in copied) / _LARGEST_COPY)
            length = math.ceil(len(alike) / max(scans, 1))
        yield from (alike[start : start + length] for start in range(0, len(alike), length))


def _by_input(layers: list[Layer]) -> list[tuple[Value, ...]]:
    return list(zip(*(layer.inputs for layer in layers), strict=True))


def _bytes_on_a_device(weight: Value, params: ParamSpecs) -> float:
    param = params[min(weight.sources)]
    return weight.nbytes * param.placements.resident.bytes_per_device("int8") / math.prod(param.shape)


def _is_cheap_to_copy(weight: Value, params: ParamSpecs) -> bool:
    """That is so only for shards that are on the devices."""
    held = (params[name].placements for name in weight.sources)
    return all(
        not each.resident.host
        and each.master.sharding.mesh.size > 1
        and (any(each.resident.axes) or not any(each.update.axes))
        for each in held
    )


def _carried(layers: list[Layer]) -> dict[int, int] | None:
    """For each input that comes from the layer before, its position there. None if values pass in any other way."""
    carried = {}
    for position, values in enumerate(_by_input(layers)):
        if any(value.producer in layers for value in values):
            pairs = zip(layers, values[1:], strict=False)
            sources = {before.outputs.index(value) if value.producer is before else None for before, value in pairs}
            if len(sources) > 1 or (source := sources.pop()) is None:
                return None
            carried[position] = source
    return carried


@dataclasses.dataclass(frozen=True)
class _Runner:
    spec: StepSpec
    masters: Arrays
    outer: Evaluator

    def run(self, layers: list[Layer]) -> LossSums | None:
        """Adds the layers' results to what `outer` knows, and returns their sums."""
        if len(layers) > 1:
            return self._scan(layers)
        (layer,), arrays = layers, self.outer(layers[0].inputs)
        run = functools.partial(self._alone, layer)
        results = jax.checkpoint(run, policy=_policy(layer))(arrays) if layer.remat else layer.body.run(arrays)
        self.outer.learn(layer.outputs, results)
        return results.sums

    def _alone(self, layer: Layer, arrays: list[Any]) -> LayerResults:
        inputs, params = dict(enumerate(arrays)), self.spec.params
        flowing = [i for i, value in enumerate(layer.inputs) if value.is_activation and value.uses_weights]
        inputs |= {i: layer_input(inputs[i], layer.offloads_input) for i in flowing}
        stored = {i: stored_at(value, params) for i, value in enumerate(layer.inputs) if value.sources}
        on_host = {
            i: self.masters[x.name]
            for i, (x, _) in stored.items()
            if x and x.name in self.masters and x.placements.resident.host
        }
        if on_host:  # or XLA would start all the layers' transfers at the beginning of the step
            on_host, activations = jax.lax.optimization_barrier((on_host, {i: inputs[i] for i in flowing}))
            inputs |= activations
        inputs |= {i: self._own_copy(*stored[i], inputs[i], on_host.get(i)) for i in stored}
        if on_host:  # transposed, this makes XLA finish a layer's weight gradients before it goes to the next layer
            tied = flowing + [i for i in on_host if is_trained(layer.inputs[i], params)]
            inputs |= jax.lax.optimization_barrier({i: inputs[i] for i in tied})
        return self._apply(layer, inputs)

    def _own_copy(self, param: ParamSpec | None, index: int | None, weight: jax.Array, master: Any) -> jax.Array:
        """Without the barrier, the partitioner gathers the weight once, outside the checkpoint, and keeps it."""
        if param is None:
            return jax.lax.optimization_barrier(weight)
        held, dtype = param.placements, self.spec.compute_dtype
        if master is not None:
            fetched = param.cast(master, dtype) if index is None else read_layer(param, master, index, dtype)
            weight = with_grad_sink(fetched, weight)
        elif param.update.trainable and held.resident.axes != held.accumulator.axes:
            return weight  # behind a barrier, its gradient would be all-reduced and then sliced
        return jax.lax.optimization_barrier(
            (held.resident if index is None else held.resident.layer()).constrain(weight)
        )

    def _scan(self, layers: list[Layer]) -> LossSums | None:
        first, last, carried, columns = (
            layers[0],
            layers[-1],
            _carried(layers) or {},
            dict(enumerate(_by_input(layers))),
        )
        shared = {i: self.outer(x[0]) for i, x in columns.items() if i not in carried and are_the_same(x)}
        own = {i: x for i, x in columns.items() if i not in carried | shared}
        from_masters = {
            i: stored_at(columns[i][0], self.spec.params) for i in own if self._reads_master(first, columns[i])
        }
        kept = _stacked_results(layers, set(carried.values()))

        # In straight code XLA would merge what is computed again with its first result, and keep that. It may do so
        # only for the weights' gathers.
        @functools.partial(jax.checkpoint, policy=_policy(first), prevent_cse=first.is_unrolled and (True, False))
        def trip(carry: dict[int, Any], sliced: tuple[dict[int, Any], jax.Array]) -> tuple[dict[int, Any], Any]:
            inputs = shared | sliced[0] | layer_input(carry, first.offloads_input)
            for i, (param, start) in from_masters.items():
                assert param and start is not None
                weight = read_layer(param, self.masters[param.name], start + sliced[1], self.spec.compute_dtype)
                inputs[i] = with_grad_sink(weight, inputs[i])
            values, _, sums = self._apply(first, inputs)
            return {i: values[source] for i, source in carried.items()}, ({i: values[i] for i in kept}, sums)

        # On GPUs, XLA peels the first layer's backward pass off the loop. Fused into an embedding's gradient, it would
        # keep all the layers' inputs alive beside that gradient.
        start = {i: jax.lax.optimization_barrier(self.outer(first.inputs[i])) for i in carried}
        if first.is_unrolled:
            carry, (stacks, sums) = self._unrolled(jax.jit(trip), start, own, len(layers))
        else:
            stacked = {i: self._stack(x) for i, x in own.items()}
            carry, (stacks, sums) = jax.lax.scan(trip, start, (stacked, jnp.arange(len(layers))))
        for i, stack in stacks.items():
            self.outer.learn([layer.outputs[i] for layer in layers], jnp.unstack(stack))
        self.outer.learn({i: last.outputs[source] for i, source in carried.items()}, carry)
        return combine_stacked(sums)

    def _unrolled(self, trip: Any, carry: dict[int, Any], columns: dict[int, tuple[Value, ...]], count: int) -> Any:
        """What a scan gives, in straight code."""
        trained = [i for i, values in columns.items() if is_trained(values[0], self.spec.params)]
        inputs = [
            {i: jnp.asarray(self.outer(x[index]), x[0].dtype) for i, x in columns.items()} for index in range(count)
        ]
        results, floats = [], [i for i, x in carry.items() if jnp.issubdtype(x.dtype, jnp.inexact)]
        for index, own in enumerate(inputs):
            # Transposed, this makes XLA finish a layer's weight gradients within the backward pass of the two before.
            # It would otherwise put them all off, and keep what they are made of.
            for following in inputs[index + 2 : index + 3]:
                tied = jax.lax.optimization_barrier(({i: following[i] for i in trained}, {i: carry[i] for i in floats}))
                following |= tied[0]
                carry = carry | tied[1]
            frozen = {i: jax.lax.stop_gradient(x) for i, x in own.items() if columns[i][0].sources and i not in trained}
            carry, result = trip(carry, (own | frozen, jnp.int32(index)))
            results.append(result)
        return carry, jax.tree.map(lambda *each: jnp.stack(each), *results)

    def _stack(self, values: Sequence[Value]) -> jax.Array:
        stack, params = self.outer.stack(values), self.spec.params
        if values[0].sources and not sliced_from(values) and (param := like_a_parameter(values[0], params)):
            stack = param.placements.resident.stacked(stack.shape).constrain(stack)
        return jax.lax.stop_gradient(stack) if values[0].sources and not is_trained(values[0], params) else stack

    def _reads_master(self, layer: Layer, values: Sequence[Value]) -> bool:
        """Whether each layer casts its own slice of a stack's master weights as it runs.

        The stack in the compute dtype then only collects the gradient, and the compiler never makes it. With `none`,
        the backward pass would keep every layer that was read.
        """
        param = stored_at(values[0], self.spec.params)[0] if sliced_from(values) and layer.remat != "none" else None
        if not param or param.name not in self.masters or param.placements.working or param.placements.master.axes[0]:
            return False
        return param.placements.master.host or param.dtype != values[0].dtype

    def _apply(self, layer: Layer, inputs: dict[int, Any]) -> LayerResults:
        values = enumerate(layer.body.inputs)
        return layer.body.run([gather(x, inputs[i], self.spec) if x.sources else inputs[i] for i, x in values])


def _policy(layer: Layer) -> Any:
    return remat_policy(layer.remat, layer.offloads_input)


def _stacked_results(layers: list[Layer], carried: set[int]) -> list[int]:
    """The positions of the results that a scan must keep from every trip, such as skips and batch statistics."""

    def is_read_outside(layer: Layer, position: int, value: Value) -> bool:
        is_last_carry = position in carried and layer is layers[-1]
        return not is_last_carry and (value.is_output or any(op not in layers for op in value.consumers))

    return sorted({i for layer in layers for i, x in enumerate(layer.results.values) if is_read_outside(layer, i, x)})
