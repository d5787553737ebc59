"""Expands each quantised weight only for the product that reads it, in the forward pass and again in the backward."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from zerojax.engine.spec import StepSpec
from zerojax.errors import ConfigError, format_list
from zerojax.graph.builder import Builder, as_input
from zerojax.graph.deferred import Deferred, defer, whole
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.products import PRODUCTS
from zerojax.params.quantised import Quantised
from zerojax.sharding.axes import Dims
from zerojax.sharding.hints import constrain


def expand_weights(graph: Graph, spec: StepSpec) -> Graph:
    """From here on, a quantised parameter has the shape in which it is stored, and is gathered in that."""
    if not spec.quantised:
        return graph
    if written := [name for name in graph.outputs.params if spec.params[name].quantised]:
        raise ConfigError(f"the loss writes to {format_list(written)}; add a pattern for it to precision.unquantised")

    def stored(value: Value) -> Value:
        param, new = spec.params.get(value.param or ""), dataclasses.replace(as_input(value), param=value.param)
        return dataclasses.replace(new, shape=param.shape, dtype=param.dtype) if param and param.quantised else new

    def deferred(old: Value, new: Value) -> Any:
        param = spec.params.get(old.param or "")
        return _Packed(new, param.quantised, param.dims, (old.dtype,), ()) if param and param.quantised else new

    build, inputs = Builder(), jax.tree.map(stored, graph.inputs)
    given = [*map(deferred, jax.tree.leaves(graph.inputs), jax.tree.leaves(inputs))]
    return dataclasses.replace(build.finish(inputs, defer(graph, build, given, {})), warnings=graph.warnings)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["stored"], meta_fields=["form", "dims", "casts", "views"]
)
@dataclasses.dataclass(frozen=True)
class _Packed(Deferred):
    """What the loss has done to the weight so far waits here: first `casts`, then other operations on it alone."""

    stored: Any
    form: Quantised
    dims: Dims
    casts: tuple[Any, ...]
    views: tuple[tuple[Op, int], ...]  # each with the index of its result

    def whole(self) -> jax.Array:
        weight = functools.reduce(jnp.astype, self.casts, self.form.expand(constrain(self.stored, *self.dims)))
        for op, index in self.views:
            weight = op.apply(weight)[index]
        return weight

    def as_layers(self) -> Self | None:
        is_a_stack = len(self.dims) > len(self.form.shape) and not self.views
        return dataclasses.replace(self, dims=self.dims[1:]) if is_a_stack else None

    def through(self, op: Op, position: int, operands: Sequence[Any]) -> Sequence[Any] | None:
        if op.name == "convert_element_type" and not self.views:
            return [dataclasses.replace(self, casts=(*self.casts, op.outputs[0].dtype))]
        if len(operands) == 1 and not op.effects:
            return [dataclasses.replace(self, views=(*self.views, (op, index))) for index in range(len(op.outputs))]
        if op.name in PRODUCTS and len(operands) == 2:
            return [_product(op, position, self, whole(operands[1 - position]))]
        return None


def _product(op: Op, side: int, weight: _Packed, x: jax.Array) -> jax.Array:
    """Each barrier keeps XLA from expanding the weight before its product can run, or from keeping it afterwards."""

    def multiply(stored: jax.Array, x: jax.Array) -> jax.Array:
        expanded = dataclasses.replace(weight, stored=stored).whole()
        return op.apply(*((x, expanded) if side else (expanded, x)))[0]

    @jax.custom_vjp
    def product(stored: jax.Array, x: jax.Array) -> jax.Array:
        return multiply(*jax.lax.optimization_barrier((stored, x)))

    def backward(stored: jax.Array, d_result: jax.Array) -> tuple[None, jax.Array]:
        stored, d_result = jax.lax.optimization_barrier((stored, d_result))
        like = op.inputs[1 - side]
        return None, jax.vjp(functools.partial(multiply, stored), jnp.zeros(like.shape, like.dtype))[1](d_result)[0]

    product.defvjp(lambda stored, x: (product.fun(stored, x), stored), backward)
    return product(weight.stored, x)
