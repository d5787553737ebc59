"""Gives each shard of the rows its own copy of some parameters, so that their gradients need no communication.

`zerojax.params.held` has the form of such a parameter. Whatever reads one is mapped over the copies.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, as_input, bodies
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.graph.products import is_look_up, product_of
from zerojax.graph.rows import Rows
from zerojax.params.held import copies_dim, count_copies, held_form
from zerojax.params.spec import ParamSpec
from zerojax.sharding.axes import axes_by_dim, axes_of
from zerojax.sharding.hints import per_shard


def can_have_copies(graph: Graph, spec: StepSpec) -> set[str]:
    """The parameters that only products, look-ups and code on each device's shards apply to the batch."""
    rows = Rows(Dataflow(graph))
    refused = {name for value in jax.tree.leaves(graph.outputs) for name in value.sources} | set(graph.outputs.params)
    for inner in {graph, *(layer.body for layer in graph.layers)}:
        for op in inner.ops:
            read = {name for value in op.inputs for name in value.sources}
            refused |= {name for name in read if not _can_map(op, spec.params[name], rows)}
        refused |= {name for value in jax.tree.leaves(inner.outputs) for name in value.sources}
    return spec.params.keys() - refused


def with_copies(graph: Graph, spec: StepSpec, names: Collection[str]) -> Graph:
    """The graph for these parameters with their dim of copies. They must be among those that `can_have_copies`."""
    if not names:
        return graph
    rows = Rows(Dataflow(graph))

    def rule(op: Op, build: Builder) -> Sequence[Value] | None:
        inputs = build.new(op.inputs)
        copied = tuple(new.ndim > old.ndim for new, old in zip(inputs, op.inputs, strict=True))
        if not any(copied):
            return None
        if isinstance(op, Layer):
            outputs = dataclasses.replace(op, inputs=inputs, body=body_for(op.body, *(x.shape for x in inputs)))
            return build.add(outputs, op.outputs)
        weight = op.inputs[copied.index(True)]
        if _takes_layers(op, spec.params[min(weight.sources)]):
            return build.unstack(inputs[0])
        if op.name == "shard_map":
            return build.call(functools.partial(_on_shards, op, copied, spec), *inputs)
        if all(value.sources for value in op.outputs):
            return build.call(jax.vmap(op.apply, [0 if each else None for each in copied]), *inputs)
        return build.call(functools.partial(_by_rows, op, copied.index(True), rows), *inputs)

    def rebuilt(old: Graph, shapes: dict[Value, tuple[int, ...]]) -> Graph:
        build = Builder(rule)
        inputs = jax.tree.map(
            lambda x: dataclasses.replace(as_input(x), param=x.param, shape=shapes.get(x, x.shape)), old.inputs
        )
        return build.finish(inputs, build.inline(old, inputs))

    @functools.cache
    def body_for(body: Graph, *shapes: tuple[int, ...]) -> Graph:
        return rebuilt(body, dict(zip(body.inputs, shapes, strict=True)))

    shapes = {graph.inputs.params[name]: held_form(spec.params[name], True).shape for name in names}
    return dataclasses.replace(rebuilt(graph, shapes), notes=graph.notes, warnings=graph.warnings)


def _takes_layers(op: Op, param: ParamSpec) -> bool:
    return param.is_stacked and op.inputs[0].param == param.name and op.name == "unstack" and op.params["axis"] == 0


def _can_map(op: Op, param: ParamSpec, rows: Rows) -> bool:
    if param.is_stacked and any(value.param == param.name for value in op.inputs):
        return _takes_layers(op, param)
    if isinstance(op, Layer):
        return True
    if op.name == "shard_map":
        mesh, pairs = op.params["mesh"], zip(op.inputs, op.params["in_specs"], strict=True)
        used = {axis for x, spec in pairs if param.name in x.sources for each in axes_by_dim(spec, 0) for axis in each}
        is_whole = not op.params["check_vma"] and op.params["newly_manual_axes"] >= set(mesh.auto_axes)
        return (
            is_whole and used.isdisjoint(axes_of(copies_dim(param), mesh)) and all(x.is_activation for x in op.outputs)
        )
    if op.effects or bodies(op):
        return False
    if all(value.sources == {param.name} for value in op.outputs):
        return True
    dims = _row_dims(op, rows)
    return dims is not None and op.outputs[0].shape[dims[1]] % count_copies(param) == 0


def _row_dims(op: Op, rows: Rows) -> tuple[int, int] | None:
    """The dim of rows in the activation that a product or a look-up reads, and in its result."""
    if (product := product_of(op)) and (dim := rows.dim(product.x)) in product.tokens:
        return dim, product.tokens[dim]
    if is_look_up(op) and (dim := rows.dim(op.inputs[1])) is not None and dim < op.inputs[1].ndim - 1:
        return dim, dim
    return None


def _by_rows(op: Op, side: int, rows: Rows, *operands: jax.Array) -> list[jax.Array]:
    """A product or a look-up in which each shard of the rows reads its own copy of the operand on that `side`."""
    dims, copies, x = _row_dims(op, rows), operands[side], operands[1 - side]
    assert dims
    by_shard = x.reshape(*x.shape[: dims[0]], len(copies), -1, *x.shape[dims[0] + 1 :])
    mapped = jax.vmap(lambda copy, x: op.apply(*(x, copy) if side else (copy, x))[0], (0, dims[0]), dims[1])
    return [mapped(copies, by_shard).reshape(op.outputs[0].shape)]


def _on_shards(op: Op, copied: Sequence[bool], spec: StepSpec, *operands: jax.Array) -> Any:
    """The same `shard_map`, in which each device takes its own copy of the `copied` operands."""
    in_specs = tuple(
        PartitionSpec(axes_of(copies_dim(spec.params[min(x.sources)]), spec.mesh), *old) if has_copies else old
        for x, old, has_copies in zip(op.inputs, op.params["in_specs"], copied, strict=True)
    )

    def on_a_device(*shards: jax.Array) -> tuple[Any, ...]:
        own = (shard[0] if has_copies else shard for shard, has_copies in zip(shards, copied, strict=True))
        return tuple(jax.core.eval_jaxpr(op.params["jaxpr"], (), *own))

    return per_shard(on_a_device, in_specs, tuple(op.params["out_specs"]))(*operands)
