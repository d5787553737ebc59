"""A traced function as steps between arrays, which can be walked in both directions and into calls.

Unlike the graph from which layers are cut, this keeps each `scan` and `checkpoint` whole, with its body inside it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from zerojax.tracing.autocast import autocast_jaxpr
from zerojax.trees import Arrays, PyTree

_CALLS = ("remat2", "scan", "custom_jvp_call", "custom_vjp_call", "closed_call")


@dataclasses.dataclass(eq=False)
class Node:
    """One array of the computation."""

    aval: Any
    is_activation: bool = False
    sources: frozenset[str] = frozenset()  # if it is made of weights and constants alone, their paths
    param: str | None = None  # its path, if it is a parameter itself
    constant: Any = None
    producer: "Step | None" = None
    consumers: list["Step"] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())


Place = tuple[Node, int]
"""A dim of an array."""


@dataclasses.dataclass(eq=False)
class Step:
    """An equation of the jaxpr. Without one, it passes an array into or out of a call, which may stack or slice it."""

    eqn: Any
    inputs: list[Node]
    outputs: list[Node]
    position: int = 0
    body: "Body | None" = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.eqn else "pass"

    def apply(self, *arrays: Any) -> list[Any]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.eqn.params))
        return list(results) if primitive.multiple_results else [results]

    @property
    def reads_an_empty_array(self) -> bool:
        return any(0 in node.shape for node in self.inputs)

    @functools.cached_property
    def product(self) -> "Product | None":
        """Its parts, if it multiplies an activation by a weight."""
        for side in (0, 1) if self.name == "dot_general" and not self.reads_an_empty_array else ():
            if self.inputs[side].sources and self.inputs[1 - side].is_activation:
                return Product(self, side)
        return None

    @property
    def is_look_up(self) -> bool:
        """Whether it takes whole rows of a table of weights, by ids that are not constants."""
        if self.name != "gather" or not (self.inputs[0].sources and self.inputs[1].is_activation):
            return False
        (table, ids), numbers = self.inputs, self.eqn.params["dimension_numbers"]
        takes_rows = len(table.shape) == 2 and tuple(self.eqn.params["slice_sizes"]) == (1, table.shape[1])
        by_first_dim = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        return takes_rows and by_first_dim and numbers.offset_dims == (len(ids.shape) - 1,)


class Body(NamedTuple):
    """The steps of a function, or of the inside of a call."""

    inputs: list[Node]
    steps: list[Step]
    outputs: list[Node]


class Product(NamedTuple):
    """A `dot_general` of an activation, `x`, and a weight."""

    step: Step
    side: int  # of the weight

    @property
    def weight(self) -> Node:
        return self.step.inputs[self.side]

    @property
    def x(self) -> Node:
        return self.step.inputs[1 - self.side]

    @property
    def result(self) -> Node:
        return self.step.outputs[0]

    @property
    def summed(self) -> dict[int, int]:
        """From each dim of the weight that is summed over, to that of `x`."""
        dims = self.step.eqn.params["dimension_numbers"][0]
        return dict(zip(dims[self.side], dims[1 - self.side], strict=True))

    @property
    def columns(self) -> dict[int, int]:
        """From each dim that the weight alone gives to the result, to the result's."""
        return free_dims(self.step)[self.side]

    @property
    def tokens(self) -> dict[int, int]:
        """The same for `x`."""
        return free_dims(self.step)[1 - self.side]


def free_dims(dot: Step) -> list[dict[int, int]]:
    """For each operand of a `dot_general`, from the dims that it alone gives to the result, to the result's."""
    summed, batched = dot.eqn.params["dimension_numbers"]
    found, start = [], len(batched[0])
    for side, operand in enumerate(dot.inputs):
        free = [dim for dim in range(len(operand.shape)) if dim not in (*summed[side], *batched[side])]
        found.append({dim: start + index for index, dim in enumerate(free)})
        start += len(free)
    return found


