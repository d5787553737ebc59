"""Follows the rows of the batch through a loss, to the dim of each value that holds them.

Rows are followed as whole groups of consecutive ones. Where an operation hides which elements belong to which group,
they are no longer followed.
"""

import math
from typing import NamedTuple

import jax

from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import REDUCTIONS, is_reshape, ranges_taken, same_dims
from zerojax.graph.graph import Op, Value
from zerojax.graph.products import DOTS
from zerojax.shared import rows_of

_ALONG_DIMS = ("rev", "sort", "top_k", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


class Digit(NamedTuple):
    """A digit of a group's number. It is `index // inner % count`, for an element's index along `dim`."""

    dim: int
    inner: int
    count: int  # type: ignore[assignment]


Digits = tuple[Digit, ...]


class Rows:
    """Where the groups of `group` rows are in each value of a loss.

    Attributes:
        count: the number of rows.
        digits: by value. One that is made from a sum over all the rows has none. One that is not followed is absent.
        mixing: the operations that combine different groups, other than by adding them all up.
    """

    def __init__(self, flow: Dataflow, group: int = 1) -> None:
        batch = jax.tree.leaves(rows_of(flow.graph.inputs.batch))
        self.count = batch[0].shape[0]
        self.digits: dict[Value, Digits] = {
            x: (Digit(0, group, self.count // group),) for x in batch if self.count > group
        }
        self.mixing: set[Op] = set()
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
            return _reshaped(self.digits[followed[0]], followed[0].shape, out.shape)
        new_dims = {place: dim for same in same_dims(op) for value, dim in same if value is out for place in same}
        if op.name == "gather" and op.inputs[1] in followed:
            followed = op.inputs[1:]
        results = []
        for value in followed:
            moved = [self._moved(op, value, x, out, new_dims.get((value, x.dim))) for x in self.digits[value]]
            if all(moved):
                results.append(tuple(filter(None, moved)))
            elif op.name in (*REDUCTIONS, *DOTS):
                results.append(())
                if any(moved) or (value.uses_weights and op.name not in ("reduce_sum", *DOTS)):
                    self.mixing.add(op)  # as in x.reshape(-1, 8).mean(1), and x.max(0)
        is_elementwise = op.name != "pass" and not op.params.keys() - {"accuracy", "out_dtype"}
        if len(set(results)) > 1 and (op.name in DOTS or (is_elementwise and all(len(x) == 1 for x in results))):
            self.mixing.add(op)  # as in x @ x.T, and x[:, None] - x[None]
        return results[0] if results else None

    def _moved(self, op: Op, source: Value, digit: Digit, out: Value, dim: int | None) -> Digit | None:
        """What a digit of `source` becomes in `out`, whose `dim` runs along the same thing."""
        if dim is None:
            if op.name == "unstack":
                self.mixing.add(op)
            return self._gathered(op, digit) if op.name == "gather" and source is op.inputs[0] else None
        before, after, period = source.shape[digit.dim], out.shape[dim], digit.inner * digit.count
        if op.name in _ALONG_DIMS:
            along = op.params.get("dimensions", [op.params.get("dimension", op.params.get("axis", source.ndim - 1))])
            if digit.dim in along:
                self.mixing.add(op)
        if before == after or (op.name == "concatenate" and all(x.shape[dim] % period == 0 for x in op.inputs)):
            return digit._replace(dim=dim)
        if op.name not in ("slice", "split"):
            return None
        ranges = ranges_taken(op, dim)
        if ranges and all(bound % period == 0 for bound in ranges[op.outputs.index(out)]):
            return digit
        if not ranges and before % after == 0 and digit.inner % (before // after) == 0:  # with a stride
            return digit._replace(inner=digit.inner * after // before)
        # One row of an input is a way to read a value that all rows repeat.
        if after > 1 or len(self.digits[source]) > 1 or digit.count <= 2 or source.uses_weights:
            self.mixing.add(op)
        return Digit(dim, 1, after) if after > 1 else None

    def _gathered(self, gather: Op, digit: Digit) -> Digit | None:
        """For a gather that picks among the rows."""
        (source, ids), (out,) = gather.inputs, gather.outputs
        by_id = [dim for dim in range(out.ndim) if dim not in gather.params["dimension_numbers"].offset_dims]
        taken = out.shape[by_id[0]] if by_id else 1
        if len(self.digits[source]) > 1 or 1 < taken < digit.count or (taken > 1 and ids.uses_state):
            self.mixing.add(gather)  # such as a random permutation
        # With as many ids as rows, this is nearly always x[jnp.arange(len(x)), labels].
        return digit._replace(dim=by_id[0]) if by_id and taken == source.shape[digit.dim] else None


def _reshaped(digits: Digits, before: tuple[int, ...], after: tuple[int, ...]) -> Digits | None:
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
