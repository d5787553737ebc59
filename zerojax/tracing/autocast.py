"""Runs matrix products and convolutions on 16-bit operands, whatever dtype the model has promoted them to.

Each product's result is cast back to the dtype that it had, so nothing else in the model changes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
# The primitives whose inner jaxprs are ordinary JAX code. A kernel's own products are left as its author wrote them.
_CALLS = frozenset(
    ["jit", "closed_call", "scan", "while", "cond", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map"]
)

T = TypeVar("T")
Rewrite = Callable[[Any], list[Any]]
"""From an equation to those that take its place."""


def autocast(function: Callable[..., T], dtype: np.dtype | None) -> Callable[..., T]:
    """`function` of pytrees of arrays, with its products in `dtype`. With None it is returned as it is.

    A custom derivative is not yet part of a jaxpr, so its products are reached only if `function` differentiates.
    """
    return function if dtype is None else with_jaxpr(function, functools.partial(autocast_jaxpr, dtype=dtype))


def autocast_jaxpr(jaxpr: Any, dtype: np.dtype) -> Any:
    return rewrite_equations(jaxpr, functools.partial(_narrow, dtype=dtype))


def with_jaxpr(function: Callable[..., T], change: Callable[[Any], Any]) -> Callable[..., T]:
    """`function` of pytrees of arrays, with `change` applied to its jaxpr."""

    def changed(*arguments: Any) -> T:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = core.jaxpr_as_fun(change(jaxpr))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return changed


def asks_for_precision(product: Any) -> bool:
    """Whether the equation of a product asks for the highest precision, or names an algorithm."""
    precision = product.params["precision"]
    return precision is not None and (type(precision) is not tuple or jax.lax.Precision.HIGHEST in precision)


def rewrite_equations(jaxpr: Any, rewrite: Rewrite) -> Any:
    """Applies `rewrite`, also inside calls. A jaxpr with nothing to change stays the one that JAX's caches know."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    eqns = [
        new for eqn in inner.eqns for new in (_inside(eqn, rewrite) if eqn.primitive.name in _CALLS else rewrite(eqn))
    ]
    if len(eqns) == len(inner.eqns) and all(new is old for new, old in zip(eqns, inner.eqns, strict=True)):
        return jaxpr
    return inner.replace(eqns=eqns) if inner is jaxpr else jaxpr.replace(jaxpr=inner.replace(eqns=eqns))


def _inside(call: Any, rewrite: Rewrite) -> list[Any]:
    changed = {}
    for name, value in call.params.items():
        jaxprs = value if name == "branches" else (value,) if name.endswith("jaxpr") else ()
        new = tuple(rewrite_equations(jaxpr, rewrite) for jaxpr in jaxprs)
        if any(after is not before for after, before in zip(new, jaxprs, strict=True)):
            changed[name] = new if name == "branches" else new[0]
    return [call.replace(params=call.params | changed)] if changed else [call]


def _narrow(eqn: Any, dtype: np.dtype) -> list[Any]:
    if not _should_narrow(eqn, dtype):
        return [eqn]

    def narrow(variable: Any) -> Any:
        return core.Var(variable.aval.update(dtype=dtype, weak_type=False))

    def cast(source: Any, target: Any) -> Any:
        params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type, "sharding": None}
        return eqn.replace(primitive=jax.lax.convert_element_type_p, invars=[source], outvars=[target], params=params)

    operands, result = [narrow(variable) for variable in eqn.invars[:2]], narrow(eqn.outvars[0])
    params = eqn.params | {"preferred_element_type": dtype}
    product = eqn.replace(invars=[*operands, *eqn.invars[2:]], outvars=[result], params=params)
    return [*map(cast, eqn.invars, operands), product, cast(result, eqn.outvars[0])]


def _should_narrow(eqn: Any, dtype: np.dtype) -> bool:
    if eqn.primitive.name not in PRODUCTS or asks_for_precision(eqn):
        return False
    dtypes = {variable.aval.dtype for variable in eqn.invars[:2]}
    if jnp.dtype("float32") not in dtypes or not dtypes <= {jnp.dtype("float32"), dtype}:
        return False
    if eqn.primitive.name == "dot_general":
        # An outer product, such as positions times rotary frequencies, and a weighted sum are not matrix products.
        (contracted, _), (batched, _) = eqn.params["dimension_numbers"]
        sums_something = math.prod(eqn.invars[0].aval.shape[dim] for dim in contracted) > 1
        return sums_something and eqn.outvars[0].aval.ndim > len(batched)
    return True
