"""Runs a function with its activations sharded to match the splits of its weights.

It only adds sharding constraints and regroups products and look-ups, so a poor choice of splits changes no result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from zerojax.sharding.axes import Dim, Dims, axes_of
from zerojax.sharding.hints import constrain, shard_count
from zerojax.splitting.choosing import Choice
from zerojax.splitting.dataflow import Body, Dataflow, Node, Product, Step, carried_inputs
from zerojax.splitting.following import CUDNN_ATTENTION, Cut, ranges_taken, within
from zerojax.splitting.indexing import run_gather
from zerojax.trees import Arrays, PyTree

_ELEMENTWISE = ("add", "sub", "mul", "div", "max", "min", "tanh", "logistic", "convert_element_type", "name")
_Meanings = Mapping[int, Dim | None]
"""Of some of an array's dims. XLA shards the others as it likes."""


def run_split(
    function: Callable[[Arrays], PyTree],
    weights: Arrays,
    dims: Mapping[str, Dims],
    rows: int,
    autocast: np.dtype | None,
) -> PyTree:
    """`function(weights)` for a microbatch of `rows` rows, where `dims` says how the weights are split.

    Products are narrowed to the `autocast` dtype first, so that the devices exchange the narrow arrays.
    """
    flow = Dataflow(function, weights, autocast)
    cuts = Choice(flow, dims, shard_count(Dim.HEADS), rows).cuts
    return flow.result(_run(flow.body, cuts, rows, *(weights[path] for path in flow.params)))


def _row_and_length_dims(product: Product, rows: int) -> tuple[int | None, int | None]:
    """The dims of a product's activation that hold its rows and its positions, as far as sizes tell."""
    shape = product.x.shape
    row_dim = next((dim for dim in product.tokens if shape[dim] == rows), None)
    if row_dim is None and rows > 1:
        return None, None
    return row_dim, next((dim for dim in product.tokens if dim != row_dim and shape[dim] > 1), None)


class _Sections(NamedTuple):
    """A fused result, held as one array for each section, so that taking it apart moves nothing between devices."""

    dim: int
    arrays: list[jax.Array]

    @property
    def cut(self) -> Cut:
        return Cut(self.dim, tuple(array.shape[self.dim] for array in self.arrays))


def _run(body: Body, cuts: Mapping[Node, Cut], rows: int, *arrays: Any) -> list[Any]:
    runner = _Runner(dict(zip(body.inputs, arrays, strict=True)), cuts, rows)
    for step in body.steps:
        with jax.named_scope(str(step.eqn.source_info.name_stack) or "loss"):
            runner.known.update(zip(step.outputs, runner.results(step), strict=True))
    return [runner.read(node) if node.constant is None else jnp.asarray(node.constant) for node in body.outputs]


