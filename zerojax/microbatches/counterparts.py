"""Says how a loss changes with the number of rows: by comparing two traces of it, or by guessing from one."""

import collections
import math
from collections.abc import Callable, Hashable

import jax
import numpy as np

from zerojax.graph.builder import bodies
from zerojax.graph.constants import is_known
from zerojax.graph.graph import Graph, Op, Value

# JAX leaves these out where they would change nothing, which can depend on the number of rows.
_SOMETIMES_ABSENT = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "sharding_constraint", "copy")


class Counterparts:
    """What stands in a microbatch's graph for each operation and value of the whole batch's, also inside calls."""

    def __init__(self, whole: Graph, part: Graph) -> None:
        self.ops: dict[Op, Op] = {}
        self.values: dict[Value, Value] = {}
        self._match(whole, part)

    def has(self, op: Op) -> bool:
        return op in self.ops

    def shape(self, value: Value) -> tuple[int, ...] | None:
        """That of its counterpart, if it has one of the same rank."""
        other = self.values.get(value)
        return other.shape if other and other.ndim == value.ndim else None

    def is_resized(self, value: Value) -> bool:
        return self.shape(value) not in (None, value.shape)

    def ratio(self, constant: Value, reader: Op | None, has_rows: Callable[[Value], bool]) -> float | None:
        """The constant over its counterpart, or None if they are not in proportion."""
        other = self.values.get(constant)
        if other is None or other.constant is None or other.shape != constant.shape:
            return None
        if constant.shape or not is_known(constant):
            return 1.0
        whole, part = np.asarray(constant.constant).item(), np.asarray(other.constant).item()
        if whole == part or whole != whole:
            return 1.0
        return whole / part if whole and part and isinstance(whole / part, float) else None

    def terms(self, total: Op) -> float | None:
        """How many times as many terms each element of a `reduce_sum` has as its counterpart's."""
        other = self.ops.get(total)
        if other is None or not other.inputs[0].size:
            return None
        return total.inputs[0].size * other.outputs[0].size / (other.inputs[0].size * total.outputs[0].size)

    def _match(self, whole: Graph, part: Graph) -> None:
        theirs = _by_kind(part)
        pairs = [
            pair
            for kind, ops in _by_kind(whole).items()
            if len(theirs[kind]) == len(ops)
            for pair in zip(ops, theirs[kind], strict=True)
        ]
        self.ops.update(pairs)
        for read in ((whole.outputs, part.outputs), *((op.inputs, other.inputs) for op, other in pairs)):
            self.values.update(zip(*map(jax.tree.leaves, read), strict=False))
        for made in ((whole.inputs, part.inputs), *((op.outputs, other.outputs) for op, other in pairs)):
            self.values.update(zip(*map(jax.tree.leaves, made), strict=False))
        for inside in {x: None for op, other in pairs for x in zip(bodies(op), bodies(other), strict=False)}:
            self._match(*inside)


class Guesses(Counterparts):
    """Stands in for a second trace. It doubts whatever that could contradict, so it vouches only for plain losses."""

    def __init__(self, graph: Graph, rows: int, microbatches: int, in_model: set[Value]) -> None:
        self._rows, self._microbatches, self._in_model = rows, microbatches, in_model
        self._count = graph.outputs.sums.count
        while (op := self._count.producer) and op.name in ("stop_gradient", "convert_element_type"):
            self._count = op.inputs[0]

    def has(self, op: Op) -> bool:
        return True

    def terms(self, total: Op) -> float | None:
        return float(self._microbatches) if total.outputs[0] is self._count else None

    def shape(self, value: Value) -> tuple[int, ...] | None:
        return None if value.shape else ()

    def is_resized(self, value: Value) -> bool:
        return self._rows in value.shape and not value.uses_weights

    def ratio(self, constant: Value, reader: Op | None, has_rows: Callable[[Value], bool]) -> float | None:
        if constant.shape or not is_known(constant):
            return None if self.is_resized(constant) else 1.0
        number = np.asarray(constant.constant).item()
        if constant is self._count:
            return float(self._microbatches) if number % self._rows == 0 else 1.0
        if reader and (total := _sum_of_a_mean(reader, number)):
            return float(self._microbatches) if has_rows(total.inputs[0]) and not has_rows(total.outputs[0]) else 1.0
        is_plain = not constant.is_float or abs(number) in (0, 1) or not math.isfinite(abs(number))
        return 1.0 if is_plain or (reader and reader.outputs[0] in self._in_model) else None


def _sum_of_a_mean(op: Op, count: float) -> Op | None:
    """The sum that `op` divides by its `count`. `x.sum() / 8` may look the same, but is two calls and not one."""
    total = op.inputs[0].producer
    if not (op.name == "div" and total and total.name == "reduce_sum" and total.equation and op.equation):
        return None
    is_one_call = total.equation.source_info.traceback is op.equation.source_info.traceback
    return total if is_one_call and total.inputs[0].size == count * total.outputs[0].size else None


def _by_kind(graph: Graph) -> dict[Hashable, list[Op]]:
    """Groups operations by their names, those of the ones before them, and the last weights on the way to them.

    A difference between two graphs then unsettles only its neighbours.
    """
    kinds: dict[Hashable, list[Op]] = collections.defaultdict(list)
    maker, anchors = dict[Value, str](), dict[Value, tuple[int, frozenset[str]]]()
    for position, op in enumerate(graph.ops):
        before = tuple(maker.get(value, "") for value in op.inputs)
        weights = frozenset().union(*(value.sources for value in op.inputs))
        earlier = (anchors[value] for value in op.inputs if value in anchors)
        anchor = (position, weights) if weights else max(earlier, key=lambda each: each[0], default=(-1, weights))
        for value in op.outputs:
            maker[value], anchors[value] = before[0] if op.name in _SOMETIMES_ABSENT and before else op.name, anchor
        kinds[op.name, before, len(op.outputs), anchor[1]].append(op)
    return kinds
