"""Groups a model's parameters into layers by their paths, such as `h/3/...` or `Block_3/...`."""

import collections
import fnmatch
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from zerojax.errors import ConfigError, nearest
from zerojax.graph.graph import LayerName

AUTO = "auto"
_NEARLY_ALL = 0.9


class LayerPaths(NamedTuple):
    layer_of: Mapping[str, LayerName]  # for each parameter that belongs to one
    may_be_stacked: frozenset[str]  # the parameters over which a `scan` is taken for a loop over layers


def group_by_path(shapes: Mapping[str, tuple[int, ...]], pattern: str | None) -> LayerPaths:
    """Groups the parameters as `layers.path` says. Raises if that is a pattern which matches nothing."""
    if pattern is None:
        return LayerPaths({}, frozenset())
    if pattern == AUTO:
        return LayerPaths(_numbered({path: math.prod(shape) for path, shape in shapes.items()}, 0), frozenset(shapes))
    depth = pattern.count("/") + 1
    prefixes = {path: "/".join(path.split("/")[:depth]) for path in shapes}
    layer_of = {path: LayerName(name, pattern) for path, name in prefixes.items() if fnmatch.fnmatchcase(name, pattern)}
    if not layer_of:
        known = {layer.family for layer in group_by_path(shapes, AUTO).layer_of.values()} or set(prefixes.values())
        raise ConfigError(
            f"layers.path '{pattern}' matches no part of the model; it should match the path of each layer, "
            f"such as '{nearest(pattern, known)[0]}', or be auto or null"
        )
    is_one_part = len(set(layer_of.values())) == 1  # which can only be a stack
    return LayerPaths({} if is_one_part else layer_of, frozenset(layer_of))


def by_pattern(chosen: Collection[str], paths: Iterable[str]) -> list[str]:
    """The `chosen` among `paths`, for a summary. One pattern such as `h/*/up` stands for all that it matches."""
    alike = collections.defaultdict(list)
    for path in paths:
        alike[re.sub(r"\d+", "*", path, count=1)].append(path)
    names = []
    for pattern, group in alike.items():
        found = [path for path in group if path in chosen]
        names += [pattern] if len(found) == len(group) > 1 else found
    return names


def _numbered(sizes: Mapping[str, int], start: int) -> dict[str, LayerName]:
    """The layers that the first numbered part of each path gives, from part `start` on."""
    families: dict[str, dict[str, dict[str, int]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for path, size in sizes.items():
        parts = path.split("/")
        depth = next((index for index in range(start, len(parts)) if re.search(r"\d+$", parts[index])), None)
        if depth is not None:
            name = "/".join(parts[: depth + 1])
            families[re.sub(r"\d+$", "*", name)][name][path] = size
    found: dict[str, LayerName] = {}
    for family, members in families.items():
        for name, own in members.items():
            inner = _numbered(own, name.count("/") + 1)
            if len(members) == 1 or _is_a_container(own, inner):
                found |= inner
            else:
                found |= dict.fromkeys(own, LayerName(name, family))
    return found


def _is_a_container(sizes: Mapping[str, int], inner: Mapping[str, LayerName]) -> bool:
    """Whether a numbered part, such as a ResNet's stage, holds little but blocks that have modules of their own."""
    blocks = {layer for path, layer in inner.items() if "/" in path.removeprefix(f"{layer.name}/")}
    in_blocks = sum(sizes[path] for path, layer in inner.items() if layer in blocks)
    return len(blocks) > 1 and in_blocks >= _NEARLY_ALL * sum(sizes.values())
