"""Groups a model's parameters into layers by their paths, such as `h/3/...` or `Block_3/...`."""

import collections
import fnmatch
import itertools
import math
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from zerojax.errors import ConfigError, nearest
from zerojax.graph.graph import LayerName

AUTO = "auto"
_NEARLY_ALL = 0.9

Shapes = Mapping[str, tuple[int, ...]]


class LayerPaths(NamedTuple):
    layer_of: Mapping[str, LayerName]  # for each parameter that belongs to one
    may_be_stacked: frozenset[str]  # the parameters that are taken for stacks of layers if the loss loops over them

    def name_of_stacks(self, paths: set[str]) -> str:
        """The part of the model that holds these parameters and no others, or else the first of them."""
        part = posixpath.commonpath([path.strip("/") for path in paths])
        return part if {x for x in self.may_be_stacked if x.startswith(f"{part}/")} == paths else min(paths)


def group_by_path(shapes: Shapes, pattern: str | None) -> LayerPaths:
    """Groups the parameters as `layers.path` says. Raises if that is a pattern which matches nothing."""
    if pattern is None:
        return LayerPaths({}, frozenset())
    if pattern == AUTO:
        return LayerPaths(_numbered(shapes, 0), frozenset(shapes))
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


def _numbered(shapes: Shapes, start: int) -> dict[str, LayerName]:
    """The layers that the first numbered part of each path gives, from part `start` on."""
    families: dict[str, dict[str, dict[str, tuple[int, ...]]]] = collections.defaultdict(dict)
    for path, shape in shapes.items():
        parts = path.split("/")
        depth = next((index for index in range(start, len(parts)) if re.search(r"\d+$", parts[index])), None)
        if depth is not None:
            name = "/".join(parts[: depth + 1])
            families[re.sub(r"\d+$", "*", name)].setdefault(name, {})[path] = shape
    found: dict[str, LayerName] = {}
    for family, members in families.items():
        for name, own in members.items():
            inner = _numbered(own, name.count("/") + 1)
            if len(members) == 1:
                found |= inner
            elif _is_a_container(own, inner, members.values()):
                found |= {path: x._replace(family=family + x.family.removeprefix(name)) for path, x in inner.items()}
            else:
                found |= dict.fromkeys(own, LayerName(name, family))
    return found


def _is_a_container(shapes: Shapes, inner: Mapping[str, LayerName], family: Collection[Shapes]) -> bool:
    """Whether a numbered part, such as a ResNet's stage, holds little but blocks that have modules of their own.

    If those differ while the parts of its `family` repeat, they are the sublayers of one layer, as in T5. Beside a
    matrix with a column for each of them, they are a layer's experts.
    """
    names = {layer for path, layer in inner.items() if "/" in path.removeprefix(f"{layer.name}/")}
    blocks: dict[LayerName | None, dict[str, tuple[int, ...]]] = collections.defaultdict(dict)
    for path, shape in shapes.items():
        blocks[inner[path] if inner.get(path) in names else None][path] = shape
    rest, counts = blocks.pop(None, {}).values(), collections.Counter(name.family for name in names).values()
    has_router = any(len(shape) == 2 and min(shape) in counts for shape in rest)
    if len(blocks) < 2 or has_router or _size(rest) > (1 - _NEARLY_ALL) * _size(shapes.values()):
        return False
    repeats = any(itertools.starmap(_are_alike, itertools.combinations(family, 2)))
    return not repeats or all(itertools.starmap(_are_alike, itertools.pairwise(blocks.values())))


def _are_alike(*parts: Shapes) -> bool:
    """Whether the weights of two parts have nearly all their shapes in common."""
    one, other = (collections.Counter(part.values()) for part in parts)
    return _size((one & other).elements()) >= _NEARLY_ALL * max(_size(part.values()) for part in parts)


def _size(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))
