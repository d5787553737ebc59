"""Reads from a compiled program's text what its collectives move, and how much of that overlaps with products."""

import collections
import math
import re
from typing import NamedTuple

from zerojax.compiler.hlo import Instruction, instructions

_COLLECTIVE = re.compile(r"= (.+?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?\(")
_ARRAY = re.compile(r"\b(?:[a-z]+?(\d+)\w*|pred)\[([\d,]*)\]")


class Traffic(NamedTuple):
    calls: int
    bytes: int  # that each device sends, if the collective goes round a ring


def traffic(hlo: str, devices: int) -> dict[str, Traffic]:
    return {
        kind: Traffic(round(sum(call.runs for call, _ in calls)), round(sum(sent for _, sent in calls)))
        for kind, calls in _collectives(hlo, devices).items()
    }


def overlap(hlo: str, devices: int) -> dict[str, float]:
    """Of each kind of collective in a GPU's program, the share of the bytes that travel beside a matrix product."""
    return {
        kind: sum(sent for call, sent in calls if call.is_overlapped) / total
        for kind, calls in _collectives(hlo, devices).items()
        if (total := sum(sent for _, sent in calls))
    }


def _collectives(hlo: str, devices: int) -> dict[str, list[tuple[Instruction, float]]]:
    """By kind, each collective with the bytes that a device sends for it in a step."""
    by_kind, chains = collections.defaultdict(list), set()
    for instruction in instructions(hlo):
        # A pipeline of one stage permutes between no pairs of devices.
        if not (found := _COLLECTIVE.search(instruction.text)) or "source_target_pairs={}" in instruction.text:
            continue
        result, kind, is_started = found.groups()
        # A TPU spreads one collective over a chain of fusions, each of which repeats the instruction.
        if chain := re.search(r'chain_id="(\d+)"', instruction.text):
            if (kind, chain[1]) in chains:
                continue
            chains.add((kind, chain[1]))
        sizes = [
            math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) / 8
            for bits, dims in _ARRAY.findall(instruction.done or result)
        ]
        # A start's own type lists its operands too, so it serves only if the end lies in another computation.
        size = max(sizes) if is_started and not instruction.done else sum(sizes)
        n = _group_size(instruction.text, devices)
        if kind == "all-reduce" and instruction.computation.startswith("all-reduce-scatter"):
            kind, size = "reduce-scatter", size / n  # a TPU's fusion of an all-reduce and a slice
        share = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}.get(kind, (n - 1) / n)
        by_kind[kind].append((instruction, instruction.runs * size * share))
    return dict(sorted(by_kind.items()))


def _group_size(instruction: str, devices: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", instruction):
        return listed[1].count(",") + 1
    if grid := re.search(r"replica_groups=\[\d+,(\d+)\]", instruction):
        return int(grid[1])
    if mesh := re.search(r"replica_groups=mesh\[([^]]*)\][^{]*\{([^}]*)\}", instruction):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    return devices
