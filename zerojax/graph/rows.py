"""Follows the rows of the batch through a loss, to the dim of each value that holds them.

This decides only how activations are sharded, so it takes the likeliest reading of an operation. Where one hides which
elements belong to which row, the rows are no longer followed.
"""

import math
from typing import NamedTuple

import jax

from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import REDUCTIONS, is_reshape, ranges_taken, same_dims
from zerojax.graph.graph import Op, Value
from zerojax.graph.products import DOTS
from zerojax.shared import rows_of


class Digit(NamedTuple):
    """A digit of the number of a row or group. It is `index // inner % count`, by the index along `dim`."""

    dim: int
    inner: int
    count: int  # type: ignore[assignment]


Digits = tuple[Digit, ...]


class Rows:
    """Where the rows are in each value of a loss.

    Attributes:
        count: the number of rows.
        digits: by value. One that is made from a sum over all the rows has none. One that is not followed is absent.
    """

    def __init__(self, flow: Dataflow) -> None:
        batch = jax.tree.leaves(rows_of(flow.graph.inputs.batch))
        self.count = batch[0].shape[0]
        self.digits: dict[Value, Digits] = {
            x: (Digit(0, 1, self.count),) for x in batch if self.count > 1 and x.shape[:1] == (self.count,)
        }
        for op in flow.ops * (2 if flow.has_cycles else 1):
            followed = [value for value in op.inputs if self.digits.get(value)]
            for out in op.outputs if any(value in self.digits for value in op.inputs) else ():
                digits = self._follow(op, followed, out) if followed else ()
                if digits or (digits is not None and out not in self.digits):
                    self.digits[out] = digits

    def dim(self, value: Value) -> int | None:
        """The dim that holds the rows, alone or merged with others. If several do, it is the first."""
        return min((digit.dim for digit in self.digits.get(value, ())), default=None)

    def _follow(self, op: Op, followed: list[Value], out: Value) -> Digits | None:
        if is_reshape(op):
            return reshaped(self.digits[followed[0]], followed[0].shape, out.shape)
        new_dims = {place: dim for same in same_dims(op) for value, dim in same if value is out for place in same}
        if op.name == "gather" and op.inputs[1] in followed:
            followed = op.inputs[1:]
        for value in followed:
            moved = [_moved(op, value, x, out, new_dims.get((value, x.dim))) for x in self.digits[value]]
            if all(moved):
                return tuple(filter(None, moved))
            if op.name in (*REDUCTIONS, *DOTS):
                return ()
        return None


def _moved(op: Op, source: Value, digit: Digit, out: Value, dim: int | None) -> Digit | None:
    """What a digit of `source` becomes in `out`, whose `dim` runs along the same thing."""
    before, period = source.shape[digit.dim], digit.inner * digit.count
    if dim is None:
        if op.name != "gather" or source is not op.inputs[0]:
            return None
        # With as many ids as rows, this is nearly always x[jnp.arange(len(x)), labels].
        by_id = [dim for dim in range(out.ndim) if dim not in op.params["dimension_numbers"].offset_dims]
        return digit._replace(dim=by_id[0]) if by_id and out.shape[by_id[0]] == before else None
    after = out.shape[dim]
    if before == after or (op.name == "concatenate" and all(x.shape[dim] % period == 0 for x in op.inputs)):
        return digit._replace(dim=dim)
    if op.name not in ("slice", "split"):
        return None
    ranges = ranges_taken(op, dim)
    if ranges and all(bound % period == 0 for bound in ranges[op.outputs.index(out)]):
        return digit
    if not ranges and before % after == 0 and digit.inner % (before // after) == 0:  # with a stride
        return digit._replace(inner=digit.inner * after // before)
    return Digit(dim, 1, after) if after > 1 else None


def reshaped(digits: Digits, before: tuple[int, ...], after: tuple[int, ...]) -> Digits | None:
    spans: list[tuple[int, int]] = []  # the strides in the flattened array from which, and up to which, groups change
    for low, count in sorted((digit.inner * math.prod(before[digit.dim + 1 :]), digit.count) for digit in digits):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == low else low, low * count))
    found = []
    for low, high in spans:
        for dim, size in enumerate(after):
            stride = math.prod(after[dim + 1 :])
            start, stop = max(low, stride), min(high, stride * size)
            if start < stop:
                if start % stride or stop % start or start % low:
                    return None
                found.append(Digit(dim, start // stride, stop // start))
    return tuple(found) or None
