"""Follows one dim, such as the heads, from an array to all the others that share it."""

import itertools
import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from jax.sharding import PartitionSpec

from zerojax.sharding.axes import TENSOR, axes_by_dim
from zerojax.splitting.dataflow import Node, Place, Step, free_dims

CUDNN_ATTENTION = "dot_product_attention"  # how the names of its primitives begin


class Cut(NamedTuple):
    """A dim that is split over the tensor axis. Each of its sections is split by itself, as those of a fused QKV."""

    dim: int
    sections: tuple[int, ...]

    @property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.sections)]


def whole_cut(node: Node, dim: int) -> Cut:
    return Cut(dim, (node.shape[dim],))


class Region(NamedTuple):
    cuts: dict[Node, Cut]
    is_blocked: bool  # whether the dim goes on somewhere in a form that does not divide


def follow(start: Node, cut: Cut, parts: int, taken: Container[Node] = ()) -> Region:
    """The arrays that share `cut`, short of the activations that are `taken`.

    A weight leads only to other forms of itself, and a constant nowhere, since many layers may read either.
    """
    cuts, pending, is_blocked = {start: cut}, [start], False
    while pending:
        node = pending.pop()
        for step in filter(None, [node.producer, *node.consumers]):
            for other, own in _across(step, node, cuts[node], parts):
                is_open = other.sources or (node.is_activation and other.is_activation and other not in taken)
                if is_open and other not in cuts:
                    if own:
                        cuts[other] = own
                        pending.append(other)
                    is_blocked |= not own
    return Region(cuts, is_blocked)


def _across(step: Step, node: Node, cut: Cut, parts: int) -> Iterator[tuple[Node, Cut | None]]:
    """The cuts of the step's other arrays, or None for one that has the dim in a form that does not divide."""
    if step.name == "squeeze" or (step.name == "reshape" and step.eqn.params["dimensions"] is None):
        other = step.outputs[0] if node is step.inputs[0] else step.inputs[0]
        yield other, reshaped(cut, node.shape, other.shape, parts)
    elif ranges := ranges_taken(step, cut.dim):
        if node is step.inputs[0]:
            yield from ((piece, within(cut, *bounds)) for piece, bounds in zip(step.outputs, ranges, strict=True))
        else:
            yield step.inputs[0], _around(step.inputs[0], cut, ranges[step.outputs.index(node)][0], parts)
    else:
        for same in (same for same in same_dims(step) if (node, cut.dim) in same):
            for other, dim in same:
                size = other.shape[dim]
                fewer_heads = whole_cut(other, dim) if size % parts == 0 else None
                yield other, cut._replace(dim=dim) if size == node.shape[cut.dim] else fewer_heads


