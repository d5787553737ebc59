"""Shards activations over the tensor and context axes, to match the splits of the weights.

It only adds sharding constraints and regroups products and look-ups, so a poor choice of splits changes no result.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from zerojax.analysis.regions import Cut, within
from zerojax.analysis.splits import Splits
from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, bodies, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import CUDNN_ATTENTION, is_reshape, ranges_taken
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.products import Product, product_of
from zerojax.graph.rows import Rows
from zerojax.params.spec import split_dims
from zerojax.passes.tensor_gathers import run_gather
from zerojax.sharding.axes import Dim, axes_of
from zerojax.sharding.hints import constrain, gather_weight, shard_count

_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "max", "min", "tanh", "logistic"),
    *("convert_element_type", "name", "sharding_constraint"),
)
_Meanings = Mapping[int, Dim | None]
"""Of some of an array's dims. XLA shards the others as it likes."""


def split_products(graph: Graph, spec: StepSpec) -> Graph:
    if not spec.splits_tokens:
        return graph
    flow = Dataflow(graph)
    dims = {name: param.logical.dims for name, param in spec.params.items() if param.split_by}
    return replace(graph, _Splitter(Splits(flow, dims, shard_count(Dim.HEADS)), Rows(flow)).rule)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["dim"])
@dataclasses.dataclass
class _Sections:
    """A fused result, held as one array for each section, so that taking it apart moves nothing between devices."""

    dim: int
    arrays: list[Any]

    @property
    def cut(self) -> Cut:
        return Cut(self.dim, tuple(array.shape[self.dim] for array in self.arrays))

    def joined(self) -> jax.Array:
        return jnp.concatenate(self.arrays, self.dim)


