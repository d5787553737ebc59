"""Decides how a graph divides into the three parts that pipeline stages run, or says why it cannot.

The stages share out the main run of layers. What those pass on, and what they read of the values before them, travels
in a fixed list of slots. Values that depend on no weight, such as masks and random keys, are computed again by
whichever part needs them.
"""

import collections
import itertools
from collections.abc import Hashable
from typing import NoReturn

import jax
import jax.numpy as jnp

from zerojax.analysis.layer_bounds import span
from zerojax.analysis.main_run import find_main_run
from zerojax.backends.between import join_code_between
from zerojax.errors import ConfigError, format_list
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.pipeline.assignment import check_layer_count


class StageCut:
    """Says what belongs to which part. It raises if the graph cannot be cut into `stages` x `virtual_stages`.

    Attributes:
        graph: the one that it was given, with any code between the layers made a part of them.
        layers: those that the stages share out.
        weights: for each of those, the weights that no other reads, which its stage holds.
        outer: the weights that the other two parts read, by name.
        slot_of: the slot of each value that passes between parts.
    """

    def __init__(self, graph: Graph, stages: int, virtual_stages: int = 1) -> None:
        self._stages = stages
        if callbacks := [op.name for op in Dataflow(graph).ops if op.name in ("pure_callback", "io_callback")]:
            self._refuse(f"it calls {callbacks[0]}, which JAX cannot run within a stage")
        if written := graph.outputs.params:
            self._refuse(
                f"it writes to {format_list(written)}, and a stage cannot pass that on to the next microbatch",
                "set pipeline.stages to 1, or if the write need not last, let the loss call nnx.clone(model)",
            )
        if moving := [path for path, value in graph.outputs.state.items() if value.uses_weights]:
            self._refuse(
                f"the loss updates {format_list(moving)} from its activations",
                "set pipeline.stages to 1, or use layers without running statistics, such as LayerNorm or GroupNorm",
            )
        self.graph, self.layers = join_code_between(graph, self._choose_layers(graph, virtual_stages))
        self._position: dict[Op | None, int] = {layer: index for index, layer in enumerate(self.layers)}
        # The first layer's input takes the slot of the later layers', even if it depends on no weight or on no batch.
        self._carried = {
            (x.body, i) for x in self.layers for i, value in enumerate(x.inputs) if value.producer in self._position
        }
        self._check_skips()
        self.weights = {layer: self._own_weights(layer) for layer in self.layers}
        self.outer = self._find_outer()
        self.slot_of = self._assign_slots()

    def _choose_layers(self, graph: Graph, virtual_stages: int) -> list[Layer]:
        if not graph.layers:
            self._refuse(
                "no layers were found in the loss",
                "set layers.path to a pattern that matches each layer, as 'body/*' does, or pass a zerojax.Pipeline as "
                "the loss, or if the model has no run of layers, set pipeline.stages to 1. Layers that run after the "
                "loss has combined its rows do not count; for those, set batch.group, or batch.microbatches to 1",
            )
        chosen, runs = find_main_run(graph), collections.Counter(use for layer in graph.layers for use in _uses(layer))
        again = {name: None for layer in chosen for name, source in _uses(layer) if runs[name, source] > 1}
        # A lesser run that the loss repeats, such as an encoder of two inputs, goes before or after the others.
        repeated = {layer.names[0].family for layer in chosen if layer.names[0].name in again}
        weights = {weight for layer in chosen if layer.names[0].family in repeated for weight in layer.weights}
        chosen = [layer for layer in chosen if layer.names[0].family not in repeated]
        if sum(weight.size for weight in weights) > sum(weight.size for layer in chosen for weight in layer.weights):
            self._refuse(
                f"the loss runs {format_list(again)} more than once",
                "if it calls the model twice, join the inputs and call it once, and otherwise set pipeline.stages to 1",
            )
        try:
            check_layer_count(len(chosen), self._stages, virtual_stages)
        except ConfigError as error:
            raise ConfigError(
                f"{error}. The layers are {spans(chosen)}; if others were meant, set layers.path to a pattern for them"
            ) from None
        return chosen

    def _check_skips(self) -> None:
        """A skip waits in a slot for its one distant reader, and each layer keeps all the slots for its backward pass.

        So the skips together may be as large as what one layer passes to the next. A value that many layers read, such
        as a position bias, is no skip, and nor is the result of a run of like layers, such as an encoder.
        """
        skips, largest = {}, 0
        for index, (layer, following) in enumerate(itertools.pairwise(self.layers)):
            for value in (value for value in layer.results.values if value.ndim > 1):
                readers = {self._position.get(op, len(self.layers)) for op in value.consumers}
                largest = max(largest, value.size if index + 1 in readers else 0)
                distant = readers - {index + 1, index + 2}
                if len(distant) == 1 and len(readers) <= 2 and layer.repeat == following.repeat:
                    skips[value] = layer, distant.pop()
        if len(skips) > 1 and sum(value.size for value in skips) > largest:
            value, (layer, reader) = max(skips.items(), key=lambda skip: skip[0].size)
            target = self.layers[reader].label if reader < len(self.layers) else "the code after the layers"
            self._refuse(
                f"{layer.label} makes a {value} that skips ahead to {target}, and every layer would have to keep "
                f"{len(skips)} such values",
                "if each only gives a term of the loss, reduce it to a scalar right after its layer, and otherwise set "
                "pipeline.stages to 1",
            )

    def _own_weights(self, layer: Layer) -> list[Value]:
        """With those that are stored elsewhere in the model, such as its entry in a vector of gains."""
        private = (
            value
            for i, value in enumerate(layer.inputs)
            if value.sources and value.is_float and (layer.body, i) not in self._carried
            if all(op is layer for op in value.consumers if op in self._position)
        )
        return list(dict.fromkeys([*layer.weights, *private]))

    def _find_outer(self) -> dict[str, Value]:
        """What the rest of the loss makes of the layers' weights, such as a penalty, counts as a weight of its own.

        So does a slice of another parameter, such as the first rows of a table of positions. Taking it from the
        parameter's shards needs a collective-permute, which within a stage would force lock-step.
        """
        own: dict[Op, set[Value]] = {layer: set(weights) for layer, weights in self.weights.items()}
        in_layers = frozenset().union(*(value.sources for weights in own.values() for value in weights))
        readers = (op for op in self.graph.ops if op.effects or not any(value.sources for value in op.outputs))
        read = [x for op in readers for x in op.inputs if x not in own.get(op, ())]
        derived = [x for x in [*read, *jax.tree.leaves(self.graph.outputs)] if not in_layers.isdisjoint(x.sources)]
        outer = {name: value for name, value in self.graph.inputs.params.items() if name not in in_layers}
        derived += [op.outputs[0] for op in self.graph.ops if op.name == "slice" and op.inputs[0].param in outer]
        return outer | {f"derived weight {index}": value for index, value in enumerate(dict.fromkeys(derived))}

    def _assign_slots(self) -> dict[Value, int]:
        """Layers with one body use the same slots where they can, since one piece of code then runs them all."""
        count = len(self.layers)
        made_by = {value: index for index, layer in enumerate(self.layers) for value in layer.results.values}
        read = [
            value
            for layer in self.layers
            for i, value in enumerate(layer.inputs)
            if value not in self.weights[layer] and (value.uses_weights or (layer.body, i) in self._carried)
        ]
        slot_of: dict[Value, int] = {}
        slots: list[tuple[str, int]] = []  # the type of each, and the last layer that reads its present value
        usual: dict[Hashable, int] = {}  # the slot that each result of each body had last
        for value in dict.fromkeys([*(value for value in read if value not in made_by), *made_by]):
            made = made_by.get(value, -1)
            if jnp.issubdtype(value.dtype, jax.dtypes.extended):
                maker = self.layers[made].label if made >= 0 else "the code before the layers"
                self._refuse(f"{maker} passes on a {value} that depends on weights, and a random key cannot pass")
            # What the last part reads of the first part's values, it computes again.
            readers = [self._position.get(op, count if made >= 0 else -1) for op in value.consumers]
            last = count if value.is_output else max(readers, default=made + 1)
            role = (self.layers[made].body, self.layers[made].outputs.index(value)) if made >= 0 else value
            free = [slot for slot, (kind, busy) in enumerate(slots) if kind == str(value) and 0 <= busy <= made]
            slot = max(free, key=lambda slot: (slot == usual.get(role), slots[slot][1]), default=len(slots))
            slot_of[value] = usual[role] = slot
            slots[slot : slot + 1] = [(str(value), last)]
        return slot_of

    def _refuse(self, reason: str, fix: str = "set pipeline.stages to 1") -> NoReturn:
        raise ConfigError(f"pipeline.stages {self._stages} cannot cut this loss, since {reason}; {fix}")


def spans(layers: list[Layer]) -> str:
    """Names the first and the last layer of each family."""
    return format_list((span(list(run)) for _, run in itertools.groupby(layers, lambda x: x.names[0].family)), 8)


def _uses(layer: Layer) -> list[tuple[str, str]]:
    """Each name of the layer with each parameter that it reads."""
    sources = sorted({source for weight in layer.weights for source in weight.sources})
    return list(itertools.product(dict.fromkeys(name.name for name in layer.names), sources))
