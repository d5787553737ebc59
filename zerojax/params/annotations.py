"""Reads Flax's partitioning annotations, for the dim of each parameter that they give to tensor parallelism."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import linen, nnx
from flax.core import meta

from zerojax.params.trees import PyTree, is_linen, leaf_paths

_MESH_NAMES = frozenset(["tensor", "model", "tp", "mp", "mdl"])
# What T5X, MaxText and Flax's guides map to the tensor axis. They count where no logical axis rule names them.
_LOGICAL_NAMES = frozenset(["heads", "q_heads", "kv_heads", "joined_kv", "mlp", "hidden", "vocab"])


def annotated_dims(tree: PyTree, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int | None]:
    """For each annotated parameter, the dim to split or None. Empty unless some annotation names the tensor axis."""
    found: dict[str, int | None] = {}
    boxes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | meta.Partitioned))
    for path, box in zip(leaf_paths(tree), [each for each in boxes for _ in jax.tree.leaves(each)], strict=True):
        path = path.removeprefix("params/") if is_linen(tree) and not isinstance(box, nnx.Variable) else path
        names, rules = _names_and_rules(box)
        if path in shapes and names and len(names) <= len(shapes[path]):
            # From the end, as `nnx.vmap` adds dims in front, and adds no name unless it is told to.
            named = enumerate(names, start=len(shapes[path]) - len(names))
            found[path] = next((dim for dim, name in named if _means_tensor(name, rules)), None)
    return found if any(dim is not None for dim in found.values()) else {}


def _names_and_rules(box: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The name of each dim, and the logical axis rules that apply to them."""
    names: Any = None
    own_rules: Iterable[Any] | None = None
    if isinstance(box, nnx.Variable):
        names, own_rules = (box.get_metadata().get(key) for key in ("out_sharding", "sharding_rules"))
    elif isinstance(box, meta.Partitioned):
        names, own_rules = box.names, getattr(box, "rules", None)
    names = getattr(names, "spec", names)
    rules = [*(own_rules or ()), *linen.get_logical_axis_rules()]
    return tuple(names) if isinstance(names, tuple | list | jax.P) else (), dict(reversed(rules))


def _means_tensor(name: Any, rules: Mapping[str, Any]) -> bool:
    if isinstance(name, tuple | list):
        return any(_means_tensor(each, rules) for each in name)
    if name in rules:
        axes = rules[name]
        return not _MESH_NAMES.isdisjoint(axes if isinstance(axes, tuple | list) else [axes])
    return name in _MESH_NAMES | _LOGICAL_NAMES