class _Splitter:
    def __init__(self, splits: Splits, rows: Rows) -> None:
        self._cuts, self._shared, self._rows = splits.cuts, splits.shared, rows
        self._fused: dict[Value, _Sections] = {}  # for values of the old graph. The new one drops unread joins
        self._gathered: dict[Any, Value] = {}  # so that queries, keys and values share one all-gather

    def rule(self, op: Op, build: Builder) -> list[Value] | None:
        if (results := self._results(op, build)) is None:
            return None
        self._fused |= {old: new for old, new in zip(op.outputs, results, strict=True) if isinstance(new, _Sections)}
        return [build.call(_Sections.joined, new) if isinstance(new, _Sections) else new for new in results]

    def _results(self, op: Op, build: Builder) -> Sequence[Any] | None:
        if product := product_of(op):
            return [self._product(product, build)]
        inputs = build.new(op.inputs)
        if not self._fused.keys().isdisjoint(op.inputs):
            apart = [self._fused.get(old, new) for old, new in zip(op.inputs, inputs, strict=True)]
            if by_section := build.call(functools.partial(_by_section, op), *apart):
                return by_section
        if op.name == "gather":
            has_rows_first = op.inputs[1].ndim > 1 and self._row_dim(op.inputs[1]) == 0
            return [build.call(functools.partial(run_gather, op, has_rows_first=has_rows_first), *inputs)]
        if op.name == "sharding_constraint" and op.inputs[0].sources and (cut := self._cuts.get(op.inputs[0])):
            return [build.call(functools.partial(_split_only, dim=cut.dim), *inputs)]  # such as `zerojax.gather`
        if op.name == "custom_vjp_call" and any(inner.name in CUDNN_ATTENTION for inner in bodies(op)[0].ops):
            return build.call(functools.partial(_attention, op), *inputs)
        return None

    def _product(self, product: Product, build: Builder) -> Any:
        """Megatron's scheme with sequence parallelism.

        A product that is split by columns all-gathers its input's positions over the tensor axis, and its result is
        split like its weight. Any other product leaves its result sharded by position, which for one that is split by
        rows takes a reduce-scatter. A small result that all the heads or channels read is left whole instead.
        """
        cut, result_cut = self._cuts.get(product.weight), self._cuts.get(product.result)
        x, weight = build.new([product.x, product.weight])
        x_within, result_within = self._meanings(product, Dim.LENGTH)
        x_between, result_between = self._meanings(
            product, Dim.LENGTH if product.result in self._shared else Dim.TOKENS
        )

        def multiply(x: jax.Array, weight: jax.Array) -> jax.Array:
            weight = _split_only(weight, cut.dim if cut else None)
            return product.op.apply(*((x, weight) if product.side else (weight, x)))[0]

        def by_rows(x: jax.Array, weight: jax.Array) -> jax.Array:
            if cut and cut.dim in product.summed:
                x = _constrain(x, x_within | {product.summed[cut.dim]: Dim.HIDDEN})
            return multiply(x, weight) if result_cut else _constrain(multiply(x, weight), result_between)

        def by_columns(cut: Cut, x: jax.Array, weight: jax.Array) -> Any:
            dim = product.columns[cut.dim]
            sections = result_cut.sections if result_cut and result_cut.dim == dim else ()
            weights = _take_apart(weight, cut.dim, sections) if len(sections) > 1 else [weight]
            results = [_constrain(multiply(x, each), result_within | {dim: Dim.HIDDEN}) for each in weights]
            if len(results) > 1:
                return _Sections(dim, results)
            return results[0] if result_cut else _constrain(results[0], result_between)

        if cut is None or cut.dim not in product.columns:
            return build.call(by_rows, x, weight)
        if (key := (_before_casts(product.x), product.x.dtype, *x_within.items())) not in self._gathered:
            self._gathered[key] = build.call(lambda x: _constrain(_constrain(x, x_between), x_within), x)
        return build.call(functools.partial(by_columns, cut), self._gathered[key], weight)

    def _row_dim(self, value: Value) -> int | None:
        """The dim that holds the rows and nothing else. A single row is not followed, and has no need to be."""
        dim = 0 if self._rows.count == 1 else self._rows.dim(value)
        return dim if dim is not None and all(x.inner == 1 for x in self._rows.digits.get(value, ())) else None

    def _meanings(self, product: Product, positions: Dim) -> tuple[dict[int, Dim | None], dict[int, Dim | None]]:
        """For the activation and the result, if only their rows and positions are sharded."""
        tokens: dict[int, Dim | None] = {}
        if self._rows.count > 1 and (row_dim := self._row_dim(product.x)) in product.tokens:
            tokens[row_dim] = Dim.ROWS
        others = [dim for dim in product.tokens if dim not in tokens and product.x.shape[dim] > 1]
        if others and (tokens or self._rows.count == 1):
            even = (dim for dim in (positions, Dim.LENGTH) if product.x.shape[others[0]] % shard_count(dim) == 0)
            tokens[others[0]] = next(even, None)
        of_result = {product.tokens[dim]: meaning for dim, meaning in tokens.items()}
        return tokens | dict.fromkeys(product.summed.values()), of_result | dict.fromkeys(product.columns.values())


def _by_section(op: Op, *arrays: Any) -> list[Any] | None:
    """The results of an operation that reads a fused result, unless it needs the sections joined."""
    fused = next(array for array in arrays if isinstance(array, _Sections))
    cut = fused.cut
    if op.name in _ELEMENTWISE:
        operands = zip(*(_sections(value, x, cut) for value, x in zip(op.inputs, arrays, strict=True)), strict=True)
        return [_Sections(cut.dim, [op.apply(*each)[0] for each in operands])]
    if op.name == "transpose":
        return [_Sections(op.params["permutation"].index(cut.dim), [op.apply(each)[0] for each in fused.arrays])]
    if is_reshape(op):
        return _reshape_sections(fused, op.inputs[0].shape, op.outputs[0].shape)
    ranges = ranges_taken(op, cut.dim)
    others = [(*value.shape[: cut.dim], *value.shape[cut.dim + 1 :]) for value in op.inputs + op.outputs]
    if not ranges or len(set(others)) > 1 or not all(within(cut, *bounds) for bounds in ranges):
        return None
    taken = (fused.arrays[cut.bounds.index(start) : cut.bounds.index(stop)] for start, stop in ranges)
    return [_Sections(cut.dim, each) if len(each) > 1 else each[0] for each in taken]


