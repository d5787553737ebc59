"""Decides whether two operations compute the same thing, forward and backward, so that one may stand for both."""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from zerojax.tracing.graph import Op

# Each call has its own objects for these, even when the rule is the same. The traced derivative is compared instead.
_RULES = frozenset(["jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"])
_LARGEST_COMPARED = 2**22  # elements of a constant; larger ones are equal only if they are the same object


def op_signature(op: Op) -> Hashable:
    if op.eqn is None:
        return op.name, op.index
    signature = _of_equation(op.eqn)
    if not _has_custom_derivative(op.eqn):
        return signature
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # then it equals no other operation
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
            return [*filter(is_float, op.apply([floats.get(index, array) for index, array in enumerate(arrays)]))]

        # Values that depend on no weight are constants of the derivative, which a custom rule may insist on.
        floats = {i: arrays[i] for i, value in enumerate(op.inputs) if value.uses_weights and is_float(value.aval)}
        results, pull_back = jax.vjp(forward, floats)
        return results, pull_back(results)

    return jax.make_jaxpr(backward)(*(value.aval for value in op.inputs))


def _of_equation(eqn: Any) -> Hashable:
    params = ((name, value) for name, value in eqn.params.items() if name not in _RULES and name != "policy")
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


def are_equal_constants(one: Any, other: Any) -> bool:
    return one is not None and other is not None and (one is other or _of_constant(one) == _of_constant(other))


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
