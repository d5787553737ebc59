"""Reads Flax's partitioning annotations, for the dim of each parameter that they give to tensor parallelism."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import linen, nnx
from flax.core import meta

from zerojax.params.spec import Matrix, ParamInfo
from zerojax.params.trees import PyTree, is_linen, leaf_paths
from zerojax.sharding.names import TENSOR_NAMES, as_names

# What T5X, MaxText and Flax's guides map to the tensor axis. They count where no logical axis rule names them.
_LOGICAL_NAMES = frozenset(["heads", "q_heads", "kv_heads", "joined_kv", "mlp", "hidden", "vocab"])


def annotated_dims(tree: PyTree, parameters: Mapping[str, ParamInfo]) -> dict[str, int]:
    """The dim of each parameter that an annotation gives to the tensor axis. The trace decides for the others."""
    found: dict[str, int] = {}
    boxes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | meta.Partitioned))
    for path, box in zip(leaf_paths(tree), [each for each in boxes for _ in jax.tree.leaves(each)], strict=True):
        path = path.removeprefix("params/") if is_linen(tree) and not isinstance(box, nnx.Variable) else path
        names, rules = _names_and_rules(box)
        if path in parameters and _has_a_name_for_each_dim(parameters[path], names):
            named = enumerate(names, start=len(parameters[path].shape) - len(names))
            if (dim := next((dim for dim, name in named if _means_tensor(name, rules)), None)) is not None:
                found[path] = dim
    return found


def _has_a_name_for_each_dim(info: ParamInfo, names: tuple[Any, ...]) -> bool:
    """The dims that `nnx.vmap` adds in front need none. Attention's kernels often have two names for three dims."""
    of_a_layer = sum(map(len, info.form)) if isinstance(info.form, Matrix) else None
    return len(names) in (len(info.shape), of_a_layer)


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
        return not TENSOR_NAMES.isdisjoint(as_names(rules[name]))
    return name in TENSOR_NAMES | _LOGICAL_NAMES
