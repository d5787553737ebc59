"""Decides how a plain loss's graph divides into the three parts that pipeline stages run, or says why it cannot.

The layers are the largest run of pieces whose weights have the same shapes. What they pass on, and what they read of
the values before them, travels in a fixed list of slots. Values that depend on no weight, such as masks and random
keys, are computed again by whichever part needs them. Layers that differ in code are the branches of one `switch`.
"""

import collections
import itertools
from collections.abc import Hashable
from typing import NoReturn

import jax
import jax.numpy as jnp

from zerojax.errors import ConfigError, format_list
from zerojax.pipeline.assignment import check_layer_count
from zerojax.tracing.graph import Graph, Value
from zerojax.tracing.pieces import Piece


class StageCut:
    """Says what belongs to which part. It raises if the graph cannot be cut into `stages` x `virtual_stages`.

    Attributes:
        layers: the pieces that the stages share out.
        stacked: for each weight of a layer, under a name of its own, its value in every layer.
        outer: the weights that the other two parts read.
        slot_of: the slot of each value that passes between parts.
    """

    def __init__(self, graph: Graph, pieces: list[Piece], stages: int, virtual_stages: int = 1) -> None:
        self.graph, self._stages = graph, stages
        if callbacks := [op.name for op in graph.ops if op.name in ("pure_callback", "io_callback")]:
            self._refuse(f"it calls {callbacks[0]}, which JAX cannot run within a stage")
        if written := graph.outputs[1].params:
            self._refuse(
                f"it writes to {format_list(written)}, and a stage cannot pass that on to the next microbatch",
                "set pipeline.stages to 1, or if the write need not last, let the loss call nnx.clone(model)",
            )
        self.layers = self._choose_layers(pieces)
        check_layer_count(len(self.layers), stages, virtual_stages)
        self._check_skips(pieces)
        if moving := [path for path, value in graph.outputs[1].state.items() if value.uses_weights]:
            self._refuse(f"the loss updates {format_list(moving)} from its activations", "use LayerNorm or GroupNorm")
        by_shape = [sorted(piece.weights, key=str) for piece in self.layers]
        if odd := next((i for i, own in enumerate(by_shape) if [*map(str, own)] != [*map(str, by_shape[0])]), None):
            self._refuse_shapes(self.layers[0], self.layers[odd])
        self.stacked = {f"layer weight {i}": values for i, values in enumerate(zip(*by_shape, strict=True))}
        self._own_weights = {value: name for name, values in self.stacked.items() for value in values}
        self.outer = self._find_outer()
        self.slot_of = self._assign_slots()

    def _choose_layers(self, pieces: list[Piece]) -> list[Piece]:
        if not pieces:
            self._refuse("no layers were found in the loss", "set layers.path, or pass a zerojax.Pipeline as the loss")
        repeats = [list(group) for _, group in itertools.groupby(pieces, key=lambda piece: piece.repeat)]
        layers = max(repeats, key=lambda group: (len(group) > 1, sum(x.size for piece in group for x in piece.weights)))
        runs = collections.Counter(layer for piece in pieces for layer in piece.layers)
        if again := {layer.name: None for piece in layers for layer in piece.layers if runs[layer] > 1}:
            self._refuse(
                f"the loss runs {format_list(again)} more than once",
                "if it calls the model twice, join the inputs and call it once, and otherwise set pipeline.stages to 1",
            )
        families = {layer.family for layer in layers[0].layers}
        for piece in (piece for piece in pieces if piece not in layers and piece.layers[0].family in families):
            # A single projection of the same family, such as a head, can go before or after the layers.
            if len(layers) < self._stages or sum(value.aval.ndim > 1 for value in piece.weights) > 1:
                self._refuse_shapes(layers[0], piece)
        return layers

    def _check_skips(self, pieces: list[Piece]) -> None:
        """Only the last of a run of layers, such as an encoder, may be read further on than by the next layer."""
        owner = {op: piece for piece in pieces for op in piece.ops}
        for piece, following in itertools.pairwise(pieces):
            for value in piece.results if piece.repeat == following.repeat else ():
                readers = {owner.get(op) for op in value.consumers} - {piece, following}
                if readers and value.uses_weights and value.aval.ndim > 1:
                    names = sorted(reader.name if reader else "the code after the layers" for reader in readers)
                    self._refuse(
                        f"{piece.name} makes a {value} that skips ahead to {format_list(names)}",
                        "if that only gives a term of the loss, reduce it to a scalar right after its layer, and "
                        "otherwise set pipeline.stages to 1",
                    )

    def _find_outer(self) -> dict[str, Value]:
        """What the rest of the loss makes of the layers' weights, such as a penalty, counts as a weight of its own.

        So does a slice of another parameter, such as the first rows of a table of positions. Taking it from the
        parameter's shards needs a collective-permute, which within a stage would force lock-step.
        """
        in_layers = {source.path for value in self._own_weights for source in value.sources}
        params: dict[str, Value] = self.graph.inputs[0].params
        inside = {op for piece in self.layers for op in piece.ops}
        read = [value for op in self.graph.ops if op.is_anchored and op not in inside for value in op.inputs]
        read += [value for piece in self.layers for value in piece.inputs if value not in self._own_weights]
        derived = dict.fromkeys(
            value
            for value in [*read, *jax.tree.leaves(self.graph.outputs)]
            if any(source.path in in_layers for source in value.sources)
        )
        outer = {path: value for path, value in params.items() if path not in in_layers}
        slices = (op for op in self.graph.ops if op.name == "slice" and op.inputs[0].param in outer)
        derived |= dict.fromkeys(op.outputs[0] for op in slices)
        return outer | {f"derived weight {index}": value for index, value in enumerate(derived)}

    def _assign_slots(self) -> dict[Value, int]:
        made_by = {value: index for index, piece in enumerate(self.layers) for value in piece.results}
        read_by = {op: index for index, piece in enumerate(self.layers) for op in piece.ops}
        read = (value for piece in self.layers for value in piece.inputs if value not in self._own_weights)
        passing = [value for value in dict.fromkeys([*read, *made_by]) if value.uses_weights]
        slot_of: dict[Value, int] = {}
        slots: list[tuple[str, int]] = []  # the type of each, and the last layer that reads its present value
        for value in sorted(passing, key=lambda value: made_by.get(value, -1)):
            made = made_by.get(value, -1)
            if not jnp.issubdtype(value.aval.dtype, jnp.floating):
                maker = self.layers[made].name if made >= 0 else "the code before the layers"
                self._refuse(f"{maker} passes on a {value} that depends on weights, and only floats can pass")
            # What the last part reads of the first part's values, it computes again.
            readers = [read_by.get(op, len(self.layers) if made >= 0 else -1) for op in value.consumers]
            last = len(self.layers) if value.is_output else max(readers)
            free = (slot for slot, (kind, busy) in enumerate(slots) if kind == str(value) and 0 <= busy <= made)
            slot_of[value] = slot = next(free, len(slots))
            slots[slot : slot + 1] = [(str(value), last)]
        return slot_of

    def branches(self) -> list[list[Piece]]:
        """The layers, grouped by the code that runs them."""

        def kind(piece: Piece) -> Hashable:
            inputs = tuple(self._own_weights.get(value, self.slot_of.get(value)) for value in piece.inputs)
            return piece.signature, inputs, tuple((piece.made[x], self.slot_of.get(x)) for x in self.passed_on(piece))

        groups = collections.defaultdict(list)
        for piece in self.layers:
            groups[kind(piece)].append(piece)
        return list(groups.values())

    def passed_on(self, piece: Piece) -> list[Value]:
        return [value for value in piece.results if value in self.slot_of]

    def _refuse_shapes(self, one: Piece, other: Piece) -> NoReturn:
        own, others = (collections.Counter(map(str, piece.weights)) for piece in (one, other))
        first, second = (format_list(a - b, 3) or "no such weight" for a, b in ((own, others), (others, own)))
        self._refuse(f"the layers differ in shape: {one.name} has {first} where {other.name} has {second}")

    def _refuse(self, reason: str, fix: str = "set pipeline.stages to 1") -> NoReturn:
        raise ConfigError(f"pipeline.stages {self._stages} cannot cut this loss, since {reason}; {fix}")
