"""A traced loss as one flat list of operations, with what each value depends on.

Calls of `jit` are inlined, and a `scan` over stacked weights is unrolled, so that a model's layers look alike however
its author looped over them.
"""

import dataclasses
import functools
import math
import posixpath
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from zerojax.params.adapters import ModelArrays
from zerojax.shared import rows_of
from zerojax.tracing.paths import LayerPaths
from zerojax.trees import PyTree


class Source(NamedTuple):
    """A parameter, or the slice of it that one trip of the model's own `scan` reads."""

    path: str
    stack: str | None = None  # the name of all that the scan slices
    index: int | None = None  # type: ignore[assignment]


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    # Printing the links between values, as a traceback with arguments does, would walk every path of the graph.
    producer: "Op | None" = dataclasses.field(default=None, repr=False)
    constant: Any = None
    param: str | None = None  # its path, if it is a parameter itself
    uses_weights: bool = False
    uses_batch: bool = False
    uses_state: bool = False  # the model's state, the random key, or a shared part of the batch
    sources: frozenset[Source] = frozenset()  # if it is made of weights and constants alone, those weights
    is_output: bool = False
    consumers: list["Op"] = dataclasses.field(default_factory=list, repr=False)

    @property
    def size(self) -> int:
        return math.prod(getattr(self.aval, "shape", ()))

    @property
    def is_activation(self) -> bool:
        return self.uses_batch or (self.uses_weights and self.uses_state)

    def __str__(self) -> str:
        return f"{self.aval.dtype}{list(self.aval.shape)}"


@dataclasses.dataclass(eq=False)
class Op:
    """An equation of the jaxpr. Without one, it takes `index` of a stack, or else stacks its inputs."""

    inputs: list[Value]
    eqn: Any = None
    index: int | None = None
    outputs: list[Value] = dataclasses.field(default_factory=list)
    call: Any = None  # the equation that called the jitted function of a library from which this one was inlined

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else "stack" if self.index is None else "index"

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn and self.eqn.effects)

    @property
    def is_anchored(self) -> bool:
        """Whether it keeps its place in the loss's order. Other operations run wherever their results are needed."""
        return self.has_effects or any(value.is_activation for value in self.outputs)

    @property
    def line(self) -> str:
        """The user's file and line that it comes from."""
        own = (frame for frame in self._frames if not _is_in_a_library(frame.file_name))
        return next((f"{frame.file_name}, line {frame.line_num}" for frame in own), "an unknown line")

    @property
    def is_in_a_norm(self) -> bool:
        return any(frame.file_name.endswith(("normalization.py", "_batch_norm.py")) for frame in self._frames)

    @property
    def is_in_a_dispatch(self) -> bool:
        """Whether it is a part of sorting tokens by expert and putting them back."""
        return any(Path(frame.file_name).match("zerojax/kernels/dispatch.py") for frame in self._frames)

    @property
    def _frames(self) -> list[Any]:
        traceback = self.eqn and (self.call or self.eqn).source_info.traceback
        return traceback.frames if traceback else []

    def apply(self, arrays: Sequence[Any]) -> list[Any]:
        if self.eqn is None:
            return [jnp.stack(arrays) if self.index is None else jax.lax.index_in_dim(arrays[0], self.index, 0, False)]
        primitive, scope = self.eqn.primitive, str(self.eqn.source_info.name_stack)
        with self.eqn.ctx.manager, jax.named_scope(scope or "loss"):
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.eqn.params))
        return list(results) if primitive.multiple_results else [results]


@functools.cache
def _is_in_a_library(file: str | None) -> bool:
    folders = (sys.modules[name].__path__[0] for name in ("jax", "flax", "optax", "equinox") if name in sys.modules)
    return any(Path(file or "").is_relative_to(folder) for folder in folders)


class Graph(NamedTuple):
    ops: list[Op]
    inputs: tuple[Any, PyTree, Value]  # a `Value` for each array of the model, the batch and the key
    outputs: PyTree  # and for each array of the result
    constants: list[Value]

    def bind(self, arrays: ModelArrays, batch: PyTree, key: jax.Array) -> dict[Value, Any]:
        """The arrays by `Value`. Parameters that `arrays` lacks are left out."""
        (params, state), own_batch, own_key = self.inputs
        rest = zip(
            jax.tree.leaves((state, own_batch, own_key)), jax.tree.leaves((arrays.state, batch, key)), strict=True
        )
        return {params[path]: array for path, array in arrays.params.items()} | dict(rest)