def reshaped(cut: Cut, before: tuple[int, ...], after: tuple[int, ...], parts: int) -> Cut | None:
    """The cut that gives each device the same elements after a reshape, if there is one."""
    outer, size = math.prod(before[: cut.dim]), before[cut.dim]
    runs = outer * len(cut.sections)  # of the flattened array, each of which is split by itself
    for dim, new in enumerate(after if math.prod(after) else ()):
        leading = math.prod(after[:dim])
        if leading == outer and (new == size or all(x * new % (size * parts) == 0 for x in cut.sections)):
            return Cut(dim, tuple(section * new // size for section in cut.sections))
        if len(set(cut.sections)) == 1 and runs % leading == 0 and leading * new % (runs * parts) == 0:
            return Cut(dim, (new * leading // runs,) * (runs // leading))
    return None


def ranges_taken(step: Step, dim: int) -> list[tuple[int, int]]:
    """The range of `dim` that each output holds, if the step takes that dim apart."""
    if step.name == "split" and step.eqn.params["axis"] == dim:
        return list(itertools.pairwise([0, *itertools.accumulate(map(int, step.eqn.params["sizes"]))]))
    if step.name == "slice" and step.outputs[0].shape[dim] != step.inputs[0].shape[dim]:
        start, stop = (step.eqn.params[name][dim] for name in ("start_indices", "limit_indices"))
        return [(start, stop)] if stop - start == step.outputs[0].shape[dim] else []
    return []


def within(cut: Cut, start: int, stop: int) -> Cut | None:
    """The cut of a range, if that consists of whole sections."""
    if start == stop or not {start, stop} <= set(cut.bounds):
        return None
    return Cut(cut.dim, cut.sections[cut.bounds.index(start) : cut.bounds.index(stop)])


def _around(whole: Node, piece: Cut, start: int, parts: int) -> Cut | None:
    """The cut of an array that has a `piece` at `start`, with a section for each other piece that is taken from it."""
    others = (bound for step in whole.consumers for bounds in ranges_taken(step, piece.dim) for bound in bounds)
    bounds = sorted({0, whole.shape[piece.dim], *others, *(start + bound for bound in piece.bounds)})
    sections = tuple(stop - begin for begin, stop in itertools.pairwise(bounds))
    return None if any(section % parts for section in sections) else Cut(piece.dim, sections)


def same_dims(step: Step) -> list[list[Place]]:
    """The groups of dims, among the step's inputs and outputs, that are one and the same dim."""
    if not (step.inputs and step.outputs):
        return []
    first, out, params = step.inputs[0], step.outputs[0], step.eqn.params if step.eqn else {}
    ndim, nodes = len(first.shape), step.inputs + step.outputs
    if step.name == "pass":
        back = range(1, min(ndim, len(out.shape)) + 1)
        return [[(first, ndim - dim), (out, len(out.shape) - dim)] for dim in back]
    if step.name == "dot_general":
        pairs = (zip(*dims, strict=True) for dims in params["dimension_numbers"])
        summed, batched = ([[(first, left), (step.inputs[1], right)] for left, right in each] for each in pairs)
        free = zip(step.inputs, free_dims(step), strict=True)
        kept = [[(operand, dim), (out, new)] for operand, dims in free for dim, new in dims.items()]
        return summed + kept + [[*same, (out, dim)] for dim, same in enumerate(batched)]
    if step.name == "shard_map":
        return [split_by_specs(step)]
    if step.name.startswith(CUDNN_ATTENTION):
        return [[(node, 2) for node in (*step.inputs[:3], out) if len(node.shape) == 4]]
    if step.name == "transpose":
        groups = [[(first, old), (out, new)] for new, old in enumerate(params["permutation"])]
    elif step.name == "broadcast_in_dim":
        groups = [[(first, old), (out, new)] for old, new in enumerate(params["broadcast_dimensions"])]
    elif step.name == "gather":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        sliced = (dim for dim in range(ndim) if dim not in dropped)
        groups = [[(first, old), (out, new)] for old, new in zip(sliced, numbers.offset_dims, strict=True)]
    elif step.name in ("stack", "unstack") or ("axes" in params and step.name.startswith(("reduce_", "arg"))):
        gone, rank = params.get("axes", [params.get("axis")]), max(len(node.shape) for node in nodes)
        remaining = enumerate(dim for dim in range(rank) if dim not in gone)
        groups = [[(x, old if len(x.shape) == rank else new) for x in nodes] for new, old in remaining]
    else:  # as in an elementwise operation. For any other it is a guess, and a wrong one only costs a transfer.
        groups = [[(x, dim) for x in nodes if len(x.shape) == len(out.shape)] for dim in range(len(out.shape))]
    return [[(x, dim) for x, dim in same if x.shape[dim] == same[-1][0].shape[same[-1][1]]] for same in groups]


def split_by_specs(shard_map: Step) -> list[Place]:
    """The dims of its inputs and outputs that a `shard_map` splits over the tensor axis."""
    specs: list[PartitionSpec] = [*shard_map.eqn.params["in_specs"], *shard_map.eqn.params["out_specs"]]
    return [
        (node, dim)
        for node, spec in zip(shard_map.inputs + shard_map.outputs, specs, strict=True)
        for dim, axes in enumerate(axes_by_dim(spec, len(node.shape)))
        if TENSOR in axes
    ]
