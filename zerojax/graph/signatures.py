"""Decides whether two operations compute the same thing, forward and backward, so that one may stand for both."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from zerojax.graph.graph import Op, Value

# Each call has its own objects for these, even when the rule is the same. The traced derivative is compared instead.
_RULES = frozenset(["jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"])
_HINTS = frozenset(["policy", "rule"])  # what a checkpoint keeps and how a call is batched change no value
_LARGEST_COMPARED = 2**22  # elements of a constant; larger ones are equal only if they are the same object


class Signatures:
    """Numbers the operations of a graph as it was traced. Those with the same number may stand for each other."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._by_equation: dict[Hashable, int] = {}  # the trips of an unrolled scan share their equations

    def __call__(self, op: Op) -> int:
        key = id(op.equation), op.name, *(value.uses_weights for value in op.inputs)
        if key not in self._by_equation:
            self._by_equation[key] = self._numbers.setdefault(_of_operation(op), len(self._numbers))
        return self._by_equation[key]


def are_the_same(values: Sequence[Value]) -> bool:
    """Whether they are one value, or equal constants."""
    if all(value is values[0] for value in values):
        return True
    return all(x.constant is not None for x in values) and len({_of_constant(x.constant) for x in values}) == 1


def _of_operation(op: Op) -> Hashable:
    if op.equation is None:
        return op.name
    signature = _of_equation(op.equation)
    if not _has_custom_derivative(op.equation):
        return signature
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # then it equals no other equation
        return signature, _of_jaxpr(_trace_derivative(op))
    return op


def _has_custom_derivative(eqn: Any) -> bool:
    inner = (inner for jaxpr in core.jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return not _RULES.isdisjoint(eqn.params) or any(map(_has_custom_derivative, inner))


def _trace_derivative(op: Op) -> Any:
    def is_float(value: Any) -> bool:
        return jnp.issubdtype(value.dtype, jnp.inexact)

    def backward(*arrays: Any) -> Any:
        def forward(floats: dict[int, Any]) -> list[Any]:
            return [*filter(is_float, op.apply(*(floats.get(index, array) for index, array in enumerate(arrays))))]

        # Values that depend on no weight are constants of the derivative, which a custom rule may insist on.
        floats = {i: arrays[i] for i, value in enumerate(op.inputs) if value.uses_weights and is_float(value)}
        results, pull_back = jax.vjp(forward, floats)
        return results, pull_back(results)

    return jax.make_jaxpr(backward)(*(value.abstract() for value in op.inputs))


def _of_equation(eqn: Any) -> Hashable:
    params = ((name, value) for name, value in eqn.params.items() if name not in _RULES | _HINTS)
    return eqn.primitive, eqn.ctx, *((name, _of_parameter(value)) for name, value in params)


def _of_jaxpr(jaxpr: Any) -> Hashable:
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    defined = [*inner.constvars, *inner.invars, *(variable for eqn in inner.eqns for variable in eqn.outvars)]
    numbers = {variable: number for number, variable in enumerate(defined)}

    def refer(atoms: list[Any]) -> Hashable:
        return tuple(_of_constant(atom.val) if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms)

    return (
        tuple(variable.aval for variable in inner.invars),
        tuple(map(_of_constant, getattr(jaxpr, "consts", ()))),
        tuple((_of_equation(eqn), refer(eqn.invars)) for eqn in inner.eqns),
        refer(inner.outvars),
    )


def _of_parameter(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _of_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_of_parameter, value))
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return value


def _of_constant(constant: Any) -> Hashable:
    is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.extended)
    if isinstance(constant, jax.core.Tracer) or is_key or np.size(constant) > _LARGEST_COMPARED:
        return _Identity(constant)
    array = np.asarray(constant)
    return array.dtype, array.shape, array.tobytes()


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