def _sections(value: Value, array: Any, cut: Cut) -> list[Any]:
    if isinstance(array, _Sections):
        return array.arrays if array.cut == cut else _sections(value, array.joined(), cut)
    if not value.shape or value.shape[cut.dim] == 1:
        return [array] * len(cut.sections)
    return (
        _take_apart(array, cut.dim, cut.sections)
        if value.sources
        else list(jax.lax.split(array, cut.sections, cut.dim))
    )


def _attention(op: Op, *arrays: Any) -> list[Any]:
    """JAX's call of cuDNN refuses sharded positions, and queries, keys and values that are sharded differently."""
    like = op.outputs[0].shape
    by_head = [value for value in op.inputs + op.outputs if value.ndim == 4 and value.shape[::3] == like[::3]]
    heads = Dim.HEADS if all(value.shape[2] % shard_count(Dim.HEADS) == 0 for value in by_head) else None

    def placed(values: list[Value], arrays: Sequence[Any]) -> list[Any]:
        pairs = zip(values, arrays, strict=True)
        return [constrain(array, Dim.ROWS, None, heads) if value in by_head else array for value, array in pairs]

    return placed(op.outputs, op.apply(*placed(op.inputs, arrays)))


def _before_casts(value: Value) -> Value:
    """Autocast gives each product its own cast of an input that they share."""
    return value.producer.inputs[0] if value.producer and value.producer.name == "convert_element_type" else value


def _constrain(array: jax.Array, meanings: _Meanings) -> jax.Array:
    mesh, anything = jax.sharding.get_abstract_mesh(), PartitionSpec.UNCONSTRAINED
    spec = (axes_of(meanings[dim], mesh) or None if dim in meanings else anything for dim in range(array.ndim))
    return jax.lax.with_sharding_constraint(array, PartitionSpec(*spec))


def _split_only(weight: jax.Array, dim: int | None) -> jax.Array:
    """Gathers a weight over every axis, except for the tensor axis along `dim`."""
    split = axes_of(Dim.HIDDEN, jax.sharding.get_abstract_mesh()) or None
    gradient = (split if i == dim else PartitionSpec.UNCONSTRAINED for i in range(weight.ndim))
    return gather_weight(weight, split_dims(weight.ndim, dim), PartitionSpec(*gradient))


def _take_apart(weight: jax.Array, dim: int, sections: tuple[int, ...]) -> list[jax.Array]:
    """The sections of a fused weight. It is split along another dim meanwhile, so it moves by all-to-alls.

    Its gradient is whole over the ZeRO group until it is back. Otherwise the two axes would swap dims by a
    collective-permute, which forces pipeline stages into lock-step.
    """
    sizes = ((index, size) for index, size in enumerate(weight.shape) if index != dim)
    other = next((index for index, size in sizes if size % shard_count(Dim.HIDDEN) == 0), None)
    usual, meanwhile = (split_dims(weight.ndim, each) for each in (dim, other))
    moved = constrain(constrain(weight, *usual), *meanwhile)
    return [constrain(each, *meanwhile) for each in jax.lax.split(moved, sections, dim)]


def _reshape_sections(fused: _Sections, before: tuple[int, ...], after: tuple[int, ...]) -> list[Any] | None:
    """To [..., 3, heads, width] the sections are stacked, and to [..., 3 x heads, width] they stay apart."""
    outer, size = math.prod(before[: fused.dim]), before[fused.dim]
    for dim, new in enumerate(after):
        if math.prod(after[:dim]) == outer and all(section * new % size == 0 for section in fused.cut.sections):
            arrays = [array.reshape(*after[:dim], -1, *after[dim + 1 :]) for array in fused.arrays]
            return [jnp.concatenate(arrays, dim) if new == len(arrays) else _Sections(dim, arrays)]
    return None
