"""Reads a compiled program's text into computations of instructions, in the order of their schedule."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from zerojax.compiler.loops import expected_trips

_COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%(\S+) \([^\n]*\{$(.*?)^\}(?:, execution_thread=\S+)?$")
_INSTRUCTION = re.compile(r"(?m)^\s*(?:ROOT )?%([\w.-]+) = (.+?) ([a-z][\w-]*)\(([^)\n]*).*$")
_ARRAY = re.compile(r"\b(pred|[a-z]+?(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    nbytes: float
    is_on_host: bool


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    opcode: str
    type: str
    text: str = dataclasses.field(repr=False)
    operands: list["Operation"] = dataclasses.field(repr=False)
    users: list["Operation"] = dataclasses.field(default_factory=list, repr=False)

    @functools.cached_property
    def results(self) -> list[Array]:
        found = []
        for dtype, bits, dims, layout in _ARRAY.findall(self.type):
            shape = tuple(map(int, filter(None, dims.split(","))))
            found.append(Array(dtype, shape, math.prod(shape) * int(bits or 8) / 8, "S(5)" in layout))
        return found

    @property
    def nbytes(self) -> float:
        return sum(array.nbytes for array in self.results)

    @property
    def end(self) -> "Operation | None":
        """The instruction that waits for this one, if it starts an asynchronous operation."""
        is_a_start = self.opcode.endswith("-start")
        return next((user for user in self.users if is_a_start and user.opcode.endswith("-done")), None)


class Instruction(NamedTuple):
    """An operation in the place where it runs."""

    operation: Operation
    computation: str
    runs: float  # how many times it runs in a step
    enclosing_loops: tuple[str, ...]  # the `while` instructions that it is inside, outermost first

    @property
    def text(self) -> str:
        return self.operation.text


class Module:
    """A whole program. Its `entry` is the name of the computation that runs first."""

    def __init__(self, hlo: str) -> None:
        found = _COMPUTATION.findall(hlo)
        self.entry: str = next(name for entry, name, _ in found if entry)
        self.computations = {name: _parse(text) for _, name, text in found}

    def callees(self, op: Operation) -> list[str]:
        """The computations that it runs: a loop's body, a conditional's branches, or what it calls."""
        if op.opcode.endswith("-done"):  # which may name the computation of its start again
            return []
        groups = re.findall(r"(?:calls|to_apply|body|_computations?)=(\{[^}]*\}|%[\w.-]+)", op.text)
        return [name for group in groups for name in _NAME.findall(group)]

    def inside(self, op: Operation) -> list[Operation]:
        """The operations of a fusion, or of an asynchronous call."""
        is_a_wrapper = op.opcode in ("fusion", "fusion-start", "async-start")
        return self.computations[self.callees(op)[0]] if is_a_wrapper else []

    def trips(self, loop: Operation) -> float:
        """How often a `while` runs its body, or 1 if the text does not show that."""
        if (expected := expected_trips(loop.text)) is not None:
            return expected
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.text):
            return int(known[1])
        condition = self.computations[re.findall(r"condition=%([\w.-]+)", loop.text)[0]]
        texts = (each.text for op in condition for each in (op, *self.inside(op)))
        limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", "".join(texts))
        return int(limits[0]) if len(limits) == 1 else 1


def instructions(hlo: str) -> Iterator[Instruction]:
    """Every instruction that can run. Each branch of a conditional always counts."""
    module = Module(hlo)

    def walk(name: str, runs: float, loops: tuple[str, ...]) -> Iterator[Instruction]:
        for op in module.computations[name]:
            yield Instruction(op, name, runs, loops)
            inner = (runs * module.trips(op), (*loops, op.text)) if op.opcode == "while" else (runs, loops)
            for callee in module.callees(op):
                yield from walk(callee, *inner)

    return walk(module.entry, 1, ())


def _parse(computation: str) -> list[Operation]:
    by_name: dict[str, Operation] = {}
    for line in _INSTRUCTION.finditer(computation):
        name, type_, opcode, arguments = line.groups()
        operands = [by_name[each] for each in _NAME.findall(arguments) if each in by_name]
        by_name[name] = op = Operation(name, opcode, type_, line[0], operands)
        for operand in operands:
            operand.users.append(op)
    return list(by_name.values())
