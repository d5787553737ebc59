"""Reads a mask as a conjunction of the conditions that the fused kernels take, without ever computing it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from zerojax.fusion.axes import KEYS, QUERIES, ROWS, Placed, Unproven, only_moves
from zerojax.graph.constants import ARITHMETIC, apply, computed, is_known
from zerojax.graph.graph import Op

_NOT_A_MASK = "its mask is not made of causality, a window, padding and segments"
_COMPARISONS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}  # as sign * (left - right) >= least


class Band(NamedTuple):
    """The query's position minus the key's is within these bounds."""

    least: float = -math.inf
    most: float = math.inf


class Segments(NamedTuple):
    """The query and the key have the same id. The `ids` have the axis of the keys."""

    ids: Placed


class Valid(NamedTuple):
    """The flag of the query, or that of the key, is `wanted`. Flags that are not booleans are assumed to be 0 or 1."""

    flags: Placed
    wanted: bool = True


Condition = Band | Segments | Valid


class Mask(NamedTuple):
    """An array that is `inside` where all the conditions hold, and elsewhere has one of the values `outside`."""

    conditions: tuple[Condition, ...]
    inside: float
    outside: frozenset[float] = frozenset()

    def readings(self) -> Iterator["Mask"]:
        """This one, and the same array by the opposite condition if there is one."""
        yield self
        match self.conditions, list(self.outside):
            case [Valid(flags, wanted)], [outside]:
                yield Mask((Valid(flags, not wanted),), outside, frozenset([self.inside]))
            case [Band(least, most)], [outside] if math.isinf(least) != math.isinf(most):
                opposite = Band(least=most + 1) if math.isinf(least) else Band(most=least - 1)
                yield Mask((opposite,), outside, frozenset([self.inside]))


def read_mask(placed: Placed) -> Mask:
    """Raises `Unproven` if it is no such array."""
    placed = placed.origin()
    value, op, has_both = placed.value, placed.value.producer, {QUERIES, KEYS} <= placed.axes.keys()
    if not placed.axes or is_known(value) or (op and op.name == "slice"):
        if (array := computed(value)) is not None and (array == array.flat[0]).all():
            return Mask((), float(array.flat[0]))
        if array is not None and has_both:
            return _from_elements(placed, array)
    if op and op.name in ARITHMETIC and has_both and (mask := _from_comparison(op, placed)):
        return mask
    if op and op.name in ARITHMETIC and (has_both or value.dtype != bool):
        try:
            return _combined(op, [read_mask(each) for each in placed.operands()])
        except Unproven:
            if has_both:
                raise
    if (
        len(placed.axes.keys() - {ROWS}) != 1
        or not placed.axes.keys() <= {ROWS, QUERIES, KEYS}
        or (value.uses_weights and value.is_float)
    ):
        raise Unproven(_NOT_A_MASK)
    if value.dtype != bool and not value.is_activation:  # such as a slope for each position
        raise Unproven(_NOT_A_MASK)
    return Mask((Valid(placed),), 1.0, frozenset([0.0]))


def _combined(op: Op, masks: list[Mask]) -> Mask:
    """The result of an elementwise operation, by its table of values."""

    def result(values: tuple[float, ...]) -> float:
        return float(apply(op, *(np.asarray(x).astype(each.dtype) for x, each in zip(values, op.inputs, strict=True))))

    found = []
    for readings in itertools.product(*(mask.readings() for mask in masks)):
        inside, *outside = map(result, itertools.product(*([each.inside, *each.outside] for each in readings)))
        if all(value == inside for value in outside):
            return Mask((), inside)
        if inside not in outside and not any(map(math.isnan, (inside, *outside))):
            found.append(Mask(tuple(x for each in readings for x in each.conditions), inside, frozenset(outside)))
    if not found:
        raise Unproven(_NOT_A_MASK)
    return max(found, key=lambda mask: mask.inside)


def _from_comparison(op: Op, placed: Placed) -> Mask | None:
    if op.name in ("eq", "ne"):
        ids = {name: x for x in map(Placed.origin, placed.operands()) for name in x.axes.keys() - {ROWS}}
        if (
            ids.keys() == {QUERIES, KEYS}
            and is_the_same_array(ids[QUERIES], ids[KEYS])
            and not ids[KEYS].value.is_float
        ):
            return Mask((Segments(ids[KEYS]),), float(op.name == "eq"), frozenset([float(op.name == "ne")]))
    if op.name not in _COMPARISONS:
        return None
    (sign, least), (left, right) = _COMPARISONS[op.name], map(Placed.origin, placed.operands())
    if left.value.producer and left.value.producer.name == "abs":  # as in abs(query - key) < window
        distance, bound = _affine(left.operands()[0]), _affine(right)
        if distance is None or bound is None or bound[:2].any() or distance.tolist() not in ([1, -1, 0], [-1, 1, 0]):
            return None
        reach = float(bound[2]) - (op.name in ("lt", "ge"))
        return Mask((Band(-reach, reach),), float(sign < 0), frozenset([float(sign > 0)]))
    one, other = _affine(left), _affine(right)
    if one is None or other is None:
        return None
    by_query, by_key, constant = (sign * (one - other)).tolist()
    if (by_query, by_key) not in ((1, -1), (-1, 1)):
        return None
    band = Band(least=least - constant) if by_query == 1 else Band(most=constant - least)
    return Mask((band,), 1.0, frozenset([0.0]))


def is_the_same_array(of_queries: Placed, of_keys: Placed) -> bool:
    """Whether the queries and the keys read one array in the same way. A loss may compute it twice."""
    axes = {KEYS if name == QUERIES else name: digit for name, digit in of_queries.axes.items()}
    pending = [(of_queries.value, of_keys.value)]
    for one, other in pending:
        if one is other or (is_known(one) and is_known(other) and np.array_equal(one.constant, other.constant)):
            continue
        first, second = one.producer, other.producer
        if not (first and second and first.name == second.name and (first.name in ARITHMETIC or only_moves(first))):
            return False
        if str(one) != str(other) or str(first.params) != str(second.params):
            return False
        pending += zip(first.inputs, second.inputs, strict=True)
    return axes == of_keys.axes and QUERIES not in of_keys.axes


def _affine(placed: Placed) -> np.ndarray | None:
    """Integers a, b and c for which the array is a * query + b * key + c."""
    placed = placed.origin()
    value, op, names = placed.value, placed.value.producer, (QUERIES, KEYS)
    if not (jnp.issubdtype(value.dtype, jnp.signedinteger) or value.is_float) or value.dtype.itemsize < 4:
        return None
    if op and op.name == "iota":
        along = [name for name, digit in placed.axes.items() if digit.dim == op.params["dimension"]]
        return (
            np.array([*(along == [name] for name in names), 0], int)
            if set(along) <= set(names) and len(along) < 2
            else None
        )
    if op and op.name in ("add", "sub", "neg", "convert_element_type"):
        terms = [_affine(each) for each in placed.operands()]
        return None if any(term is None for term in terms) else ARITHMETIC[op.name](*terms)
    if len(placed.axes) > 1 or not placed.axes.keys() <= set(names) or (array := computed(value)) is None:
        return None
    first, steps = array.flat[0], set(np.diff(array.ravel()).tolist()) or {0}
    if len(steps) > 1 or not np.isfinite(first) or first % 1 or (step := steps.pop()) % 1:
        return None
    return np.array([*(step * (name in placed.axes) for name in names), first], int)


def _from_elements(placed: Placed, array: np.ndarray) -> Mask:
    """For a mask that the model holds as a constant, if it is a band."""
    if placed.axes.keys() != {QUERIES, KEYS} or placed.axes[QUERIES].dim == placed.axes[KEYS].dim:
        raise Unproven(_NOT_A_MASK)
    array = array.reshape([size for size in array.shape if size > 1])
    array = array if placed.axes[QUERIES].dim < placed.axes[KEYS].dim else array.T
    by_distance = np.concatenate([array[0, :0:-1], array[:, 0]])
    inside = by_distance[array.shape[1] - 1]
    (places,) = np.nonzero(by_distance == inside)
    if not np.array_equal(array[1:, 1:], array[:-1, :-1]) or len(places) != places[-1] - places[0] + 1:
        raise Unproven(_NOT_A_MASK)
    least, most = (float(places[end] - array.shape[1] + 1) for end in (0, -1))
    band = Band(least if places[0] else -math.inf, most if places[-1] < len(by_distance) - 1 else math.inf)
    return Mask((band,), float(inside), frozenset(map(float, by_distance[by_distance != inside])))
