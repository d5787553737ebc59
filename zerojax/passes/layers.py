"""Makes each run of each layer one operation, with one body for all the layers that compute the same function.

A scan over stacked weights is first unrolled, and a stack that a Python loop indexes is taken apart in the same way, so
that a model's layers look alike however its author looped over them.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence

from zerojax.analysis.layer_bounds import LayerRun, find_runs
from zerojax.analysis.uses import scanned_inputs
from zerojax.engine.spec import StepSpec
from zerojax.errors import ConfigError
from zerojax.graph.builder import Builder, as_input, bodies, carried_inputs, replace
from zerojax.graph.graph import Graph, Layer, LayerName, LayerResults, Op, Value
from zerojax.graph.signatures import Signatures, are_the_same
from zerojax.params.layer_paths import AUTO
from zerojax.passes.indexing import indexed_layers, taking_layers
from zerojax.passes.stacks import model_path


def find_layers(graph: Graph, spec: StepSpec) -> Graph:
    """Raises if `layers.path` is a pattern that gives no layers. A graph whose front end has declared them is kept."""
    if graph.layers or spec.layers.path is None:
        return graph
    owners: dict[Value, LayerName] = {}
    opened, stacks = indexed_layers(graph, spec.layer_paths, lambda value: model_path(value, spec))
    take = taking_layers(stacks, spec.layer_paths, owners)
    flat = replace(opened, lambda op, build: take(op, build) or _unroll(op, build, spec, owners), inside_calls=False)
    weights = (value for op in flat.ops for value in op.inputs if value.sources)
    owners |= {weight: layer for weight in weights if (layer := _numbered_layer(weight, spec))}
    if runs := find_runs(flat, owners, joins_blocks=spec.stages == 1):
        return _with_layer_ops(flat, runs, spec)
    if spec.layers.path != AUTO:
        raise ConfigError(
            f"layers.path '{spec.layers.path}' gives no layers that the loss runs one after another; it should match "
            "each layer, as 'blocks/*' does, or name a stack that the model scans or indexes in a loop"
        )
    return graph


def _paths(values: Iterable[Value], spec: StepSpec) -> set[str]:
    """The model's own paths of the weights that `values` are made of."""
    return {path for value in values for name in value.sources for path in spec.params[name].model_paths}


def _unroll(op: Op, build: Builder, spec: StepSpec, owners: dict[Value, LayerName]) -> Sequence[Value] | None:
    """Opens a scan over layers, and a `checkpoint` that is around several. Adds each trip's weights to `owners`."""
    if op.name == "remat2" and len({_numbered_layer(value, spec) for value in build.new(op.inputs)} - {None}) > 1:
        return build.inline(bodies(op)[0], build.new(op.inputs))
    paths = _paths(scanned_inputs(op), spec)
    if paths.isdisjoint(spec.layer_paths.may_be_stacked):
        return None
    inputs, carried, length = build.new(op.inputs), carried_inputs(op), op.params["length"]
    shared, carry, stacks = inputs[: carried.start], inputs[carried.start : carried.stop], inputs[carried.stop :]
    name = next((owners[stack].name for stack in stacks if stack in owners), spec.layer_paths.name_of_stacks(paths))
    slices, by_trip = [build.unstack(stack) for stack in stacks], {}
    for index in range(length)[:: -1 if op.params["reverse"] else 1]:
        owners |= {each[index]: LayerName(f"{name}[{index}]", f"{name}[*]") for each in slices if each[index].sources}
        results = build.inline(bodies(op)[0], [*shared, *carry, *(each[index] for each in slices)])
        carry, by_trip[index] = results[: len(carried)], results[len(carried) :]
    return [*carry, *map(build.stack, zip(*(by_trip[index] for index in range(length)), strict=True))]


def _numbered_layer(value: Value, spec: StepSpec) -> LayerName | None:
    return spec.layer_paths.layer_of.get(model_path(value, spec) or "")


@dataclasses.dataclass(eq=False)
class _Interface:
    """What a run reads and makes, in an order on which the runs of one function agree."""

    run: LayerRun

    def __post_init__(self) -> None:
        self.made = [value for op in self.run.ops for value in op.outputs]
        inside, ops = set(self.made), set(self.run.ops)
        read = dict.fromkeys(value for op in self.run.ops for value in op.inputs if value not in inside)
        self.inputs = sorted(read, key=lambda value: value not in self.run.weights)
        self.results = {i for i, x in enumerate(self.made) if x.is_output or not ops.issuperset(x.consumers)}

    def signature(self, of_op: Signatures, spec: StepSpec) -> Hashable:
        """Equal for runs that are the same function of their inputs, and whose weights are split alike."""
        numbers = {value: number for number, value in enumerate(self.inputs + self.made)}
        kinds = (
            (str(x), x in self.run.weights, frozenset(spec.params[name].last_dims(x.ndim) for name in x.sources))
            for x in self.inputs
        )
        return *kinds, *((of_op(op), *map(numbers.get, op.inputs)) for op in self.run.ops)


def _with_layer_ops(graph: Graph, runs: list[LayerRun], spec: StepSpec) -> Graph:
    alike, of_op = collections.defaultdict(list), Signatures()
    for interface in map(_Interface, runs):
        alike[interface.signature(of_op, spec)].append(interface)
    layers = {run.ops[-1]: layer for same in alike.values() for run, layer in _sharing_a_body(same)}
    inside = {op for run in runs for op in run.ops}
    ops = [layers.get(op, op) for op in graph.ops if op in layers or op not in inside]
    return replace(dataclasses.replace(graph, ops=ops), lambda op, build: None, inside_calls=False)


def _sharing_a_body(runs: list[_Interface]) -> Iterable[tuple[LayerRun, Layer]]:
    """A constant that is the same in all the runs goes into the body. One that differs is an input."""
    first, columns = runs[0], list(zip(*(run.inputs for run in runs), strict=True))
    varying = [i for i, column in enumerate(columns) if column[0].constant is None or not are_the_same(column)]
    results = sorted(set().union(*(run.results for run in runs)))
    # The first run's constants are copied as they are, so each that differs needs a value that is not one.
    stand_ins = {columns[i][0]: as_input(*columns[i]) for i in varying}
    ops = [dataclasses.replace(op, inputs=[stand_ins.get(x, x) for x in op.inputs]) for op in first.run.ops]
    body = Builder().rebuilt(Graph(list(stand_ins.values()), ops, LayerResults([first.made[i] for i in results])))
    for each in runs:
        inputs, outputs = [each.inputs[i] for i in varying], [each.made[i] for i in results]
        fields = {
            "names": each.run.names,
            "repeat": each.run.repeat,
            "weight_count": len(each.run.weights.intersection(inputs)),
        }
        yield each.run, Layer("layer", inputs, outputs, body=body, **fields)  # type: ignore[arg-type]
