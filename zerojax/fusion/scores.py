"""Proves that a region is softmax(scale * queries @ keys, under masks) @ values, and finds those parts."""

import dataclasses
import math
from collections.abc import Hashable

import numpy as np

from zerojax.fusion.axes import KEYS, QUERIES, ROWS, WIDTH, Placed, Unproven, only_moves
from zerojax.fusion.masks import Condition, read_mask
from zerojax.fusion.regions import Region
from zerojax.graph.constants import computed
from zerojax.graph.graph import Op, Value
from zerojax.graph.moves import move
from zerojax.graph.products import free_dims
from zerojax.graph.rows import Digit, Rows

_HIDDEN = -1e3  # a score this low has no weight in float32, unless all those of its query are nearly as low


@dataclasses.dataclass
class Scores:
    """The parts of an attention.

    Attributes:
        factors: the numbers that scale the scores and are known only as the step runs, each with its exponent.
        fills: what masks set hidden scores to.
        added: what masks add to them.
    """

    queries: Placed
    keys: Placed
    values: Placed
    result: Placed
    scale: float = 1.0
    soft_cap: float | None = None
    bias: Placed | None = None
    factors: list[tuple[Value, int]] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)
    fills: list[float] = dataclasses.field(default_factory=list)
    added: list[float] = dataclasses.field(default_factory=list)

    @property
    def averages_if_all_are_hidden(self) -> bool:
        """Whether a query that sees no key gets the mean of all the values."""
        return not (self.added or self.bias) and len(set(self.fills)) == 1 and math.isfinite(self.fills[0])


def read_scores(region: Region, rows: Rows) -> Scores:
    """Raises `Unproven` if the region may compute anything else."""
    last = region.exits[0].producer
    if len(region.exits) > 1 or len(region.products) > 1 or not last or last.name != "dot_general":
        raise Unproven("more is read of its scores than one weighted sum")
    (first,), placed = region.products, _placed_values(region, rows)
    side = int(last.inputs[1] in region.inner)
    if last.inputs[1 - side] in region.inner or KEYS in placed[last.outputs[0]].axes:
        raise Unproven("its weights are not summed over the keys")
    queries, keys = sorted(_with_width(first, placed[first.outputs[0]]), key=lambda each: KEYS in each.axes)
    scores = Scores(queries, keys, *_values_and_result(last, side, placed))
    steps, value = [], _softmax_input(last.inputs[side], placed)
    while (op := value.producer) and op is not first:
        inner = [each for each in op.inputs if each in region.inner]
        if len(inner) != 1 or placed[inner[0]].axes.keys() != placed[value].axes.keys():
            raise Unproven(f"its scores pass through {op.name}")
        steps.append((op, op.inputs.index(value := inner[0])))
    for op, position in reversed(steps):
        _apply(scores, op, position, placed[op.outputs[0]])
    if not all(score <= _HIDDEN for score in scores.fills + scores.added):
        raise Unproven("its mask leaves the hidden scores some weight")
    return scores


