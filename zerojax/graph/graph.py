"""A traced function as a list of operations between values, and the evaluator that runs it.

Most operations are JAX's primitives. Calls of `jit` are inlined, and other calls have their insides as bodies. The
graph's own operations are `layer`, `stack`, `unstack`, `float8_dot`, and those that `as_operation` names.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from zerojax.params.trees import PyTree


@dataclasses.dataclass(eq=False)
class Value:
    """One array of the computation, with what it depends on."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool = False
    uses_weights: bool = False
    uses_batch: bool = False
    uses_state: bool = False  # the model's state, the random key, or a shared part of the batch
    sources: frozenset[str] = frozenset()  # if it is made of weights and constants alone, their names
    param: str | None = None  # its name, if it is a parameter itself
    constant: Any = None
    is_output: bool = False
    # Printing the links between values, as a traceback with arguments does, would walk every path of the graph.
    producer: "Op | None" = dataclasses.field(default=None, repr=False)
    consumers: list["Op"] = dataclasses.field(default_factory=list, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_inexact(self) -> bool:
        """Whether it can have a gradient, as complex numbers can too."""
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.inexact)

    @property
    def is_activation(self) -> bool:
        """Whether it depends on more than weights and constants."""
        return self.uses_batch or self.uses_state

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclasses.dataclass(eq=False)
class Op:
    """One operation. It runs its `function` if it has one, and otherwise its equation's primitive with `params`."""

    name: str
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    function: Callable[..., Sequence[Any]] | None = None
    body: "Graph | None" = None  # a layer's, or that of a call whose inside a pass has changed
    equation: Any = None
    caller: Any = None  # the equation that called the library's function of which this one is a part

    @property
    def effects(self) -> frozenset[Any]:
        inner = (op.effects for op in self.body.ops) if self.body else ()
        return frozenset(self.equation.effects if self.equation else ()).union(*inner)

    @property
    def scope(self) -> str:
        return str(self.equation.source_info.name_stack) if self.equation else ""

    @property
    def line(self) -> str:
        """The user's file and line that it comes from, for messages."""
        traceback = self.equation and (self.caller or self.equation).source_info.traceback
        frames = (frame for frame in (traceback.frames if traceback else ()) if not is_in_a_library(frame.file_name))
        return next((f"{frame.file_name}, line {frame.line_num}" for frame in frames), "an unknown line")

    def apply(self, *arrays: Any) -> Sequence[Any]:
        if self.function:
            return self.function(*arrays)
        source, primitive = self.equation.source_info, self.equation.primitive
        scopes = source_info_util.current_name_stack() + source.name_stack
        with self.equation.ctx.manager, source_info_util.user_context(source.traceback, name_stack=scopes):
            results = primitive.bind(*arrays, **primitive.get_bind_params(dict(self.params)))
        return results if primitive.multiple_results else [results]


class LayerName(NamedTuple):
    name: str  # such as `h/3`
    family: str  # such as `h/*`


class LayerResults(NamedTuple):
    """The outputs of a layer's body. Only a front end that declares its layers gives the last two."""

    values: list[Any]
    kept: PyTree = None  # what later chunks of the sequence get as their `past`
    sums: PyTree = None  # a `LossSums`, which the back end adds to the loss


@dataclasses.dataclass(eq=False, kw_only=True)
class Layer(Op):
    """One run of one layer. Layers that compute the same function share one `body`, so a pass sees it once."""

    body: "Graph"
    names: tuple[LayerName, ...]  # several if a block's modules are numbered apart
    repeat: int  # consecutive layers whose weights have the same shapes share this number
    weight_count: int  # the first inputs are the weights that are this layer's alone
    remat: Any = None  # what it keeps for the backward pass, as a `Remat`, if it may be run again
    offloads_input: bool = False
    is_unrolled: bool = False  # whether a scan over it becomes straight code

    @property
    def label(self) -> str:
        return " + ".join(each.name for each in self.names)

    @property
    def weights(self) -> list[Value]:
        return self.inputs[: self.weight_count]

    @property
    def results(self) -> LayerResults:
        return jax.tree.unflatten(jax.tree.structure(self.body.outputs), self.outputs)

    def apply(self, *arrays: Any) -> Sequence[Any]:
        return jax.tree.leaves(self.body.run(arrays))


