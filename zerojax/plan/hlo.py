"""Reads a compiled program's text: how often each instruction runs, and what its collectives move."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from zerojax.loops import usual_turns

_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%(\S+) \([^\n]*\{$(.*?)^\}(?:, execution_thread=\S+)?$")
_COLLECTIVE = re.compile(r"= (.+?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?\(")
_ARRAY = re.compile(r"\b(?:[a-z]+?(\d+)\w*|pred)\[([\d,]*)\]")


class Instruction(NamedTuple):
    text: str
    computation: str
    runs: float  # in a step
    loops: int  # that it is inside


class Traffic(NamedTuple):
    calls: int
    bytes: int  # that each device sends, if the collective goes round a ring


def instructions(hlo: str) -> Iterator[Instruction]:
    """All that can run. Each branch of a conditional counts as running every time."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: text for _, name, text in found}

    def walk(name: str, runs: float, loops: int) -> Iterator[Instruction]:
        for line in bodies[name].splitlines():
            yield Instruction(line, name, runs, loops)
            if loop := re.search(r"condition=%([\w.-]+), body=%([\w.-]+)", line):
                yield from walk(loop[2], runs * _turns(line, bodies[loop[1]]), loops + 1)
            else:
                for group in re.findall(r"(?:calls|to_apply|_computations?)=(\{[^}]*\}|%[\w.-]+)", line):
                    for callee in re.findall(r"%([\w.-]+)", group):
                        yield from walk(callee, runs, loops)

    return walk(next(name for entry, name, _ in found if entry), 1, 0)


def traffic(hlo: str, devices: int) -> dict[str, Traffic]:
    calls, sent = collections.defaultdict(float), collections.defaultdict(float)  # type: ignore[var-annotated]
    chains = set()
    for instruction in instructions(hlo):
        if not (found := _COLLECTIVE.search(instruction.text)):
            continue
        result, kind, is_started = found.groups()
        # A TPU spreads one collective over a chain of fusions, each of which repeats the instruction.
        if chain := re.search(r'chain_id="(\d+)"', instruction.text):
            if (kind, chain[1]) in chains:
                continue
            chains.add((kind, chain[1]))
        sizes = [
            math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) / 8
            for bits, dims in _ARRAY.findall(result)
        ]
        size = max(sizes) if is_started and kind != "all-reduce" else sum(sizes)  # a start lists its operand too
        n = _group_size(instruction.text, devices)
        if kind == "all-reduce" and instruction.computation.startswith("all-reduce-scatter"):
            kind, size = "reduce-scatter", size / n  # a TPU's fusion of an all-reduce and a slice
        share = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}.get(kind, (n - 1) / n)
        calls[kind] += instruction.runs
        sent[kind] += instruction.runs * size * share
    return {kind: Traffic(round(calls[kind]), round(sent[kind])) for kind in sorted(calls)}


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
