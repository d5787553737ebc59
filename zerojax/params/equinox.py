"""What Equinox's conventions say of a model's leaves. zerojax never imports Equinox: a model that uses it has."""

import sys
from collections.abc import Iterator
from typing import Any

import jax

from zerojax.params.trees import PyTree, leaf_paths


def module_paths(tree: PyTree) -> set[str]:
    """The paths of the leaves inside Equinox's modules, where a Python float is a setting and never a weight."""
    return _paths_inside(tree, "Module")


def state_paths(tree: PyTree) -> set[str]:
    return _paths_inside(tree, "State", "StateIndex")


def linear_paths(tree: PyTree) -> set[str]:
    """The paths of the linear layers' weights, which Equinox stores as (out, in)."""
    return {path for path in _paths_inside(tree, "Linear") if path.rpartition("/")[2] == "weight"}


def states(tree: PyTree) -> dict[jax.tree_util.PyTreeDef, str]:
    """The path of each `State`, by its structure. That holds its layers' markers, so an updated one has it too."""
    return {jax.tree.structure(node): path for path, node in _nodes(tree, "State")}


def updated_paths(tree: PyTree) -> set[str]:
    """The paths in its `State`s, unless all its layers that keep statistics there are in inference mode."""
    is_training = any(not layer.inference for _, layer in _nodes(tree, "BatchNorm", "SpectralNorm"))
    return _paths_inside(tree, "State") if is_training else set()


def for_inference(tree: PyTree) -> PyTree:
    """`tree` with its dropout and batch norm layers in inference mode."""
    return sys.modules["equinox"].nn.inference_mode(tree) if module_paths(tree) else tree


def _paths_inside(tree: PyTree, *kinds: str) -> set[str]:
    return {path for prefix, node in _nodes(tree, *kinds) for path in leaf_paths({prefix: node} if prefix else node)}


def _nodes(tree: PyTree, *kinds: str) -> Iterator[tuple[str, Any]]:
    """The outermost instances of Equinox's classes of these names, with their paths."""
    if equinox := sys.modules.get("equinox"):
        classes = tuple(equinox.Module if kind == "Module" else getattr(equinox.nn, kind) for kind in kinds)
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, classes)):
            if isinstance(node, classes):
                yield jax.tree_util.keystr(keys, simple=True, separator="/"), node
