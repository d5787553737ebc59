"""Which products run on 16-bit operands, and the autocast after differentiation, which reaches custom derivatives.

Each product's result is cast back to the dtype that it had, so nothing else in the model changes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from zerojax.graph.builder import CALLS
from zerojax.graph.products import PRODUCTS, asks_for_precision

HIGHEST = (jax.lax.Precision.HIGHEST,) * 2

T = TypeVar("T")


def should_narrow(name: str, params: Mapping[str, Any], operands: Sequence[Any], result: Any, dtype: np.dtype) -> bool:
    """`operands` and `result` are anything with a shape and a dtype."""
    if name not in PRODUCTS or asks_for_precision(params):
        return False
    dtypes = {operand.dtype for operand in operands[:2]}
    if jnp.dtype("float32") not in dtypes or not dtypes <= {jnp.dtype("float32"), dtype}:
        return False
    if name == "dot_general":
        # An outer product, such as positions times rotary frequencies, and a weighted sum are not matrix products.
        (contracted, _), (batched, _) = params["dimension_numbers"]
        return math.prod(operands[0].shape[dim] for dim in contracted) > 1 and result.ndim > len(batched)
    return True


def run_autocast(function: Callable[[], T], dtype: np.dtype | None) -> T:
    """`function()`, with its products in `dtype` unless that is None."""
    if dtype is None:
        return function()
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    narrowed = _edited(jaxpr, lambda eqn: _narrow(eqn, dtype))
    return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(narrowed)())


def with_highest_precision(call: Any, products: Sequence[Any]) -> Mapping[str, Any]:
    """The parameters of the equation of a call, inside which these equations ask for the highest precision."""
    places = {id(eqn.source_info) for eqn in products}

    def edit(eqn: Any) -> list[Any]:
        is_chosen = eqn.primitive.name in PRODUCTS and id(eqn.source_info) in places
        return [eqn.replace(params=eqn.params | {"precision": HIGHEST})] if is_chosen else []

    return _inside(call, edit).params


def _edited(jaxpr: Any, edit: Callable[[Any], list[Any]]) -> Any:
    """`edit` gives what takes an equation's place, if anything. An unchanged jaxpr stays the one that caches know."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    eqns = [new for eqn in inner.eqns for new in edit(eqn) or [_inside(eqn, edit)]]
    if len(eqns) == len(inner.eqns) and all(new is old for new, old in zip(eqns, inner.eqns, strict=True)):
        return jaxpr
    return inner.replace(eqns=eqns) if inner is jaxpr else jaxpr.replace(jaxpr=inner.replace(eqns=eqns))


def _inside(eqn: Any, edit: Callable[[Any], list[Any]]) -> Any:
    """A kernel's own products are left as its author wrote them."""
    changed = {}
    for name, value in eqn.params.items() if eqn.primitive.name in CALLS else ():
        jaxprs = value if name == "branches" else (value,) if name.endswith("jaxpr") else ()
        new = tuple(_edited(jaxpr, edit) for jaxpr in jaxprs)
        if any(after is not before for after, before in zip(new, jaxprs, strict=True)):
            changed[name] = new if name == "branches" else new[0]
    return eqn.replace(params=eqn.params | changed) if changed else eqn


def _narrow(eqn: Any, dtype: np.dtype) -> list[Any]:
    """The equations that take the place of a product, if any do."""
    operands = [variable.aval for variable in eqn.invars]
    if not (eqn.outvars and should_narrow(eqn.primitive.name, eqn.params, operands, eqn.outvars[0].aval, dtype)):
        return []

    def narrow(variable: Any) -> Any:
        return core.Var(variable.aval.update(dtype=dtype, weak_type=False))

    def cast(source: Any, target: Any) -> Any:
        params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type, "sharding": None}
        return eqn.replace(primitive=jax.lax.convert_element_type_p, invars=[source], outvars=[target], params=params)

    narrowed, result = [narrow(variable) for variable in eqn.invars[:2]], narrow(eqn.outvars[0])
    params = eqn.params | {"preferred_element_type": dtype}
    product = eqn.replace(invars=[*narrowed, *eqn.invars[2:]], outvars=[result], params=params)
    return [*map(cast, eqn.invars, narrowed), product, cast(result, eqn.outvars[0])]
