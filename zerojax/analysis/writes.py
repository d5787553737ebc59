"""Tells the parameters that a loss writes to from those that it only passes through a transformation.

`nnx.remat`, `nnx.scan` and the like put a new array into every variable, so only the graph shows which have changed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax

from zerojax.graph.builder import bodies, carried_inputs
from zerojax.graph.graph import Graph, Op, Value

_IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint", "stop_gradient")
_COMPUTE_DTYPES = ("float32", "bfloat16", "float16")


class _Origin(NamedTuple):
    """The value that another is equal to, once its dims are put in this order."""

    value: Value
    dims: tuple[int, ...]


def changed(after: Mapping[str, Value], before: Mapping[str, Value]) -> dict[str, Value]:
    """Those of the values `after` that are something other than the value `before` at the same path."""
    return {path: value for path, value in after.items() if _origin(value) != _as_it_is(before[path])}


def _as_it_is(value: Value) -> _Origin:
    return _Origin(value, tuple(range(value.ndim)))


def _origin(value: Value) -> _Origin:
    origin = _as_it_is(value)
    while (op := origin.value.producer) and (passed := _passed_through(op, op.outputs.index(origin.value))):
        origin = _Origin(passed.value, tuple(passed.dims[dim] for dim in origin.dims))
    return origin


def _passed_through(op: Op, position: int) -> _Origin | None:
    """The input that the output at `position` is, if it is one."""
    if op.name in _IDENTITIES or (op.name == "convert_element_type" and op.outputs[0].dtype.name in _COMPUTE_DTYPES):
        return _as_it_is(op.inputs[position])
    if op.name == "transpose":
        return _Origin(op.inputs[0], tuple(op.params["permutation"]))
    by_branch = {_through_body(op, body, position) for body in bodies(op)}
    return by_branch.pop() if len(by_branch) == 1 else None


def _through_body(call: Op, body: Graph, position: int) -> _Origin | None:
    inputs, inner = jax.tree.leaves(body.inputs), _origin(jax.tree.leaves(body.outputs)[position])
    if inner.value not in inputs:
        return None
    source, carried = len(call.inputs) - len(inputs) + inputs.index(inner.value), carried_inputs(call)
    if position < len(carried):  # a trip must hand it on as it is
        return (
            _as_it_is(call.inputs[source]) if source == carried[position] and inner == _as_it_is(inner.value) else None
        )
    if call.name == "scan":
        return _Origin(call.inputs[source], (0, *(dim + 1 for dim in inner.dims))) if source >= carried.stop else None
    return _Origin(call.inputs[source], inner.dims)
