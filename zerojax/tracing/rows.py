"""Follows the rows of the batch through a loss, to find where it compares rows that microbatches may part.

Rows are followed as whole groups of `batch.group`. Where an operation hides which elements belong to which group, they
are no longer followed, so this may miss a comparison.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from zerojax.shared import rows_of
from zerojax.tracing.graph import Graph, Op, Value, look_inside, without_dead_code


class _Digit(NamedTuple):
    """A digit of a group's number. It is `index // inner % count`, for an element's index along `dim`."""

    dim: int
    inner: int
    count: int  # type: ignore[assignment]


_Digits = tuple[_Digit, ...]
_ALONG_DIMS = ("rev", "sort", "top_k", "split", "unstack", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_NONLINEAR = ("integer_pow", "square", "pow", "abs", "sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "max", "min")


class _ComparedError(Exception):
    pass


def find_comparison(graph: Graph, group: int) -> Op | None:
    """The first operation on the way to the loss that combines different groups, other than by adding them all up."""
    rows = jax.tree.leaves(rows_of(graph.inputs[1]))
    digits: dict[Value, _Digits] = {
        value: (_Digit(0, group, value.aval.shape[0] // group),) for value in rows if value.aval.shape[0] > group
    }
    return _search(without_dead_code(graph.ops, [graph.outputs[0].total]), digits)


def _search(ops: list[Op], digits: dict[Value, _Digits]) -> Op | None:
    """Adds to `digits` as it goes. A value that has none is made from a reduction over all the rows."""
    for op in ops:
        followed, pooled = ([x for x in op.inputs if x in digits and bool(digits[x]) == kind] for kind in (True, False))
        # Dividing by a count of the batch is a way to take a mean, and batch norm is meant to see one microbatch.
        takes_a_mean = op.name in ("div", "mul") and not any(value.uses_weights for value in pooled)
        is_spread_over_rows = followed and pooled and not takes_a_mean
        is_used_as_a_value = is_spread_over_rows or _is_nonlinear_in(op, [x for x in pooled if x.uses_weights])
        results: list[_Digits | None] = [() if pooled else None] * len(op.outputs)
        if (followed or pooled) and (inside := look_inside(op)):
            if found := _search(inside[0], digits):
                return found
            results = [digits.get(value) for value in inside[1]]
        elif is_used_as_a_value and not (op.is_in_a_norm or op.is_in_a_dispatch):
            return op
        elif followed:
            try:
                results = [_follow(op, out, digits) for out in op.outputs]
            except _ComparedError:
                if not op.is_in_a_dispatch:
                    return op
        digits |= {out: result for out, result in zip(op.outputs, results, strict=True) if result is not None}
    return None


def _is_nonlinear_in(op: Op, means: list[Value]) -> bool:
    """Whether `op` makes of these something that the mean over microbatches does not give, as a square does."""
    if op.name in ("mul", "dot_general"):
        return len(means) == 2
    return bool(means) and (op.name in _NONLINEAR or (op.name == "div" and op.inputs[1] in means))


def _follow(op: Op, out: Value, digits: dict[Value, _Digits]) -> _Digits | None:
    """The digits of `out`. It has none if it is reduced over all the rows, and they are None if they are not known."""
    if op.eqn is None:
        return None
    first = next(value for value in op.inputs if digits.get(value))
    own, params, before, after = digits[first], op.eqn.params, first.aval.shape, out.aval.shape
    dims = {digit.dim for digit in own}
    if op.name in ("reshape", "squeeze"):
        return None if params.get("dimensions") and op.name == "reshape" else _reshaped(own, before, after)
    if op.name == "broadcast_in_dim":
        return _moved(own, params["broadcast_dimensions"].__getitem__)
    if op.name == "transpose":
        return _moved(own, params["permutation"].index)
    if op.name == "dot_general":
        return _multiplied(op, digits)
    if op.name == "gather":
        return _gathered(op, digits)
    if op.name == "slice":
        return _sliced(op, own)
    if "axes" in params and op.name.startswith(("reduce_", "arg")):
        if op.name != "reduce_sum" and first.uses_weights and not dims.isdisjoint(params["axes"]):
            raise _ComparedError
        return _reduced(own, params["axes"], lambda dim: dim - sum(axis < dim for axis in params["axes"]))
    if op.name in _ALONG_DIMS:
        along = params.get("dimensions", [params.get("dimension", params.get("axis", len(before) - 1))])
        if not dims.isdisjoint(along):
            raise _ComparedError
    has_jaxpr = any(name.endswith("jaxpr") or name == "branches" for name in params)
    if like := [value for value in op.inputs if digits.get(value) and len(value.aval.shape) == len(after)]:
        is_elementwise = not params.keys() - {"accuracy", "out_dtype"}
        if is_elementwise and len({digits[value] for value in like}) > 1 and all(len(digits[x]) == 1 for x in like):
            raise _ComparedError  # as in x[:, None] - x[None]
        if same := next((value for value in like if value.aval.shape == after), None):
            return digits[same]
    leading = max(dims) + 1
    return (
        own if before[:leading] == after[:leading] and (leading == 1 or not has_jaxpr) and op.name != "scan" else None
    )


def _moved(digits: _Digits, new_dim: Callable[[int], int]) -> _Digits:
    return tuple(digit._replace(dim=new_dim(digit.dim)) for digit in digits)


def _reduced(digits: _Digits, reduced: tuple[int, ...], new_dim: Callable[[int], int]) -> _Digits:
    kept = tuple(digit for digit in digits if digit.dim not in reduced)
    if kept and kept != digits:
        raise _ComparedError  # as in x.reshape(-1, 8).mean(1)
    return _moved(kept, new_dim)


def _reshaped(digits: _Digits, before: tuple[int, ...], after: tuple[int, ...]) -> _Digits | None:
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
                found.append(_Digit(dim, start // stride, stop // start))
    return tuple(found) or None


def _sliced(op: Op, digits: _Digits) -> _Digits | None:
    source, after, strides = op.inputs[0], op.outputs[0].aval.shape, op.eqn.params["strides"]
    kept = []
    for digit in digits:
        stride = strides[digit.dim] if strides else 1
        if after[digit.dim] * stride == source.aval.shape[digit.dim] and digit.inner % stride == 0:
            kept.append(digit._replace(inner=digit.inner // stride))
        elif after[digit.dim] == 1 and len(digits) == 1 and digit.count > 2 and not source.uses_weights:
            return None  # one row of an input, which is a way to read a value that all rows repeat
        else:
            raise _ComparedError
    return tuple(kept)


def _multiplied(op: Op, digits: dict[Value, _Digits]) -> _Digits:
    contracted, batched = op.eqn.params["dimension_numbers"]
    results, offset = [], len(batched[0])
    for side, value in enumerate(op.inputs):
        free = [dim for dim in range(value.aval.ndim) if dim not in (*contracted[side], *batched[side])]
        new = {dim: index for index, dim in enumerate(batched[side])} | {x: offset + i for i, x in enumerate(free)}
        offset += len(free)
        if digits.get(value):
            results.append(_reduced(digits[value], contracted[side], new.__getitem__))
    if len(set(results)) > 1:
        raise _ComparedError  # as in x @ x.T
    return results[0]


def _gathered(op: Op, digits: dict[Value, _Digits]) -> _Digits | None:
    (source, indices), numbers, after = op.inputs, op.eqn.params["dimension_numbers"], op.outputs[0].aval.shape
    by_index = [dim for dim in range(len(after)) if dim not in numbers.offset_dims]
    if digits.get(indices):
        return _moved(digits[indices], by_index.__getitem__) if digits[indices][0].dim < len(by_index) else None
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    whole = [dim for dim in range(source.aval.ndim) if dim not in dropped]
    if all(digit.dim in whole for digit in digits[source]):
        return _moved(digits[source], lambda dim: numbers.offset_dims[whole.index(dim)])
    (digit, *others), taken = digits[source], after[by_index[0]] if by_index else 1
    if others or 1 < taken < digit.count or (taken > 1 and indices.uses_state):  # such as a random permutation
        raise _ComparedError
    # With as many indices as rows, this is nearly always x[jnp.arange(len(x)), labels].
    return (digit._replace(dim=by_index[0]),) if taken == source.aval.shape[digit.dim] else None