class Dataflow:
    """The trace of a function of weights by path. Every traced array that it closes over counts as an activation.

    Attributes:
        body: the function itself, with calls of `jit` inlined.
        steps: all the steps in order, with the insides of calls in place of the calls.
    """

    def __init__(self, function: Callable[[Arrays], PyTree], weights: Arrays, autocast: np.dtype | None = None) -> None:
        self.steps: list[Step] = []
        self._structure: Any = None
        self.params = {
            path: Node(jax.typeof(weights[path]), sources=frozenset([path]), param=path) for path in sorted(weights)
        }

        def traced(arrays: list[jax.Array]) -> list[jax.Array]:
            self._leaves, self._structure = jax.tree.flatten(function(dict(zip(self.params, arrays, strict=True))))
            return [leaf for leaf in self._leaves if isinstance(leaf, jax.core.Tracer)]

        jaxpr = jax.make_jaxpr(traced)([weights[path] for path in self.params])
        self.body = self._read(autocast_jaxpr(jaxpr, autocast) if autocast else jaxpr, list(self.params.values()))

    def result(self, outputs: Sequence[jax.Array]) -> PyTree:
        """What the function returns, around these values of the body's outputs."""
        rest = iter(outputs)
        return self._structure.unflatten(next(rest) if isinstance(x, jax.core.Tracer) else x for x in self._leaves)

    def _read(self, jaxpr: Any, inputs: list[Node]) -> Body:
        inner, steps = getattr(jaxpr, "jaxpr", jaxpr), []
        nodes = dict(zip(inner.invars, inputs, strict=True))
        for variable, constant in zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True):
            nodes[variable] = Node(variable.aval, isinstance(constant, jax.core.Tracer), constant=constant)

        def read(atom: Any) -> Node:
            return Node(atom.aval, constant=atom.val) if isinstance(atom, core.Literal) else nodes[atom]

        for eqn in inner.eqns:
            operands = [*map(read, eqn.invars)]
            if eqn.primitive.name == "jit":
                _, own, outputs = self._read(eqn.params["jaxpr"], operands)
            else:
                is_call = eqn.primitive.name in _CALLS
                own = [self._call(eqn, operands) if is_call else self._add(eqn, operands, eqn.outvars)]
                outputs = own[0].outputs
            steps += own
            nodes.update(zip(eqn.outvars, outputs, strict=True))
        return Body(inputs, steps, [*map(read, inner.outvars)])

    def _call(self, eqn: Any, inputs: list[Node]) -> Step:
        def passed(nodes: list[Node], variables: list[Any]) -> list[Node]:
            return [self._add(None, [x], [to]).outputs[0] for x, to in zip(nodes, variables, strict=True)]

        jaxpr = eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]
        inside = passed(inputs, getattr(jaxpr, "jaxpr", jaxpr).invars)
        for carry in inside[carried_inputs(eqn)] if eqn.primitive.name == "scan" else ():
            carry.is_activation, carry.sources = True, frozenset()
        body = self._read(jaxpr, inside)
        return Step(eqn, inputs, passed(body.outputs, eqn.outvars), body=body)

    def _add(self, eqn: Any, inputs: list[Node], variables: list[Any]) -> Step:
        step, is_activation = Step(eqn, inputs, [], len(self.steps)), any(node.is_activation for node in inputs)
        sources = frozenset() if is_activation else frozenset().union(*(node.sources for node in inputs))
        step.outputs = [Node(variable.aval, is_activation, sources, producer=step) for variable in variables]
        for node in inputs:
            node.consumers.append(step)
        self.steps.append(step)
        return step


def carried_inputs(scan: Any) -> slice:
    """The carry among a `scan`'s inputs. Ranks tell, and the equation's own record differs between JAX versions."""

    def unstacked(outer: list[Any], inner: list[Any]) -> int:
        return sum(variable.aval.ndim == aval.ndim for variable, aval in zip(outer, inner, strict=True))

    stop = unstacked(scan.invars, scan.params["jaxpr"].in_avals)
    return slice(stop - unstacked(scan.outvars, scan.params["jaxpr"].out_avals), stop)
