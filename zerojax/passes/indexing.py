"""Rewrites a Python loop's indexing of stacks, so that their layers look like those of an unrolled scan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zerojax.analysis.indexed_stacks import IndexedStack, find_indexed_layers
from zerojax.graph.builder import Builder, Rule, bodies, replace
from zerojax.graph.graph import Evaluator, Graph, LayerName, Op, Value
from zerojax.params.layer_paths import LayerPaths


def indexed_layers(
    graph: Graph, paths: LayerPaths, path_of: Callable[[Value], str | None]
) -> tuple[Graph, list[list[IndexedStack]]]:
    """The stacks of each run of layers, after a graph that indexes them outside any layer's own `checkpoint`."""
    if any(map(_slices_within, graph.ops)):
        opened = replace(graph, _slice_first, inside_calls=False)
        if runs := find_indexed_layers(opened, paths, path_of):
            return opened, runs
    return graph, find_indexed_layers(graph, paths, path_of)


def taking_layers(runs: list[list[IndexedStack]], paths: LayerPaths, owners: dict[Value, LayerName]) -> Rule:
    """A rule that takes all the layers of an indexed stack from one `unstack`, and adds them to `owners`."""
    names = {stack.value: paths.name_of_stacks({x.path for x in run}) for run in runs for stack in run}
    taken = {value: (stack.value, index) for run in runs for stack in run for value, index in stack.taken.items()}
    slices: dict[Value, list[Value]] = {}

    def layer(value: Value, build: Builder) -> Value:
        stack, index = taken[value]
        if stack not in slices:
            slices[stack], name = build.unstack(build.new(stack)), names[stack]
            owners.update((each, LayerName(f"{name}[{i}]", f"{name}[*]")) for i, each in enumerate(slices[stack]))
        return slices[stack][index]

    def rule(op: Op, build: Builder) -> Sequence[Value] | None:
        if op.name == "squeeze" and op.inputs[0] in taken:
            whole = layer(op.inputs[0], build)
            return [whole] if whole.shape == op.outputs[0].shape else None
        if not op.outputs or op.outputs[0] not in taken:
            return None
        layers = [layer(value, build) for value in op.outputs]
        if layers[0].shape == op.outputs[0].shape:
            return layers
        return [build.call(functools.partial(_part_of_layer, op), *layers)]

    return rule


def _part_of_layer(op: Op, layer: jax.Array) -> jax.Array:
    """What `op` takes of a stack, from the one layer that it reads."""
    if op.name != "slice":
        return layer.reshape(op.outputs[0].shape)
    starts, limits, strides = (op.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return jax.lax.slice(layer, starts[1:], limits[1:], strides and strides[1:])[None]


def _slices_within(call: Op) -> list[Value]:
    """What a `checkpoint` takes of single indices of the weights that it is given."""
    found = []
    for op in (op for x in (bodies(call)[0].inputs if call.name == "remat2" else ()) for op in x.consumers):
        if op.name in ("slice", "dynamic_slice") and op.outputs[0].sources and op.outputs[0].shape[:1] == (1,):
            readers = op.outputs[0].consumers
            found += readers[0].outputs if [reader.name for reader in readers] == ["squeeze"] else op.outputs
    return list(dict.fromkeys(found))


def _slice_first(call: Op, build: Builder) -> Sequence[Value] | None:
    """The same `checkpoint`, given those slices."""
    if not (slices := _slices_within(call)):
        return None
    (body,), params = bodies(call), call.params
    sliced = {x for x in body.inputs if x.sources} - _read_without(body, slices)

    def inside(rest: list[Any], taken: list[Any]) -> list[Any]:
        evaluator = Evaluator(([x for x in body.inputs if x not in sliced], slices), (rest, taken))
        for op in (op for op in body.ops if op.effects):
            evaluator.run(op)
        return evaluator(body.outputs)

    def outside(*arrays: Any) -> list[Any]:
        rest = [array for x, array in zip(body.inputs, arrays, strict=True) if x not in sliced]
        prevents_cse = any(jax.tree.leaves(params["prevent_cse"]))
        checkpointed = jax.checkpoint(inside, policy=params["policy"], prevent_cse=prevents_cse)
        return checkpointed(rest, Evaluator(body.inputs, arrays)(slices))

    return build.call(outside, *build.new(call.inputs))


def _read_without(body: Graph, known: list[Value]) -> set[Value]:
    """The values that `body` needs if these are `known`."""
    needed = set(body.outputs).difference(known)
    for op in reversed(body.ops):
        if op.effects or not needed.isdisjoint(op.outputs):
            needed.update(value for value in op.inputs if value not in known)
    return needed
