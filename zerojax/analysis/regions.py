"""Follows one dim, such as the heads, from an array to all the others that share it."""

import itertools
import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import FUSED_ATTENTION, is_reshape, ranges_taken, same_dims
from zerojax.graph.graph import Op, Value
from zerojax.graph.products import DOTS, product_of


class Cut(NamedTuple):
    """A dim that is split over the tensor axis. Each of its sections is split by itself, as those of a fused QKV."""

    dim: int
    sections: tuple[int, ...]
    spanned: int = (
        1  # the size of the dim before it, if that has fewer elements than there are devices and is split too
    )

    @property
    def bounds(self) -> list[int]:
        return [0, *itertools.accumulate(self.sections)]


def whole_cut(value: Value, dim: int) -> Cut:
    return Cut(dim, (value.shape[dim],))


class Region(NamedTuple):
    cuts: dict[Value, Cut]
    is_blocked: bool  # whether the dim goes on somewhere in a form that does not divide


def follow(flow: Dataflow, start: Value, cut: Cut, parts: int, taken: Container[Value] = ()) -> Region:
    """The arrays that share `cut`, short of the activations that are `taken`.

    A weight leads only to other forms of itself, and a constant nowhere, since many layers may read either.
    """
    region = _follow(flow, start, cut, parts, taken, may_span=True)
    spanning = {value: own for value, own in region.cuts.items() if own.spanned > 1}
    # A reshape to [heads, width] looks the same as one to [key heads, queries], but the scores have no width.
    mixed = [x for x in spanning if x.producer and x.producer.name in DOTS and not product_of(x.producer)]
    if not spanning or (len(mixed) > 1 and not is_summed_between_activations(spanning)):
        return region
    return _follow(flow, start, cut, parts, taken, may_span=False)


def _follow(flow: Dataflow, start: Value, cut: Cut, parts: int, taken: Container[Value], *, may_span: bool) -> Region:
    cuts, pending, is_blocked = {start: cut}, [start], False
    while pending:
        value = pending.pop()
        for op in flow.writers[value] + flow.readers[value]:
            for other, own in _across(op, value, cuts[value], parts):
                is_open = other.sources or (value.is_activation and other.is_activation and other not in taken)
                if is_open and other not in cuts:
                    if own and (may_span or own.spanned == 1):
                        cuts[other] = own
                        pending.append(other)
                    else:
                        is_blocked = True
    return Region(cuts, is_blocked)


def is_summed_between_activations(cuts: Mapping[Value, Cut]) -> bool:
    """As the heads' width is, in the product of queries and keys."""
    return any(
        cut.dim in op.params["dimension_numbers"][0][op.inputs.index(value)]
        for value, cut in cuts.items()
        for op in value.consumers
        if op.name in DOTS and all(x.is_activation for x in op.inputs)
    )


def _across(op: Op, value: Value, cut: Cut, parts: int) -> Iterator[tuple[Value, Cut | None]]:
    """The cuts of the op's other arrays, or None for one that has the dim in a form that does not divide."""
    if is_reshape(op):
        other = op.outputs[0] if value is op.inputs[0] else op.inputs[0]
        yield other, reshaped(cut, value.shape, other.shape, parts)
    elif ranges := ranges_taken(op, cut.dim):
        if value is op.inputs[0]:
            yield from ((piece, within(cut, *bounds)) for piece, bounds in zip(op.outputs, ranges, strict=True))
        else:
            yield op.inputs[0], _around(op.inputs[0], cut, ranges[op.outputs.index(value)][0], parts)
    else:
        for same in (same for same in same_dims(op) if (value, cut.dim) in same):
            size, result_size = value.shape[cut.dim], same[-1][0].shape[same[-1][1]]
            for other, dim in same:
                if other.shape[dim] == size == result_size:
                    yield other, cut._replace(dim=dim)
                elif op.name in ("shard_map", *FUSED_ATTENTION):  # with fewer key heads
                    yield other, whole_cut(other, dim) if other.shape[dim] % parts == 0 else None
                elif op.name == "pad" and value.sources:  # a weight that is padded so that it divides
                    yield other, whole_cut(other, dim)


def reshaped(cut: Cut, before: tuple[int, ...], after: tuple[int, ...], parts: int) -> Cut | None:
    """The cut that gives each device the same elements after a reshape, if there is one."""
    outer, size = math.prod(before[: cut.dim]), before[cut.dim]
    if cut.spanned > 1:
        if before[cut.dim - 1 : cut.dim] != (cut.spanned,):
            return None
        outer, size = outer // cut.spanned, size * cut.spanned
        cut = Cut(cut.dim, (size,))
    runs = outer * len(cut.sections)  # of the flattened array, each of which is split by itself
    for dim, new in enumerate(after if math.prod(after) else ()):
        leading = math.prod(after[:dim])
        if leading == outer and (new == size or all(x * new % (size * parts) == 0 for x in cut.sections)):
            return Cut(dim, tuple(section * new // size for section in cut.sections))
        if len(set(cut.sections)) == 1 and runs % leading == 0 and leading * new % (runs * parts) == 0:
            return Cut(dim, (new * leading // runs,) * (runs // leading))
    return _spanning(outer, size, after, parts) if len(cut.sections) == 1 else None


def _spanning(outer: int, size: int, after: tuple[int, ...], parts: int) -> Cut | None:
    """For heads that become [key heads, queries of each], where several devices share each key head."""
    for dim in range(1, len(after) if math.prod(after) else 0):
        few, each = after[dim - 1 : dim + 1]
        divides = parts % few == 0 and few * each % parts == 0 and size % (few * each) == 0
        if divides and math.prod(after[: dim - 1]) == outer:
            return Cut(dim, (each,), few)
    return None


def within(cut: Cut, start: int, stop: int) -> Cut | None:
    """The cut of a range, if that consists of whole sections."""
    if start == stop or not {start, stop} <= set(cut.bounds):
        return None
    return Cut(cut.dim, cut.sections[cut.bounds.index(start) : cut.bounds.index(stop)])


def _around(whole: Value, piece: Cut, start: int, parts: int) -> Cut | None:
    """The cut of an array that has a `piece` at `start`, with a section for each other piece that is taken from it."""
    others = (bound for op in whole.consumers for bounds in ranges_taken(op, piece.dim) for bound in bounds)
    bounds = sorted({0, whole.shape[piece.dim], *others, *(start + bound for bound in piece.bounds)})
    sections = tuple(stop - begin for begin, stop in itertools.pairwise(bounds))
    return None if any(section % parts for section in sections) else Cut(piece.dim, sections)