def to_graph(jaxpr: Any, arguments: tuple[ModelArrays, PyTree, Any], result: PyTree, paths: LayerPaths) -> Graph:
    """The graph of a closed `jaxpr` that takes trees like `arguments`, and gives one like `result`."""
    leaves = [Value(variable.aval) for variable in jaxpr.jaxpr.invars]
    inputs = (params, state), batch, key = jax.tree.unflatten(jax.tree.structure(arguments), leaves)
    for path, value in params.items():
        value.param, value.uses_weights, value.sources = path, True, frozenset([Source(path)])
    for value in jax.tree.leaves(rows_of(batch)):
        value.uses_batch = True
    for value in [*state.values(), key, *jax.tree.leaves(batch)]:
        value.uses_state = not value.uses_batch
    builder = _Builder(paths)
    outputs = builder.inline(jaxpr, leaves)
    for value in outputs:
        value.is_output = True
    ops = without_dead_code(builder.ops, outputs)
    for op in ops:
        for value in op.inputs:
            value.consumers.append(op)
    constants = [value for value in builder.closed_over.values() if value.consumers]
    return Graph(ops, inputs, jax.tree.unflatten(jax.tree.structure(result), outputs), constants)


def look_inside(op: Op) -> tuple[list[Op], list[Value]] | None:
    """The operations and results of a call that the graph keeps whole, such as a function with a custom derivative."""
    if op.name not in ("custom_jvp_call", "custom_vjp_call", "remat2"):
        return None
    builder = _Builder(LayerPaths({}, frozenset()))
    outputs = builder.inline_call(op.eqn, op.inputs)
    for inner in builder.ops:
        inner.call = op.call or inner.call
    return without_dead_code(builder.ops, outputs), outputs


