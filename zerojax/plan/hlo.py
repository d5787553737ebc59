"""Reads a compiled program's text: how often each instruction runs, and what its collectives move and overlap."""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from zerojax.loops import usual_turns

_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%(\S+) \([^\n]*\{$(.*?)^\}(?:, execution_thread=\S+)?$")
_COLLECTIVE = re.compile(r"= (.+?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?\(")
_ARRAY = re.compile(r"\b(?:[a-z]+?(\d+)\w*|pred)\[([\d,]*)\]")
_START = re.compile(r"\s*(?:ROOT )?%([\w.-]+) = .+? [\w-]+-start\(")
_DONE = re.compile(r"= (.+?) [\w-]+-done\(%([\w.-]+)\)")
_PRODUCT = re.compile(r' (dot|convolution)\(|custom_call_target="__(cublas|cudnn)\$')


class Instruction(NamedTuple):
    text: str
    computation: str
    runs: float  # in a step
    loops: int  # that it is inside
    done: str | None = None  # if it starts an asynchronous operation, the type of that operation's result
    is_overlapped: bool = False  # whether it belongs to such an operation with a matrix product before its end


class Traffic(NamedTuple):
    calls: int
    bytes: int  # that each device sends, if the collective goes round a ring


def instructions(hlo: str) -> Iterator[Instruction]:
    """All that can run, in the order of the schedule. Each branch of a conditional counts as running every time."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: text for _, name, text in found}

    @functools.cache
    def multiplies(line: str) -> bool:
        inner = (inner for callee in _callees(line) for inner in bodies[callee].splitlines())
        return bool(_PRODUCT.search(line)) or any(map(multiplies, inner))

    def walk(name: str, runs: float, loops: int, is_overlapped: bool) -> Iterator[Instruction]:
        lines = bodies[name].splitlines()
        ends = {done[2]: (index, done[1]) for index, line in enumerate(lines) if (done := _DONE.search(line))}
        for index, line in enumerate(lines):
            start = "-start(" in line and _START.match(line)
            end, result = ends.get(start[1] if start else "", (index, None))
            is_hidden = is_overlapped or ('"is_sync":true' not in line and any(map(multiplies, lines[index + 1 : end])))
            yield Instruction(line, name, runs, loops, result, is_hidden)
            if loop := re.search(r"condition=%([\w.-]+), body=%([\w.-]+)", line):
                yield from walk(loop[2], runs * _turns(line, bodies[loop[1]]), loops + 1, is_hidden)
            else:
                for callee in _callees(line):
                    yield from walk(callee, runs, loops, is_hidden)

    return walk(next(name for entry, name, _ in found if entry), 1, 0, False)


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


def _callees(instruction: str) -> list[str]:
    if _DONE.search(instruction):  # which may name the computation of its start again
        return []
    groups = re.findall(r"(?:calls|to_apply|body|_computations?)=(\{[^}]*\}|%[\w.-]+)", instruction)
    return [callee for group in groups for callee in re.findall(r"%([\w.-]+)", group)]


def _turns(loop: str, condition: str) -> float:
    if (usual := usual_turns(loop)) is not None:
        return usual
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop) or re.search(
        r"s32\[\]\S* constant\((\d+)\)", condition
    )
    return int(known[1]) if known else 1


def _group_size(instruction: str, devices: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", instruction):
        return listed[1].count(",") + 1
    if grid := re.search(r"replica_groups=\[\d+,(\d+)\]", instruction):
        return int(grid[1])
    if mesh := re.search(r"replica_groups=mesh\[([^]]*)\][^{]*\{([^}]*)\}", instruction):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        return math.prod(int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2]))
    return devices