def _placed_values(region: Region, rows: Rows) -> dict[Value, Placed]:
    """Raises if two operands of an operation disagree on where an axis goes, as after a sum without `keepdims`."""
    out = region.products[0].outputs[0]
    named: dict[Hashable, Digit] = dict(zip((QUERIES, KEYS), region.axes[out], strict=True))
    dims = {digit.dim for digit in named.values()}
    if any(digit.count != out.shape[digit.dim] for digit in named.values()):
        raise Unproven("its rows and positions share a dim")
    for dim in (dim for dim in range(out.ndim) if dim not in dims):
        of_rows = next((x for x in rows.digits.get(out, ()) if x.dim == dim and x.count == rows.count), None)
        if of_rows is None or ROWS in named:
            named[dim, 0] = Digit(dim, 1, out.shape[dim])
        else:
            span = of_rows.inner * of_rows.count
            named |= {(dim, 0): Digit(dim, span, out.shape[dim] // span), ROWS: of_rows}
            named[dim, 1] = Digit(dim, 1, of_rows.inner)
    placed = {out: Placed(out, {name: digit for name, digit in named.items() if digit.count > 1})}
    for op, value in ((each, value) for each in region.ops[1:] for value in each.outputs):
        axes: dict[Hashable, Digit] = {}
        for position, source in enumerate(op.inputs):
            for name, digit in placed[source].axes.items() if source in placed else ():
                new, *rest = move(op, position, (digit,), value)
                if rest or (isinstance(new, Digit) and axes.setdefault(name, new) != new):
                    raise Unproven(f"{op.name} rearranges its scores")
        placed[value] = Placed(value, axes)
    return placed


def _with_width(product: Op, result: Placed) -> list[Placed]:
    summed = product.params["dimension_numbers"][0]
    if len(summed[0]) != 1:
        raise Unproven("its scores are sums over several dims")
    return [
        Placed(each.value, {**each.axes, WIDTH: Digit(dim, 1, each.value.shape[dim])})
        for each, (dim,) in zip(result.operands(), summed, strict=True)
    ]


def _values_and_result(product: Op, side: int, placed: dict[Value, Placed]) -> tuple[Placed, Placed]:
    (out,), weights, values = product.outputs, placed[product.inputs[side]], product.inputs[1 - side]
    summed, free = product.params["dimension_numbers"][0], free_dims(product)[1 - side]
    widths = [dim for dim in free if values.shape[dim] > 1]
    if len(widths) != 1 or len(summed[0]) != 1 or weights.axes.keys() - placed[out].axes.keys() != {KEYS}:
        raise Unproven("its values are not one vector for each key")
    width, axes = Digit(widths[0], 1, values.shape[widths[0]]), placed[out].operands()[1 - side].axes
    return (
        Placed(values, {**axes, KEYS: weights.axes[KEYS]._replace(dim=summed[1 - side][0]), WIDTH: width}),
        Placed(out, {**placed[out].axes, WIDTH: width._replace(dim=free[width.dim])}),
    )


def _softmax_input(weights: Value, placed: dict[Value, Placed]) -> Value:
    """What `weights` are the softmax of, over the keys."""

    def made_by(value: Value, name: str) -> Op | None:
        op = _unmoved(value).producer
        return op if op and op.name == name and op.outputs[0] in placed else None

    def unshifted(value: Value) -> Value:
        """A softmax is the same if each query's scores are shifted alike."""
        while (op := made_by(value, "sub")) and op.inputs[1] in placed and KEYS not in placed[op.inputs[1]].axes:
            value = op.inputs[0]
        return _unmoved(value)

    def summed(total: Value) -> Value | None:
        op = made_by(total, "reduce_sum")
        lost = placed[op.inputs[0]].axes.keys() - placed[total].axes.keys() if op else ()
        return _unmoved(op.inputs[0]) if op and lost == {KEYS} else None

    if (quotient := made_by(weights, "div")) and (power := made_by(quotient.inputs[0], "exp")):
        if summed(quotient.inputs[1]) is power.outputs[0]:
            return unshifted(power.inputs[0])
    elif (power := made_by(weights, "exp")) and (difference := made_by(power.inputs[0], "sub")):  # of a log-softmax
        total = (logarithm := made_by(difference.inputs[1], "log")) and summed(logarithm.inputs[0])
        if total and (power := made_by(total, "exp")) and _unmoved(power.inputs[0]) is _unmoved(difference.inputs[0]):
            return unshifted(power.inputs[0])
    raise Unproven("its weights are not just a softmax over the keys")


def _unmoved(value: Value) -> Value:
    while (op := value.producer) and _keeps_values(op):
        value = op.inputs[0]
    return value


def _keeps_values(op: Op) -> bool:
    is_cast = op.name == "convert_element_type" and op.inputs[0].is_float and op.outputs[0].is_float
    return is_cast or only_moves(op) or op.name in ("name", "sharding_constraint")


def _apply(scores: Scores, op: Op, position: int, result: Placed) -> None:
    """Adds one step between the product and the softmax, whose input at `position` is the scores."""
    if op.name in ("mul", "div") and (op.name == "mul" or position == 0):
        factor, exponent = result.operands()[1 - position].origin(), 1 if op.name == "mul" else -1
        if (
            factor.axes
            or ((number := computed(factor.value)) is None and (scores.conditions or scores.soft_cap))
            or scores.bias
        ):
            raise Unproven("its scores are multiplied by more than one scale")
        if number is None:
            scores.factors.append((factor.value, exponent))
        else:
            scale = float(number.flat[0]) ** exponent if number.flat[0] else 0.0
            scores.scale, scores.fills = scores.scale * scale, [fill * scale for fill in scores.fills]
            scores.soft_cap = scores.soft_cap and scores.soft_cap * abs(scale)
            scores.added = [x * scale for x in scores.added]
    elif op.name == "select_n" and position and len(op.inputs) == 3:
        operands = result.operands()
        fill, readings = read_mask(operands[3 - position]), read_mask(operands[0]).readings()
        mask = next((mask for mask in readings if mask.inside == position - 1), None)
        if mask is None or fill.conditions:
            raise Unproven("its mask is not made of causality, a window, padding and segments")
        scores.conditions += mask.conditions
        scores.fills += [fill.inside] if mask.conditions else []
    elif op.name == "add" or (op.name == "sub" and position == 0):
        _add(scores, result.operands()[1 - position], 1 if op.name == "add" else -1)
    elif op.name == "tanh" and not (scores.conditions or scores.soft_cap or scores.bias):
        scores.soft_cap = 1.0
    elif not _keeps_values(op):
        raise Unproven(f"its scores pass through {op.name}")
    with np.errstate(over="ignore"):
        scores.fills = [float(np.asarray(fill).astype(result.value.dtype)) for fill in scores.fills]


def _add(scores: Scores, term: Placed, sign: int) -> None:
    """Adds a mask, a bias, or a sum of those."""
    try:
        mask = next(mask for mask in read_mask(term).readings() if mask.inside == 0)
    except (StopIteration, Unproven):
        while (op := (term := term.origin()).value.producer) and _is_widening(op):
            term = term._replace(value=op.inputs[0])
        if op and op.name == "add" and ROWS in term.axes:
            for each in term.operands():
                _add(scores, each, sign)
        elif scores.bias or scores.soft_cap or sign < 0 or ROWS in term.axes:
            raise Unproven("it adds a bias to its scores that no kernel takes") from None
        else:
            scores.bias = term
    else:
        scores.conditions += mask.conditions
        scores.added += [sign * added for added in mask.outside]


def _is_widening(op: Op) -> bool:
    return _keeps_values(op) and op.name == "convert_element_type" and op.inputs[0].nbytes <= op.outputs[0].nbytes