class _Builder:
    def __init__(self, paths: LayerPaths) -> None:
        self.ops: list[Op] = []
        self.closed_over: dict[int, Value] = {}
        self._paths = paths

    def inline(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(inner.invars, arguments, strict=True))
        for variable, constant in zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[variable] = self.closed_over.setdefault(id(constant), Value(variable.aval, constant=constant))

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, core.Literal) else values[atom]

        for eqn in inner.eqns:
            values.update(zip(eqn.outvars, self._add_equation(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, inner.outvars)]

    def inline_call(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        jaxpr, first = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"], len(self.ops)
        outputs = self.inline(jaxpr, inputs)
        # JAX caches a function's jaxpr, which has the lines of whoever called it first.
        if _is_in_a_library(getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_filename):
            for op in self.ops[first:]:
                op.call = eqn
        return outputs

    def _add_equation(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name == "jit" or (name == "remat2" and self._spans_layers(inputs)):
            return self.inline_call(eqn, inputs)
        if name == "scan" and self._is_over_layers(eqn, inputs):
            return self._unroll(eqn, inputs)
        return self._add(Op(inputs, eqn), [variable.aval for variable in eqn.outvars])

    def _spans_layers(self, inputs: list[Value]) -> bool:
        """Whether a `checkpoint` is around several layers, and not within one."""
        whole = {source.path for value in inputs for source in value.sources if source.stack is None}
        return len({self._paths.layer_of.get(path) for path in whole} - {None}) > 1

    def _is_over_layers(self, eqn: Any, inputs: list[Value]) -> bool:
        stacked = [value for value, is_sliced in zip(inputs, _sliced_inputs(eqn), strict=True) if is_sliced]
        return eqn.params["length"] > 1 and any(
            s.path in self._paths.may_be_stacked for value in stacked for s in value.sources
        )

    def _unroll(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        carried = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(eqn.outvars, body.out_avals, strict=True))
        first_sliced = _sliced_inputs(eqn).index(True)
        shared, carry = inputs[: first_sliced - carried], inputs[first_sliced - carried : first_sliced]
        by_trip, name = {}, self._name({source.path for value in inputs[first_sliced:] for source in value.sources})
        for index in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            slices = []
            for stack, aval in zip(inputs[first_sliced:], body.in_avals[first_sliced:], strict=True):
                slices += self._add(Op([stack], index=index), [aval])
                slices[-1].sources = frozenset(Source(source.path, name, index) for source in stack.sources)
            results = self.inline(body, [*shared, *carry, *slices])
            carry, by_trip[index] = results[:carried], results[carried:]
        stacks = zip(*(by_trip[index] for index in range(length)), strict=True)
        avals = (variable.aval for variable in eqn.outvars[carried:])
        return carry + [self._add(Op(list(stack)), [aval])[0] for stack, aval in zip(stacks, avals, strict=True)]

    def _name(self, paths: set[str]) -> str:
        """The part of the model that holds these parameters and no others, or else the first of them."""
        part = posixpath.commonpath([path.strip("/") for path in paths])
        return part if {x for x in self._paths.may_be_stacked if x.startswith(f"{part}/")} == paths else min(paths)

    def _add(self, op: Op, avals: list[Any]) -> list[Value]:
        weights, batch, state = (
            any(getattr(value, flag) for value in op.inputs) for flag in ("uses_weights", "uses_batch", "uses_state")
        )
        sources = frozenset() if batch or state else frozenset().union(*(value.sources for value in op.inputs))
        op.outputs = [Value(aval, op, None, None, weights, batch, state, sources) for aval in avals]
        self.ops.append(op)
        return op.outputs


def _sliced_inputs(scan: Any) -> list[bool]:
    """Which inputs of a `scan` it slices. Ranks tell, and the equation's own record differs between JAX versions."""
    inner = scan.params["jaxpr"].in_avals
    return [outer.aval.ndim > aval.ndim for outer, aval in zip(scan.invars, inner, strict=True)]


def without_dead_code(ops: list[Op], outputs: list[Value]) -> list[Op]:
    needed, kept = set(outputs), []
    for op in reversed(ops):
        if op.has_effects or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


class Evaluator:
    """Computes values on demand from those that it knows, running each operation once."""

    def __init__(
        self, known: Mapping[Value, Any], finish: Callable[[Op, Any], Any] = lambda op, result: result
    ) -> None:
        """`finish` may constrain each result of an operation."""
        self.known, self._finish = dict(known), finish

    def __call__(self, tree: PyTree) -> PyTree:
        """The arrays for a pytree of `Value`s."""
        self._run_producers(jax.tree.leaves(tree))
        return jax.tree.map(self._read, tree)

    def run(self, op: Op) -> None:
        results = op.apply(self(op.inputs))
        self.known.update(zip(op.outputs, (self._finish(op, result) for result in results), strict=True))

    def stack(self, values: Sequence[Value]) -> jax.Array:
        """`values` along a new first dim. Consecutive slices of one stack are taken from it without a copy."""
        if whole := sliced_from(values):
            return jax.lax.slice_in_dim(self(whole[0]), whole[1], whole[1] + len(values))
        return jnp.stack([jnp.asarray(array, values[0].aval.dtype) for array in self(list(values))])

    def _read(self, value: Value) -> Any:
        return self.known[value] if value in self.known or value.constant is None else value.constant

    def _run_producers(self, values: Iterable[Value]) -> None:
        """Depth first, without recursion, since a chain such as that of a random stream's count can be long."""
        pending = list(values)
        while pending:
            value = pending[-1]
            if value.producer is None or value in self.known:
                pending.pop()
            elif missing := [x for x in value.producer.inputs if x.producer and x not in self.known]:
                pending += reversed(missing)
            else:
                self.run(value.producer)


def sliced_from(values: Sequence[Value]) -> tuple[Value, int] | None:
    """The stack of which `values` are consecutive slices, and the index of the first."""
    first = values[0].producer
    if first is None or first.index is None:
        return None
    are_slices = all(
        value.producer and value.producer.index == index and value.producer.inputs == first.inputs
        for index, value in enumerate(values, first.index)
    )
    return (first.inputs[0], first.index) if are_slices else None
