"""Paths: the names by which rules, summaries and checkpoints know a leaf."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
from flax import nnx
from flax.core import meta

PyTree: TypeAlias = Any
Arrays: TypeAlias = dict[str, jax.Array]
"""Arrays by path."""


def leaf_paths(tree: PyTree) -> list[str]:
    """The path of each leaf of `tree`, in the order of `jax.tree.leaves`.

    Flax's boxes (`nnx.Variable`, Linen's `Partitioned`) add nothing to a path, so a boxed tree and
    the same tree of bare arrays have the same paths.
    """
    paths = []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        for inner, _ in jax.tree.leaves_with_path(node):
            paths.append(jax.tree_util.keystr((*keys, *inner[1:]), simple=True, separator="/"))
    return paths


def by_path(tree: PyTree) -> dict[str, Any]:
    return dict(zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True))


def is_linen(tree: PyTree) -> bool:
    """Whether `tree` is Linen's variables: a mapping with a `params` collection."""
    return isinstance(tree, Mapping) and isinstance(tree.get("params"), Mapping)


def _is_box(node: Any) -> bool:
    return isinstance(node, nnx.Variable | meta.AxisMetadata)
