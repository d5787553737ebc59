"""Takes the gradient of a sum over tiles while each tile is at hand. The backward pass then only scales it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, around, bodies, carried_inputs, replace
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.operations import SUMMED_TILES


def differentiate_summed_tiles(graph: Graph, spec: StepSpec) -> Graph:
    """Such a scan carries only its total, and its other results have no gradient."""

    def is_summed(op: Op) -> bool:
        return op.name == "scan" and SUMMED_TILES in op.scope

    def rule(op: Op, build: Builder) -> list[Value] | None:
        return build.copy(op, function=_with_early_gradients(op)) if is_summed(op) else None

    return replace(graph, rule, inside_calls=False) if any(map(is_summed, graph.ops)) else graph


def _with_early_gradients(scan: Op) -> Callable[..., Sequence[jax.Array]]:
    (carried,), body = carried_inputs(scan), replace(bodies(scan)[0], _open_checkpoint, inside_calls=False)

    def forward(*given: CustomVJPPrimal) -> tuple[list[jax.Array], dict[int, jax.Array]]:
        arrays = {index: each.value for index, each in enumerate(given)}
        varying = [index for index, each in enumerate(given) if each.perturbed and scan.inputs[index].is_inexact]

        def trip(carry: tuple[jax.Array, dict[int, jax.Array]], slices: dict[int, jax.Array]) -> tuple[Any, Any]:
            inputs = arrays | {carried: carry[0]} | slices

            def run(own: dict[int, jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
                total, *others = body.run([*(inputs | own).values()])
                return total, others

            (total, others), grads = jax.value_and_grad(run, has_aux=True)({index: inputs[index] for index in varying})
            sums = {index: so_far + grads[index] for index, so_far in carry[1].items()}
            return (total, sums), (others, {index: grads[index] for index in varying if index > carried})

        zeros = {index: jnp.zeros_like(arrays[index]) for index in varying if index < carried}
        stacks = {index: array for index, array in arrays.items() if index > carried}
        (total, sums), (others, stacked) = jax.lax.scan(trip, (arrays[carried], zeros), stacks)
        return [total, *others], sums | stacked

    def backward(grads: dict[int, jax.Array], cotangents: list[Any]) -> tuple[jax.Array | None, ...]:
        if isinstance(factor := cotangents[0], SymbolicZero):
            return (None,) * len(scan.inputs)
        scaled = {index: (factor * grad).astype(grad.dtype) for index, grad in grads.items()}
        return tuple(map(scaled.get, range(len(scan.inputs))))

    function = jax.custom_vjp(around(scan, body.run))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _open_checkpoint(op: Op, build: Builder) -> Sequence[Value] | None:
    return build.inline(bodies(op)[0], build.new(op.inputs)) if op.name == "remat2" else None
