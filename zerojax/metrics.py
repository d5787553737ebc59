"""The kinds of metric that are not means, and how a tree of metrics is combined over microbatches."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.errors import ConfigError
from zerojax.params.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Metric:
    value: Any

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls, ["value"], [])


class Sum(Metric):
    """A metric that an evaluation adds up over its batches, element by element, such as a count of correct answers."""


class Max(Metric):
    """A metric whose largest value over an evaluation's batches is reported, element by element."""


class PerRow(Metric):
    """A metric with rows first, such as predictions. The engine returns all the batch's rows, in their order."""


def by_kind(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """Maps `function(kind, *arrays)` over trees of metrics. The kind is the class around an array, or None."""

    def one(node: Any, *rest: Any) -> Any:
        if not isinstance(node, Metric):
            return function(None, node, *rest)
        return jax.tree.map(lambda *arrays: function(type(node), *arrays), node, *rest)

    return jax.tree.map(one, tree, *others, is_leaf=lambda node: isinstance(node, Metric))


def to_arrays(metrics: PyTree, rows: int, weigh: Callable[[jax.Array], jax.Array]) -> PyTree:
    """A microbatch's metrics in the dtypes that they are combined in. `weigh` turns a bare one into a sum."""

    def convert(kind: type | None, value: Any) -> jax.Array:
        array = jnp.asarray(value, jnp.result_type(value))
        if kind is PerRow and array.shape[:1] != (rows,):
            raise ConfigError(
                f"a PerRow metric should have the microbatch's {rows} rows first, but has shape {array.shape}; "
                "repeat a value that is for a group of rows, as in jnp.repeat(margins, 2)"
            )
        if kind is None or jnp.issubdtype(array.dtype, jnp.floating):
            return array.astype(jnp.float32) if kind else weigh(array.astype(jnp.float32))
        return array if kind is PerRow else array.astype(int)

    return by_kind(convert, metrics)


def combine(tree: PyTree, other: PyTree) -> PyTree:
    return by_kind(lambda kind, a, b: (jnp.maximum if kind is Max else jnp.add)(a, b.astype(a.dtype)), tree, other)


def combine_stacked(tree: PyTree) -> PyTree:
    """Combines along each array's first dim."""
    return by_kind(lambda kind, x: x.max(0) if kind is Max else x.sum(0).astype(x.dtype), tree)


def over_batches(results: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Joins evaluations on the host, in 64 bits. Each has its `count`, by which its means are weighted."""
    listed = [dict(result) for result in results]
    if not listed:
        raise ConfigError("there is no batch to evaluate; pass at least one")
    counts = np.array([result.pop("count") for result in listed], np.float64)

    def join(kind: type | None, *values: np.ndarray) -> Any:
        if kind is PerRow:
            return np.concatenate(values)
        stacked = np.array(values, np.promote_types(values[0].dtype, np.int64))
        if kind:
            return stacked.max(0) if kind is Max else stacked.sum(0)
        return np.tensordot(counts, stacked, 1) / (counts.sum() or 1)

    return without_kinds(by_kind(join, *listed)) | {"count": counts.sum()}


def neutral(like: PyTree) -> PyTree:
    """What `combine` starts from."""

    def start(kind: type | None, leaf: Any) -> jax.Array:
        if kind is not Max:
            return jnp.zeros(leaf.shape, leaf.dtype)
        lowest = -jnp.inf if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.iinfo(leaf.dtype).min
        return jnp.full(leaf.shape, lowest, leaf.dtype)

    return by_kind(start, like)


def over_per_row(function: Callable[[jax.Array], jax.Array], tree: PyTree) -> PyTree:
    return by_kind(lambda kind, leaf: function(leaf) if kind is PerRow else leaf, tree)


def among_zeros(array: jax.Array, index: jax.Array, count: int, dim: int = 0) -> jax.Array:
    """`array` as part `index` of `count` along `dim`. The parts of a `PerRow` metric are joined by adding these up."""
    shape = (*array.shape[:dim], count * array.shape[dim], *array.shape[dim + 1 :])
    return jax.lax.dynamic_update_slice_in_dim(jnp.zeros(shape, array.dtype), array, index * array.shape[dim], dim)


def without_kinds(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: node.value if isinstance(node, Metric) else node, tree, is_leaf=lambda x: isinstance(x, Metric)
    )