class _Runner:
    """Runs the steps of one body. `known` has the array, or the `_Sections`, of each node so far."""

    def __init__(self, known: dict[Node, Any], cuts: Mapping[Node, Cut], rows: int) -> None:
        self.known, self._cuts, self._rows = known, cuts, rows
        self._gathered: dict[Any, jax.Array] = {}  # so that queries, keys and values share one all-gather

    def read(self, node: Node) -> Any:
        value = self.known.get(node, node.constant)
        return jnp.concatenate(value.arrays, value.dim) if isinstance(value, _Sections) else value

    def results(self, step: Step) -> Sequence[Any]:
        if step.product:
            return [self._product(step.product)]
        if by_section := self._by_section(step):
            return by_section
        arrays, cut = [*map(self.read, step.inputs)], self._cuts.get(step.inputs[0]) if step.inputs else None
        if step.name == "gather":
            return [run_gather(step, arrays[0], arrays[1], self._rows)]
        if cut and step.name == "sharding_constraint" and step.inputs[0].sources:  # such as `zerojax.gather`
            return [_split_only(arrays[0], cut.dim)]
        if step.body and step.name in ("remat2", "scan") and _reads_weights(step):
            return run_call(step, functools.partial(_run, step.body, self._cuts, self._rows), arrays)
        if step.body and _calls_cudnn(step.body):
            return self._attention(step, arrays)
        return step.apply(*arrays)

    def _product(self, product: Product) -> Any:
        """Megatron's scheme with sequence parallelism.

        A product that is split by columns all-gathers its input's positions over the tensor axis, and its result is
        split like its weight. Any other product leaves its result sharded by position, which for one that is split by
        rows takes a reduce-scatter.
        """
        cut, result_cut = self._cuts.get(product.weight), self._cuts.get(product.result)
        x, weight = self.read(product.x), self.read(product.weight)
        x_within, result_within = self._meanings(product, Dim.LENGTH)
        x_between, result_between = self._meanings(product, Dim.TOKENS)

        def multiply(x: jax.Array, weight: jax.Array) -> jax.Array:
            weight = _split_only(weight, cut.dim if cut else None)
            return product.step.apply(*((x, weight) if product.side else (weight, x)))[0]

        if cut is None or cut.dim not in product.columns:
            if cut and cut.dim in product.summed:
                x = _constrain(x, x_within | {product.summed[cut.dim]: Dim.HIDDEN})
            return multiply(x, weight) if result_cut else _constrain(multiply(x, weight), result_between)
        if (key := (_before_casts(product.x), product.x.aval.dtype, *x_within.items())) not in self._gathered:
            self._gathered[key] = _constrain(_constrain(x, x_between), x_within)
        dim = product.columns[cut.dim]
        is_fused = result_cut is not None and result_cut.dim == dim and len(result_cut.sections) > 1
        weights = _take_apart(weight, cut.dim, result_cut.sections) if result_cut and is_fused else [weight]
        results = [
            _constrain(multiply(self._gathered[key], each), result_within | {dim: Dim.HIDDEN}) for each in weights
        ]
        if is_fused:
            return _Sections(dim, results)
        return results[0] if result_cut else _constrain(results[0], result_between)

    def _meanings(self, product: Product, positions: Dim) -> tuple[dict[int, Dim | None], dict[int, Dim | None]]:
        """For the activation and the result, if only their rows and positions are sharded."""
        row_dim, length_dim = _row_and_length_dims(product, self._rows)
        tokens: dict[int, Dim | None] = {} if row_dim is None or self._rows == 1 else {row_dim: Dim.ROWS}
        if length_dim is not None:
            even = (dim for dim in (positions, Dim.LENGTH) if product.x.shape[length_dim] % shard_count(dim) == 0)
            tokens[length_dim] = next(even, None)
        of_result = {product.tokens[dim]: meaning for dim, meaning in tokens.items()}
        return tokens | dict.fromkeys(product.summed.values()), of_result | dict.fromkeys(product.columns.values())

    def _by_section(self, step: Step) -> list[Any] | None:
        """The results of a step that reads a fused result, unless it needs the sections joined."""
        fused = next((x for x in map(self.known.get, step.inputs) if isinstance(x, _Sections)), None)
        if fused is None:
            return None
        cut, before = fused.cut, step.inputs[0].shape
        if step.name in _ELEMENTWISE:
            operands = zip(*(self._sections(node, cut) for node in step.inputs), strict=True)
            return [_Sections(cut.dim, [step.apply(*each)[0] for each in operands])]
        if step.name == "transpose":
            dim = step.eqn.params["permutation"].index(cut.dim)
            return [_Sections(dim, [step.apply(each)[0] for each in fused.arrays])]
        if step.name == "reshape" and step.eqn.params["dimensions"] is None:
            return _reshape_sections(fused, before, step.outputs[0].shape)
        ranges = ranges_taken(step, cut.dim)
        others = [(*node.shape[: cut.dim], *node.shape[cut.dim + 1 :]) for node in step.inputs + step.outputs]
        if not ranges or len(set(others)) > 1 or not all(within(cut, *bounds) for bounds in ranges):
            return None
        pieces = (fused.arrays[cut.bounds.index(start) : cut.bounds.index(stop)] for start, stop in ranges)
        return [_Sections(cut.dim, piece) if len(piece) > 1 else piece[0] for piece in pieces]

    def _sections(self, node: Node, cut: Cut) -> list[Any]:
        if isinstance(value := self.known.get(node), _Sections) and value.cut == cut:
            return value.arrays
        if not node.shape or node.shape[cut.dim] == 1:
            return [self.read(node)] * len(cut.sections)
        if node.sources:
            return _take_apart(self.read(node), cut.dim, cut.sections)
        return list(jax.lax.split(self.read(node), cut.sections, cut.dim))

    def _attention(self, step: Step, arrays: list[Any]) -> list[Any]:
        """JAX's call of cuDNN refuses sharded positions, and queries, keys and values that are sharded differently."""
        like = step.outputs[0].shape
        own = [node for node in step.inputs + step.outputs if len(node.shape) == 4 and node.shape[::3] == like[::3]]
        heads = Dim.HEADS if all(node.shape[2] % shard_count(Dim.HEADS) == 0 for node in own) else None

        def placed(nodes: list[Node], arrays: list[Any]) -> list[Any]:
            pairs = zip(nodes, arrays, strict=True)
            return [constrain(array, Dim.ROWS, None, heads) if node in own else array for node, array in pairs]

        return placed(step.outputs, step.apply(*placed(step.inputs, arrays)))


