"""Puts float8 products into a function, in two passes.

The first marks the chosen products in the user's own code. They are still ordinary products while the loss is split,
cut into layers and sharded. The second pass replaces them, just before the loss is differentiated.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import PartitionSpec

from zerojax.float8.choosing import OPEN_CALLS, choose_products
from zerojax.float8.product import float8_dot
from zerojax.float8.trial import Float8Trial
from zerojax.kernels.selection import kernel_platform, permits
from zerojax.sharding.axes import DATA
from zerojax.splitting.dataflow import Body, Dataflow, Node
from zerojax.splitting.running import run_call
from zerojax.tracing.autocast import PRODUCTS, rewrite_equations, with_jaxpr
from zerojax.trees import Arrays, PyTree

_MARK = jax.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32

T = TypeVar("T")


def run_marked(
    function: Callable[[Arrays], PyTree], paths: Collection[str], autocast: np.dtype | None, weights: Arrays
) -> PyTree:
    """`function(weights)`, with its large products with the weights at `paths` marked for `in_float8`."""
    flow = Dataflow(function, weights, autocast)
    for product in choose_products(flow, paths):
        product.step.eqn = product.step.eqn.replace(params=product.step.eqn.params | {"precision": _MARK})
    return flow.result(_run(flow.body, *(weights[path] for path in flow.params)))


def in_float8(function: Callable[..., T]) -> Callable[..., T]:
    """`function` of pytrees of arrays, with its marked products in float8."""

    def change(jaxpr: Any) -> Any:
        multiplied: set[core.Var] = set()
        _find_multiplied(jaxpr, multiplied)
        return rewrite_equations(jaxpr, functools.partial(_replace, multiplied))

    return with_jaxpr(function, change)


def _run(body: Body, *arrays: Any) -> list[Any]:
    known: dict[Node, Any] = dict(zip(body.inputs, arrays, strict=True))
    for step in body.steps:
        inputs = [known.get(node, node.constant) for node in step.inputs]
        with jax.named_scope(str(step.eqn.source_info.name_stack) or "loss"):
            if step.body and step.name in OPEN_CALLS and any(node.sources for node in step.inputs):
                results = run_call(step, functools.partial(_run, step.body), inputs)
            else:
                results = step.apply(*inputs)
        known.update(zip(step.outputs, results, strict=True))
    return [known[node] if node.constant is None else jnp.asarray(node.constant) for node in body.outputs]


def _is_marked(eqn: Any) -> bool:
    return eqn.params.get("precision") is _MARK and eqn.invars[0].aval.dtype.itemsize > 1  # not the user's own float8


def _find_multiplied(jaxpr: Any, found: set[core.Var]) -> None:
    """Adds the variables that reach a marked product, with no other product or look-up on the way."""
    for eqn in reversed(getattr(jaxpr, "jaxpr", jaxpr).eqns):
        name, inputs = eqn.primitive.name, []
        if name in ("jit", *OPEN_CALLS):
            inner = getattr(eqn.params["jaxpr"], "jaxpr", eqn.params["jaxpr"])
            results = (inside for inside, outside in zip(inner.outvars, eqn.outvars, strict=True) if outside in found)
            found.update(_variables(results))
            _find_multiplied(inner, found)
            inputs = [outside for inside, outside in zip(inner.invars, eqn.invars, strict=True) if inside in found]
        elif _is_marked(eqn) or not (name in (*PRODUCTS, "gather", "shard_map") or found.isdisjoint(eqn.outvars)):
            inputs = eqn.invars
        found.update(_variables(inputs))


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _replace(multiplied: set[core.Var], eqn: Any) -> list[Any]:
    operands = [variable.aval for variable in eqn.invars]
    if _is_marked(eqn):
        if kernel_platform() != "cpu" and not permits(Float8Trial(dtype=eqn.outvars[0].aval.dtype)):
            return [eqn.replace(params=eqn.params | {"precision": None})]
        summed, _ = eqn.params["dimension_numbers"]
        function: Any = jax.jit(functools.partial(float8_dot, summed=summed, dtype=eqn.outvars[0].aval.dtype))
    elif _is_a_gather(eqn) and eqn.outvars[0] in multiplied:
        function = _with_free_gradient(functools.partial(eqn.primitive.bind, **eqn.params))
    else:
        return [eqn]
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(function)(*operands).eqns
    return [call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)]


def _is_a_gather(eqn: Any) -> bool:
    """Whether it makes a matrix whole along the data axis, as a layer does with its weights."""
    if eqn.primitive.name != "sharding_constraint" or eqn.outvars[0].aval.ndim < 2:
        return False
    axes = jax.tree.leaves(tuple(getattr(eqn.params["sharding"], "spec", [DATA])))
    return DATA not in axes and PartitionSpec.UNCONSTRAINED not in axes


def _with_free_gradient(gather: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """A weight's gradient is scaled after its product. Were it whole there, XLA would all-reduce it, not scatter it."""
    function = jax.custom_vjp(lambda weight: gather(weight))
    function.defvjp(lambda weight: (gather(weight), None), lambda _, grad: (grad,))
    return function
