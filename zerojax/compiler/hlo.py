"""Walks a compiled program's text, and says how often each instruction runs and what runs beside it."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from zerojax.compiler.loops import expected_trips

_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%(\S+) \([^\n]*\{$(.*?)^\}(?:, execution_thread=\S+)?$")
_START = re.compile(r"\s*(?:ROOT )?%([\w.-]+) = .+? [\w-]+-start\(")
_DONE = re.compile(r"= (.+?) [\w-]+-done\(%([\w.-]+)\)")
_PRODUCT = re.compile(r' (dot|convolution)\(|custom_call_target="__(cublas|cudnn)\$')


class Instruction(NamedTuple):
    text: str
    computation: str
    runs: float  # how many times it runs in a step
    enclosing_loops: tuple[str, ...]  # the `while` instructions that it is inside, outermost first
    done: str | None = None  # if it starts an asynchronous operation, the type of that operation's result
    is_overlapped: bool = False  # whether it belongs to such an operation with a matrix product before its end


def instructions(hlo: str) -> Iterator[Instruction]:
    """Every instruction that can run, in the order of the schedule. Each branch of a conditional always counts."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: text for _, name, text in found}

    @functools.cache
    def multiplies(line: str) -> bool:
        inner = (inner for callee in _callees(line) for inner in bodies[callee].splitlines())
        return bool(_PRODUCT.search(line)) or any(map(multiplies, inner))

    def walk(name: str, runs: float, loops: tuple[str, ...], is_overlapped: bool) -> Iterator[Instruction]:
        lines = bodies[name].splitlines()
        ends = {done[2]: (index, done[1]) for index, line in enumerate(lines) if (done := _DONE.search(line))}
        for index, line in enumerate(lines):
            start = "-start(" in line and _START.match(line)
            end, result = ends.get(start[1] if start else "", (index, None))
            is_hidden = is_overlapped or ('"is_sync":true' not in line and any(map(multiplies, lines[index + 1 : end])))
            yield Instruction(line, name, runs, loops, result, is_hidden)
            if loop := re.search(r"condition=%([\w.-]+), body=%([\w.-]+)", line):
                condition = "".join(bodies[part] for part in (loop[1], *_callees(bodies[loop[1]])))  # it may be fused
                yield from walk(loop[2], runs * _trips(line, condition), (*loops, line), is_hidden)
            else:
                for callee in _callees(line):
                    yield from walk(callee, runs, loops, is_hidden)

    return walk(next(name for entry, name, _ in found if entry), 1, (), False)


def _callees(instruction: str) -> list[str]:
    if _DONE.search(instruction):  # which may name the computation of its start again
        return []
    groups = re.findall(r"(?:calls|to_apply|body|_computations?)=(\{[^}]*\}|%[\w.-]+)", instruction)
    return [callee for group in groups for callee in re.findall(r"%([\w.-]+)", group)]


def _trips(loop: str, condition: str) -> float:
    if (expected := expected_trips(loop)) is not None:
        return expected
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop)
    known = known or re.search(r"s32\[\]\S* constant\((\d+)\)", condition)
    return int(known[1]) if known else 1
