"""The parts of a batch that are not rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from zerojax.params.trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """Marks a part of a batch that has no rows, such as a table or another engine's `model`.

    Every microbatch and pipeline stage gets `tree` whole, without this wrapper. It gets no gradient. Scalars are
    shared without being marked.

    >>> import numpy as np
    >>> batch = {"x": np.ones((8, 4)), "class_weights": Shared(np.ones(8)), "beta": 0.1}
    """

    tree: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Constant:
    """Carries a leaf of a shared tree that is no array, such as a model's activation function, through `jit`."""

    value: Any


def is_shared(node: Any) -> bool:
    return isinstance(node, Shared)


def rows_of(batch: PyTree) -> PyTree:
    """`batch` without its shared parts."""
    return jax.tree.map(lambda node: None if is_shared(node) else node, batch, is_leaf=is_shared)


def rows_in(batch: PyTree) -> int:
    """The number of rows in a batch that has been checked."""
    return next((leaf.shape[0] for leaf in jax.tree.leaves(rows_of(batch)) if getattr(leaf, "shape", ())), 1)


def over_rows(function: Callable[[Any], Any], batch: PyTree) -> PyTree:
    """`batch` with `function` applied to each array that has rows."""
    return jax.tree.map(lambda node: node if is_shared(node) else function(node), batch, is_leaf=is_shared)


def with_rows(batch: PyTree, rows: PyTree) -> PyTree:
    """`batch` with other rows, which come in a tree like `rows_of(batch)`."""
    leaves = iter(jax.tree.leaves(rows))
    return over_rows(lambda _: next(leaves), batch)


def unwrapped(batch: PyTree) -> PyTree:
    """`batch` as a loss gets it. A shared NNX module is rebuilt, so it may change its own state within this trace."""

    def unwrap(node: Any) -> Any:
        return unwrapped(node.tree) if is_shared(node) else node.value if isinstance(node, Constant) else node

    return jax.tree.map(unwrap, batch, is_leaf=lambda node: isinstance(node, Shared | Constant))