class LossInputs(NamedTuple):
    """The inputs of a loss's graph. The last two exist only if the sequence is cut into chunks."""

    params: dict[str, Any]
    state: dict[str, Any]
    batch: PyTree
    key: Any
    chunk: Any = None
    past: PyTree = None  # each layer gets what it kept itself


class LossOutputs(NamedTuple):
    sums: Any
    params: dict[str, Any]  # those that the loss writes to
    state: dict[str, Any]


@dataclasses.dataclass(eq=False, frozen=True)
class Graph:
    """`print` shows its operations. `zerojax.graph.builder` makes one, and replaces parts of one."""

    inputs: PyTree
    ops: list[Op]
    outputs: PyTree
    notes: tuple[str, ...] = ()  # the passes' lines for the summary
    warnings: tuple[str, ...] = ()

    @property
    def layers(self) -> list[Layer]:
        return [op for op in self.ops if isinstance(op, Layer)]

    def with_note(self, note: str, warning: str | None = None) -> "Graph":
        warnings = (*self.warnings, warning) if warning else self.warnings
        return dataclasses.replace(self, notes=(*self.notes, note), warnings=warnings)

    def run(self, inputs: PyTree) -> PyTree:
        evaluator = Evaluator(self.inputs, inputs)
        for op in self.ops:
            evaluator.run(op)
        return jax.tree.map(jnp.asarray, evaluator(self.outputs))

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def name(value: Value) -> str:
            if value.constant is not None:
                return f"constant:{value}" if value.shape else str(value.constant)
            return names.setdefault(value, value.param or f"v{len(names)}")

        def typed(values: PyTree) -> str:
            return ", ".join(f"{name(value)}:{value}" for value in jax.tree.leaves(values))

        graphs, lines = [self], []
        for number, graph in enumerate(graphs):  # which grows as bodies are met
            lines.append(f"{f'body {number}' if number else 'graph'}({typed(graph.inputs)}):")
            for op in graph.ops:
                graphs += [op.body] if op.body and op.body not in graphs else []
                title = f"layer {op.label}" if isinstance(op, Layer) else op.name
                body = f" by body {graphs.index(op.body)}" if op.body else ""
                lines.append(f"  {typed(op.outputs)} = {title}({', '.join(map(name, op.inputs))}){body}")
            lines.append(f"  return {', '.join(map(name, jax.tree.leaves(graph.outputs)))}")
        return "\n".join(lines)


class Evaluator:
    """Computes values on demand from those that it knows, running each operation once."""

    def __init__(self, values: PyTree, arrays: PyTree) -> None:
        self.known: dict[Value, Any] = {}
        self.learn(values, arrays)

    def learn(self, values: PyTree, arrays: PyTree) -> None:
        self.known.update(zip(jax.tree.leaves(values), jax.tree.leaves(arrays), strict=True))

    def __call__(self, values: PyTree) -> PyTree:
        """The arrays for a pytree of `Value`s."""
        self._run_producers(jax.tree.leaves(values))
        return jax.tree.map(lambda x: self.known[x] if x.constant is None else x.constant, values)

    def run(self, op: Op) -> None:
        if not op.outputs or any(value not in self.known for value in op.outputs):
            self.known.update(zip(op.outputs, op.apply(*self(op.inputs)), strict=True))

    def stack(self, values: Sequence[Value]) -> jax.Array:
        """`values` along a new first dim. Consecutive slices of one stack are taken from it without a copy."""
        if whole := sliced_from(values):
            return jax.lax.slice_in_dim(self(whole[0]), whole[1], whole[1] + len(values))
        return jnp.stack([jnp.asarray(array, values[0].dtype) for array in self(list(values))])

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
    op = values[0].producer
    if op is None or op.name != "unstack" or op.params["axis"] != 0:
        return None
    start = op.outputs.index(values[0])
    return (op.inputs[0], start) if op.outputs[start : start + len(values)] == list(values) else None


@functools.cache
def is_in_a_library(file: str | None) -> bool:
    folders = (sys.modules[name].__path__[0] for name in ("jax", "flax", "optax", "equinox") if name in sys.modules)
    return any(Path(file or "").is_relative_to(folder) for folder in folders)
