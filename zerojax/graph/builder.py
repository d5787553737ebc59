"""Makes graphs: by tracing functions, and from other graphs with parts of them replaced."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from zerojax.graph.graph import Graph, Layer, Op, Value, is_in_a_library
from zerojax.graph.operations import PREFIX
from zerojax.params.trees import PyTree
from zerojax.runtime.compat import live_part

Rule = Callable[[Op, "Builder"], Sequence[Value] | None]
"""Gives the new outputs of an operation of the old graph, or None to keep the operation."""

# The parameter that holds each kind of call's inside. A body's inputs are the last of the call's.
CALLS = {
    **dict.fromkeys(["jit", "remat2", "scan", "shard_map"], "jaxpr"),
    **dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"),
    "custom_vmap_call": "call",
    "while": "body_jaxpr",
    "cond": "branches",
}
REWRITABLE = ("layer", "remat2", "scan")
_bodies: weakref.WeakKeyDictionary[Op, list[Graph]] = weakref.WeakKeyDictionary()


def replace(graph: Graph, rule: Rule, *, inside_calls: bool = True) -> Graph:
    """A graph in which `rule` has replaced operations, also inside layers, scans and checkpoints.

    To replace a whole subgraph, a rule waits for its last operation and computes that one's outputs from the subgraph's
    inputs. The operations that nothing reads any more are dropped.

    >>> def fuse(op, build):  # log(exp(x)) becomes x
    ...     inner = op.inputs[0].producer
    ...     return build.new(inner.inputs) if op.name == "log" and inner and inner.name == "exp" else None
    >>> graph = trace(lambda x: jnp.log(jnp.exp(x)) * 2, Value((4,), jnp.dtype("float32")))
    >>> print(replace(graph, fuse))
    graph(v0:float32[4]):
      v1:float32[4] = mul(v0, 2.0)
      return v1
    """
    build = Builder(rule, inside_calls=inside_calls)
    return dataclasses.replace(build.rebuilt(graph), notes=graph.notes, warnings=graph.warnings)


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Graph:
    """The graph of `function` on arrays like these pytrees of `Value`s."""
    build, inputs = Builder(), jax.tree.map(as_input, arguments)
    return build.finish(inputs, build.call(function, *inputs))


def as_input(*values: Value) -> Value:
    """An input of a body that stands for any one of `values`."""
    joined = _made_of(values, values[0])
    return joined if all(value.sources for value in values) else dataclasses.replace(joined, sources=frozenset())


def of_type(array: Any, **facts: Any) -> Value:
    """A value with the shape and dtype of `array`. JAX's tokens have neither."""
    shape, dtype = getattr(array, "shape", ()), getattr(array, "dtype", None)
    return Value(tuple(shape), dtype, getattr(array, "weak_type", False), **facts)