def run_call(step: Step, body: Callable[..., list[Any]], arrays: list[Any]) -> list[Any]:
    """A `checkpoint` or a `scan`, around another body."""
    params = step.eqn.params
    if step.name == "remat2":
        prevents_cse = any(jax.tree.leaves(params["prevent_cse"]))
        return jax.checkpoint(lambda *inputs: body(*inputs), policy=params["policy"], prevent_cse=prevents_cse)(*arrays)
    carried = carried_inputs(step.eqn)

    def trip(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*arrays[: carried.start], *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    return [*itertools.chain(*jax.lax.scan(trip, arrays[carried], arrays[carried.stop :], **options))]


def _reads_weights(step: Step) -> bool:
    return any(node.sources for node in step.inputs)


def _calls_cudnn(body: Body) -> bool:
    return any(step.name.startswith(CUDNN_ATTENTION) for step in body.steps)


def _before_casts(node: Node) -> Node:
    """Autocast gives each product its own cast of an input that they share."""
    return node.producer.inputs[0] if node.producer and node.producer.name == "convert_element_type" else node


def _constrain(array: jax.Array, meanings: _Meanings) -> jax.Array:
    mesh, anything = jax.sharding.get_abstract_mesh(), PartitionSpec.UNCONSTRAINED
    spec = (axes_of(meanings[dim], mesh) or None if dim in meanings else anything for dim in range(array.ndim))
    return jax.lax.with_sharding_constraint(array, PartitionSpec(*spec))


def _split_only(weight: jax.Array, dim: int | None) -> jax.Array:
    """Gathers a weight over every axis, except for the tensor axis along `dim`."""
    return constrain(weight, *(Dim.HIDDEN if index == dim else None for index in range(weight.ndim)))


def _take_apart(weight: jax.Array, dim: int, sections: tuple[int, ...]) -> list[jax.Array]:
    """The sections of a fused weight. It is split along another dim meanwhile, so it moves by all-to-alls."""
    sizes = ((index, size) for index, size in enumerate(weight.shape) if index != dim)
    other = next((index for index, size in sizes if size % shard_count(Dim.HIDDEN) == 0), None)
    return [_split_only(each, other) for each in jax.lax.split(_split_only(weight, other), sections, dim)]


def _reshape_sections(fused: _Sections, before: tuple[int, ...], after: tuple[int, ...]) -> list[Any] | None:
    """To [..., 3, heads, width] the sections are stacked, and to [..., 3 x heads, width] they stay apart."""
    outer, size = math.prod(before[: fused.dim]), before[fused.dim]
    for dim, new in enumerate(after):
        if math.prod(after[:dim]) == outer and all(section * new % size == 0 for section in fused.cut.sections):
            arrays = [array.reshape(*after[:dim], -1, *after[dim + 1 :]) for array in fused.arrays]
            return [jnp.concatenate(arrays, dim) if new == len(arrays) else _Sections(dim, arrays)]
    return None
