"""A view of a graph that can be walked in both directions, and into and out of calls."""

import collections
from collections.abc import Callable, Iterable

import jax

from zerojax.graph.builder import bodies, carried_inputs
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.operations import PREFIX


class Dataflow:
    """A `shard_map`, whose values are shards, and zerojax's named operations stay whole, unless it `enters_all`.

    Attributes:
        ops: all the operations in order, with the insides of calls in place of the calls. Operations named `pass` take
            each value into and out of a call, which may slice or stack it. A body that layers share is there once.
        has_cycles: whether a value can reach an operation that stands before its own.
    """

    def __init__(self, graph: Graph, *, enters_all: bool = False) -> None:
        self.graph, self.has_cycles, self._enters_all = graph, False, enters_all
        self.ops: list[Op] = []
        self._seen: set[Graph] = set()
        self._add(graph)
        self.position = {op: position for position, op in enumerate(self.ops)}
        self.readers: dict[Value, list[Op]] = collections.defaultdict(list)
        self.writers: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in self.ops:
            for value in op.inputs:
                self.readers[value].append(op)
            for value in op.outputs:
                self.writers[value].append(op)

    def upstream(self, values: Iterable[Value], through: Callable[[Op], bool] = lambda op: True) -> set[Value]:
        """`values` and all that they are computed from, by the operations that `through` accepts."""
        pending = list(values)
        found = set(pending)
        while pending:
            for op in filter(through, self.writers[pending.pop()]):
                pending += [value for value in op.inputs if value not in found]
                found.update(op.inputs)
        return found

    def _add(self, graph: Graph) -> None:
        self._seen.add(graph)
        for op in graph.ops:
            is_whole = op.name == "shard_map" or op.name.startswith(PREFIX)
            insides = [] if is_whole and not self._enters_all else bodies(op)
            self.ops += [] if insides else [op]
            for body in insides:
                inputs, outputs, carried = (
                    jax.tree.leaves(body.inputs),
                    jax.tree.leaves(body.outputs),
                    carried_inputs(op),
                )
                skipped = len(op.inputs) - len(inputs)
                self._pass(op.inputs[skipped:], inputs)
                self.has_cycles |= bool(carried) or body in self._seen
                if body not in self._seen:
                    self._add(body)
                self._pass(outputs[: len(carried)], [inputs[position - skipped] for position in carried])
                self._pass(outputs, op.outputs)

    def _pass(self, sources: list[Value], targets: list[Value]) -> None:
        self.ops += [Op("pass", [source], [target]) for source, target in zip(sources, targets, strict=True)]
