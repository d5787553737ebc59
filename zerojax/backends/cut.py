"""Decides how a graph divides into the three parts that pipeline stages run, or says why it cannot.

The stages share out the largest run of layers whose weights have the same shapes. What those pass on, and what they
read of the values before them, travels in a fixed list of slots. Values that depend on no weight, such as masks and
random keys, are computed again by whichever part needs them.
"""

import collections
import itertools
import re
from typing import NoReturn

import jax

from zerojax.errors import ConfigError, format_list
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Layer, Op, Value, sliced_from
from zerojax.pipeline.assignment import check_layer_count


class StageCut:
    """Says what belongs to which part. It raises if the graph cannot be cut into `stages` x `virtual_stages`.

    Attributes:
        layers: those that the stages share out.
        stacked: for each weight of a layer, its value in every layer. If those are a whole stored stack, it has that
            stack's name, and otherwise one of its own.
        outer: the weights that the other two parts read, also by name.
        slot_of: the slot of each value that passes between parts.
    """

    def __init__(self, graph: Graph, stages: int, virtual_stages: int = 1) -> None:
        self.graph, self._stages = graph, stages
        if callbacks := [op.name for op in Dataflow(graph).ops if op.name in ("pure_callback", "io_callback")]:
            self._refuse(f"it calls {callbacks[0]}, which JAX cannot run within a stage")
        if written := graph.outputs.params:
            self._refuse(
                f"it writes to {format_list(written)}, and a stage cannot pass that on to the next microbatch",
                "set pipeline.stages to 1, or if the write need not last, let the loss call nnx.clone(model)",
            )
        self.layers = self._choose_layers(graph.layers)
        check_layer_count(len(self.layers), stages, virtual_stages)
        self._check_skips(graph.layers)
        if moving := [path for path, value in graph.outputs.state.items() if value.uses_weights]:
            self._refuse(f"the loss updates {format_list(moving)} from its activations", "use LayerNorm or GroupNorm")
        in_order = [sorted(layer.weights, key=_kind) for layer in self.layers]
        if odd := next((i for i, each in enumerate(in_order) if [*map(str, each)] != [*map(str, in_order[0])]), None):
            self._refuse_shapes(self.layers[0], self.layers[odd])
        self.stacked = {_name(i, values): values for i, values in enumerate(zip(*in_order, strict=True))}
        self.name_of = {value: name for name, values in self.stacked.items() for value in values}
        self.outer = self._find_outer()
        self.slot_of = self._assign_slots()

    def branches(self) -> list[list[Layer]]:
        """The layers, grouped by the code that runs them."""
        groups = collections.defaultdict(list)
        for layer in self.layers:
            places = (self.name_of.get(value, self.slot_of.get(value)) for value in layer.inputs + layer.outputs)
            groups[layer.body, *places].append(layer)
        return list(groups.values())

    def _choose_layers(self, layers: list[Layer]) -> list[Layer]:
        if not layers:
            self._refuse("no layers were found in the loss", "set layers.path, or pass a zerojax.Pipeline as the loss")
        repeats = [list(group) for _, group in itertools.groupby(layers, key=lambda layer: layer.repeat)]
        chosen = max(repeats, key=lambda group: (len(group) > 1, sum(x.size for each in group for x in each.weights)))
        runs = collections.Counter(name for layer in layers for name in layer.names)
        if again := {name.name: None for layer in chosen for name in layer.names if runs[name] > 1}:
            self._refuse(
                f"the loss runs {format_list(again)} more than once",
                "if it calls the model twice, join the inputs and call it once, and otherwise set pipeline.stages to 1",
            )
        families = {name.family for name in chosen[0].names}
        for layer in (layer for layer in layers if layer not in chosen and layer.names[0].family in families):
            # A single projection of the same family, such as a head, can go before or after the layers.
            if len(chosen) < self._stages or sum(value.ndim > 1 for value in layer.weights) > 1:
                self._refuse_shapes(chosen[0], layer)
        return chosen

    def _check_skips(self, layers: list[Layer]) -> None:
        """Only the last of a run of layers, such as an encoder, may be read further on than by the next layer."""
        for layer, following in itertools.pairwise(layers):
            for value in layer.outputs if layer.repeat == following.repeat else ():
                if value.ndim > 1 and (readers := set(value.consumers) - {following}):
                    names = {op.label if isinstance(op, Layer) else "the code after the layers" for op in readers}
                    self._refuse(
                        f"{layer.label} makes a {value} that skips ahead to {format_list(sorted(names))}",
                        "if that only gives a term of the loss, reduce it to a scalar right after its layer, and "
                        "otherwise set pipeline.stages to 1",
                    )

    def _find_outer(self) -> dict[str, Value]:
        """What the rest of the loss makes of the layers' weights, such as a penalty, counts as a weight of its own.

        So does a slice of another parameter, such as the first rows of a table of positions. Taking it from the
        parameter's shards needs a collective-permute, which within a stage would force lock-step.
        """
        in_layers = frozenset().union(*(value.sources for value in self.name_of))
        readers = (op for op in self.graph.ops if op.effects or not any(value.sources for value in op.outputs))
        read = [x for op in readers for x in op.inputs if not (op in self.layers and x in self.name_of)]
        derived = [x for x in [*read, *jax.tree.leaves(self.graph.outputs)] if not in_layers.isdisjoint(x.sources)]
        outer = {name: value for name, value in self.graph.inputs.params.items() if name not in in_layers}
        derived += [op.outputs[0] for op in self.graph.ops if op.name == "slice" and op.inputs[0].param in outer]
        return outer | {f"derived weight {index}": value for index, value in enumerate(dict.fromkeys(derived))}

    def _assign_slots(self) -> dict[Value, int]:
        position: dict[Op, int] = {layer: index for index, layer in enumerate(self.layers)}
        made_by = {value: index for index, layer in enumerate(self.layers) for value in layer.results.values}
        # The first layer's input takes the slot of the later layers', even if it depends on no weight.
        carried = {(x.body, i) for x in self.layers for i, value in enumerate(x.inputs) if value in made_by}
        read = [
            value
            for layer in self.layers
            for i, value in enumerate(layer.inputs)
            if value not in self.name_of and (value.uses_weights or (layer.body, i) in carried)
        ]
        slot_of: dict[Value, int] = {}
        slots: list[tuple[str, int]] = []  # the type of each, and the last layer that reads its present value
        for value in dict.fromkeys([*(value for value in read if value not in made_by), *made_by]):
            made = made_by.get(value, -1)
            if not value.is_float:
                maker = self.layers[made].label if made >= 0 else "the code before the layers"
                self._refuse(f"{maker} passes on a {value} that depends on weights, and only floats can pass")
            # What the last part reads of the first part's values, it computes again.
            readers = [position.get(op, len(position) if made >= 0 else -1) for op in value.consumers]
            last = len(position) if value.is_output else max(readers, default=made + 1)
            free = (slot for slot, (kind, busy) in enumerate(slots) if kind == str(value) and 0 <= busy <= made)
            slot_of[value] = slot = next(free, len(slots))
            slots[slot : slot + 1] = [(str(value), last)]
        return slot_of

    def _refuse_shapes(self, one: Layer, other: Layer) -> NoReturn:
        ones, others = (collections.Counter(map(str, layer.weights)) for layer in (one, other))
        first, second = (format_list(a - b, 3) or "no such weight" for a, b in ((ones, others), (others, ones)))
        self._refuse(f"the layers differ in shape: {one.label} has {first} where {other.label} has {second}")

    def _refuse(self, reason: str, fix: str = "set pipeline.stages to 1") -> NoReturn:
        raise ConfigError(f"pipeline.stages {self._stages} cannot cut this loss, since {reason}; {fix}")


def _kind(weight: Value) -> tuple[str, str]:
    """Orders a layer's weights so that like ones have the same place in every layer."""
    return str(weight), re.sub(r"\d+", "", min(weight.sources))


def _name(index: int, values: tuple[Value, ...]) -> str:
    stack = (sliced_from(values) or values)[0]
    is_whole = stack is not values[0] and stack.shape[0] == len(values)
    return stack.param if is_whole and stack.param else f"layer weight {index}"