class Builder:
    """Collects the operations of a new graph. Each value that it makes knows what it depends on."""

    def __init__(self, rule: Rule | None = None, *, inside_calls: bool = False) -> None:
        self._rule, self._inside_calls = rule, inside_calls
        self._ops: list[Op] = []
        self._new: dict[Value, Value] = {}
        self._constants: dict[int, Value] = {}
        self._rebuilt: dict[Graph, Graph] = {}
        self._early: set[Op] = set()
        self._has_replaced = False

    def new(self, old: PyTree) -> PyTree:
        """What has become of these values of the graph that is being copied."""
        return jax.tree.map(lambda x: self._new[x] if x.constant is None else self._constant(x, x.constant), old)

    def call(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Adds the operations of `function`, which gets arrays in place of the values in `arguments`."""
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(Value.abstract, arguments))
        return jax.tree.unflatten(jax.tree.structure(results), self._read(jaxpr, jax.tree.leaves(arguments)))

    def add(self, op: Op, types: Sequence[Any]) -> list[Value]:
        """Adds a new operation, whose outputs are like `types`."""
        op.outputs = [_made_of(op.inputs, like, producer=op) for like in types]
        self._ops.append(op)
        return op.outputs

    def copy(self, op: Op, **changes: Any) -> list[Value]:
        """Adds an operation of the old graph, with these fields changed and the rule applied to its inside."""
        if self._inside_calls and op.name in REWRITABLE and (body := self._body(op)) is not bodies(op)[0]:
            self._has_replaced = True
            changes |= {"body": body} | ({} if isinstance(op, Layer) else {"function": around(op, body.run)})
        return self.add(dataclasses.replace(op, **{"inputs": self.new(op.inputs)} | changes), op.outputs)

    def inline(self, graph: Graph, inputs: PyTree) -> PyTree:
        """Copies the operations of `graph` through the rule, and returns its outputs for these new `inputs`."""
        self._new.update(zip(jax.tree.leaves(graph.inputs), jax.tree.leaves(inputs), strict=True))
        for op in graph.ops:
            if op not in self._early:
                self._visit(op)
        return self.new(graph.outputs)

    def early(self, old: Sequence[Value]) -> list[Value]:
        """As `new`, also for values that the old graph computes only later."""
        pending = list(old)
        while pending:
            op = pending[-1].producer
            if op is None or pending[-1] in self._new:
                pending.pop()
            elif missing := [value for value in op.inputs if value.producer and value not in self._new]:
                pending += reversed(missing)
            else:
                self._early.add(op)
                self._visit(op)
        return self.new(list(old))

    def _visit(self, op: Op) -> None:
        outputs = self._rule(op, self) if self._rule else None
        self._has_replaced |= outputs is not None
        self._new.update(zip(op.outputs, self.copy(op) if outputs is None else outputs, strict=True))

    def stack(self, values: Sequence[Value]) -> Value:
        op = Op("stack", list(values), params={"axis": 0}, function=lambda *arrays: [jnp.stack(arrays)])
        return self.add(op, [Value((len(values), *values[0].shape), values[0].dtype)])[0]

    def unstack(self, stack: Value) -> list[Value]:
        op = Op("unstack", [stack], params={"axis": 0}, function=jnp.unstack)
        return self.add(op, [Value(stack.shape[1:], stack.dtype)] * stack.shape[0])

    def finish(self, inputs: PyTree, outputs: PyTree) -> Graph:
        """The graph of the operations that `outputs` need, of layers, and of those with side effects."""
        needed, ops = set(jax.tree.leaves(outputs)), []
        for value in needed:
            value.is_output = True
        for op in reversed(self._ops):
            if isinstance(op, Layer) or not needed.isdisjoint(op.outputs) or op.effects:
                needed.update(op.inputs)
                ops.append(op)
        for op in reversed(ops):
            for value in op.inputs:
                value.consumers.append(op)
        return Graph(inputs, ops[::-1], outputs)

    def rebuilt(self, graph: Graph) -> Graph:
        inputs = jax.tree.map(lambda x: dataclasses.replace(as_input(x), param=x.param), graph.inputs)
        return self.finish(inputs, self.inline(graph, inputs))

    def _body(self, call: Op) -> Graph:
        """The body of `call` after the rule. It is the same object if the rule has left it alone."""
        (body,) = bodies(call)
        if body not in self._rebuilt:
            inner = Builder(self._rule, inside_calls=True)
            new = inner.rebuilt(body)
            self._rebuilt[body] = new if inner._has_replaced else body
        return self._rebuilt[body]

    def _constant(self, like: Any, array: Any) -> Value:
        """A scalar is a new value each time, so that layers which happen to share one still look alike."""
        value = of_type(like, constant=array)
        return self._constants.setdefault(id(array), value) if value.shape else value

    def _read(self, jaxpr: Any, arguments: Sequence[Value], caller: Any = None) -> list[Value]:
        inner = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(inner.invars, arguments, strict=True))
        values.update(
            (x, self._constant(x.aval, array)) for x, array in zip(inner.constvars, _consts(jaxpr), strict=True)
        )

        def read(atom: Any) -> Value:
            return of_type(atom.aval, constant=atom.val) if isinstance(atom, core.Literal) else values[atom]

        for eqn in inner.eqns:
            name, inputs = eqn.primitive.name, [*map(read, eqn.invars)]
            if name == "jit" and not eqn.params["name"].startswith(PREFIX):
                outputs = self._read(eqn.params["jaxpr"], inputs, caller or _as_caller(eqn, eqn.params["jaxpr"]))
            else:
                name = eqn.params["name"] if name == "jit" else name
                op = Op(name, inputs, params=eqn.params, equation=eqn, caller=caller)
                outputs = self.add(op, [variable.aval for variable in eqn.outvars])
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [*map(read, inner.outvars)]


def bodies(op: Op) -> list[Graph]:
    """The inside of a call, or each branch of a `cond`. Other operations have none."""
    if op.body:
        return [op.body]
    if not (key := op.equation and CALLS.get(op.equation.primitive.name)):
        return []
    if op not in _bodies:
        _bodies[op] = [_read_body(op, jaxpr) for jaxpr in (op.params[key] if key == "branches" else [op.params[key]])]
    return _bodies[op]


def carried_inputs(loop: Op) -> range:
    """The positions among a call's inputs of what it carries from trip to trip. They are also its first outputs.

    For a `scan` the ranks tell, since the equation's own record differs between JAX versions.
    """
    if loop.name != "scan":
        return range(len(loop.inputs) - len(loop.outputs), len(loop.inputs)) if loop.name == "while" else range(0)
    body = loop.params["jaxpr"]
    stop = sum(value.ndim == inner.ndim for value, inner in zip(loop.inputs, body.in_avals, strict=True))
    count = sum(value.ndim == inner.ndim for value, inner in zip(loop.outputs, body.out_avals, strict=True))
    return range(stop - count, stop)


def _read_body(call: Op, jaxpr: Any) -> Graph:
    """A body that no pass may change is read without the work that only its derivative would need."""
    caller = call.caller or _as_caller(call.equation, jaxpr)
    jaxpr = jaxpr if call.name in REWRITABLE else live_part(jaxpr)
    variables, inputs = getattr(jaxpr, "jaxpr", jaxpr).invars, []
    for position, variable in enumerate(variables, len(call.inputs) - len(variables)):
        if position in carried_inputs(call):
            value = _made_of(call.inputs, variable.aval)
            inputs.append(
                dataclasses.replace(value, uses_state=value.uses_state or not value.uses_batch, sources=frozenset())
            )
        else:
            inputs.append(_made_of([call.inputs[position]], variable.aval))
    build = Builder()
    return build.finish(inputs, build._read(jaxpr, inputs, caller))


def around(call: Op, run: Callable[[Sequence[Any]], Any]) -> Callable[..., Sequence[Any]]:
    """The `checkpoint` or the `scan` that `call` is, around another body."""
    params, carried = call.params, carried_inputs(call)
    if call.name == "remat2":
        prevents_cse = any(jax.tree.leaves(params["prevent_cse"]))
        return jax.checkpoint(lambda *arrays: run(arrays), policy=params["policy"], prevent_cse=prevents_cse)

    def trip(shared: Sequence[Any], carry: list[Any], slices: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = run([*shared, *carry, *slices])
        return results[: len(carry)], results[len(carry) :]

    def scan(*arrays: Any) -> list[Any]:
        shared, carry, stacks = arrays[: carried.start], arrays[carried.start : carried.stop], arrays[carried.stop :]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        return jax.tree.leaves(jax.lax.scan(functools.partial(trip, shared), list(carry), stacks, **options))

    return scan


def _made_of(inputs: Sequence[Value], like: Any, producer: Op | None = None) -> Value:
    value = of_type(like, producer=producer)
    for each in inputs:
        value.uses_weights |= each.uses_weights
        value.uses_batch |= each.uses_batch
        value.uses_state |= each.uses_state
    if value.uses_weights and not value.is_activation:
        value.sources = frozenset().union(*(each.sources for each in inputs))
    return value


def _consts(jaxpr: Any) -> Sequence[Any]:
    """Those of a body that is only read may have been left behind."""
    return getattr(jaxpr, "consts", None) or [None] * len(getattr(jaxpr, "jaxpr", jaxpr).constvars)


def _as_caller(eqn: Any, jaxpr: Any) -> Any:
    """JAX caches a library function's jaxpr, which has the lines of whoever called it first."""
    return eqn if is_in_a_library(getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_filename) else None
