"""Follows each parameter's dims through whatever a loss does to a weight before it multiplies by it."""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import same_dims
from zerojax.graph.graph import Op, Value
from zerojax.graph.products import DOTS, PRODUCTS

_INDEXING = ("gather", "dynamic_slice")
_SAME_ELEMENTS = ("convert_element_type", "reshape", "squeeze", "transpose", "sharding_constraint", "pass")


class View(NamedTuple):
    """A value as a cast, a slice, a reshape or an elementwise function of a parameter."""

    path: str
    dims: tuple[frozenset[int], ...]  # for each dim of the value, those of the parameter that run along it

    def along(self, dims: tuple[int, ...]) -> frozenset[int]:
        return frozenset().union(*(self.dims[dim] for dim in dims))

    @property
    def rank(self) -> int:
        """How many of the parameter's dims are left."""
        return len(frozenset().union(*self.dims))


class Views:
    """The views of each value in which at least two dims of a parameter are left, and so perhaps a matrix.

    Attributes:
        tables: the parameters of which the loss looks up single rows, by ids or by one-hot vectors.
    """

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self.tables: set[str] = set()
        self._views: dict[Value, list[View]] = {}
        for path, param in flow.graph.inputs.params.items():
            self._add(param, View(path, tuple(frozenset([dim]) for dim in range(param.ndim))))
        is_growing = True
        while is_growing:
            is_growing = sum(map(self._follow, flow.ops)) > 0 and flow.has_cycles

    def of(self, value: Value) -> list[View]:
        return self._views.get(value, [])

    def is_weight(self, value: Value) -> bool:
        return bool(value.sources or self.of(value))

    def is_look_up(self, op: Op, position: int) -> bool:
        """Whether `op` picks from this input by ids that are not constants."""
        if op.name in DOTS:
            return self._is_one_hot(op.inputs[1 - position])
        return op.name == "gather" and op.inputs[1].is_activation

    def _add(self, value: Value, view: View) -> bool:
        if view.rank < 2 or view in self.of(value):
            return False
        self._views.setdefault(value, []).append(view)
        return True

    def _follow(self, op: Op) -> int:
        """Gives the outputs of `op` the views of its inputs, and returns how many are new."""
        added = 0
        for position, source in enumerate(op.inputs[:1] if op.name in _INDEXING else op.inputs):
            if not self.of(source):
                continue
            is_look_up = self.is_look_up(op, position)
            if contracts(op) and not is_look_up:
                continue
            for (target, pairs), view in itertools.product(_moves(op, position), self.of(source)):
                dims = (view.along(tuple(old for old, new in pairs if new == dim)) for dim in range(target.ndim))
                moved = View(view.path, tuple(dims))
                if is_look_up and moved.rank < 2:
                    self.tables.add(view.path)
                if is_look_up or self._stays_a_weight(op, source, view):
                    added += self._add(target, moved)
        return added

    def _stays_a_weight(self, op: Op, source: Value, view: View) -> bool:
        """A weight may be scaled by a number, or get noise or a mask. Mixed with other activations, it becomes one."""
        mixed = [x for x in op.inputs if x.is_float and x.is_activation and x.ndim and not self.of(x)]
        if not mixed or _is_pairwise(op):
            return True
        fills_the_result = all(view.dims) and source.shape == op.outputs[0].shape
        return fills_the_result and not any(x.uses_batch for x in mixed)

    def _is_one_hot(self, value: Value) -> bool:
        same = self._flow.upstream([value], lambda op: op.name in _SAME_ELEMENTS)
        makers = [op for x in same for op in self._flow.writers[x] if op.name not in _SAME_ELEMENTS]
        return bool(makers) and all(op.name == "eq" and sum(x.is_activation for x in op.inputs) == 1 for op in makers)


def contracts(op: Op) -> bool:
    """Whether `op` is a product that sums over a dim. An einsum may also spell an elementwise or an outer product."""
    return op.name in PRODUCTS and (op.name not in DOTS or bool(op.params["dimension_numbers"][0][0]))


def _is_pairwise(op: Op) -> bool:
    """Whether it hands on several arrays side by side, as a barrier or a transfer does."""
    return len(op.inputs) > 1 and [x.shape for x in op.inputs] == [x.shape for x in op.outputs]


def _moves(op: Op, position: int) -> Iterator[tuple[Value, list[tuple[int, int]]]]:
    """The outputs that one input reaches, each with pairs of a dim of the input and a dim that it becomes."""
    source = op.inputs[position]
    if _is_pairwise(op):
        yield op.outputs[position], [(dim, dim) for dim in range(source.ndim)]
    elif op.name == "squeeze":
        left = [dim for dim in range(source.ndim) if dim not in op.params["dimensions"]]
        yield op.outputs[0], [(old, new) for new, old in enumerate(left)]
    elif op.name == "reshape":
        order = op.params["dimensions"] or range(source.ndim)
        overlaps = _overlaps([source.shape[dim] for dim in order], list(op.outputs[0].shape))
        yield op.outputs[0], [(order[old], new) for old, new in overlaps]
    else:
        pairs: dict[Value, list[tuple[int, int]]] = {target: [] for target in op.outputs}
        for group in same_dims(op):
            olds = [dim for value, dim in group if value is source]
            for old, (target, new) in itertools.product(olds, group):
                is_one_of_many = target.shape[new] == 1 < source.shape[old] and op.name != "pass"
                if target in pairs and not is_one_of_many:
                    pairs[target].append((old, new))
        yield from pairs.items()


def _overlaps(before: list[int], after: list[int]) -> list[tuple[int, int]]:
    """The pairs of dims, of two shapes of one size, that share a factor of the row-major index."""
    old_spans, new_spans = (
        list(enumerate(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1))))
        for shape in (before, after)
    )
    return [
        (old, new)
        for (old, one), (new, other) in itertools.product(old_spans, new_spans)
        if max(one[0], other[0]) < min(one[1], other[1])
    ]
