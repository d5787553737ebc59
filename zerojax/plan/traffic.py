"""Reads from a compiled program's text what its collectives move, and among which devices."""

import collections
import math
import re
from typing import NamedTuple

import numpy as np

from zerojax.compiler.hlo import Operation, instructions

KINDS = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")


class Traffic(NamedTuple):
    calls: int
    bytes: int  # that each device sends, if the collective goes round a ring


class Collective(NamedTuple):
    kind: str
    group: list[int]  # the devices of one of its groups
    pairs: list[tuple[int, int]]  # those of a permutation
    result_bytes: float

    @property
    def sent(self) -> float:
        """The bytes that each device sends."""
        n = len(self.group)
        shares = {"all-reduce": 2 * (n - 1) / n, "reduce-scatter": n - 1, "collective-permute": 1}
        return self.result_bytes * shares.get(self.kind, (n - 1) / n)


def traffic(hlo: str, devices: int) -> dict[str, Traffic]:
    calls, sent, chains = collections.defaultdict[str, float](float), collections.defaultdict[str, float](float), set()
    for instruction in instructions(hlo):
        if not (found := read_collective(instruction.operation, devices)):
            continue
        # A TPU spreads one collective over a chain of fusions, each of which repeats the instruction.
        if chain := re.search(r'chain_id="(\d+)"', instruction.text):
            if (found.kind, chain[1]) in chains:
                continue
            chains.add((found.kind, chain[1]))
        if found.kind == "all-reduce" and instruction.computation.startswith("all-reduce-scatter"):  # a TPU's fusion
            found = found._replace(kind="reduce-scatter", result_bytes=found.result_bytes / len(found.group))
        calls[found.kind] += instruction.runs
        sent[found.kind] += instruction.runs * found.sent
    return {kind: Traffic(round(calls[kind]), round(sent[kind])) for kind in sorted(calls)}


def read_collective(op: Operation, devices: int) -> Collective | None:
    """What `op` is, if it communicates. A pipeline of one stage permutes between no pairs of devices."""
    if (kind := op.opcode.removesuffix("-start")) not in KINDS or "source_target_pairs={}" in op.text:
        return None
    # A start's own type lists its operands too, so it serves only if the end lies in another computation.
    size = (op.end or op).nbytes if op.end or kind == op.opcode else max(array.nbytes for array in op.results)
    listed = re.search(r"source_target_pairs=\{(\S*)\}", op.text)
    pairs = [(int(source), int(target)) for source, target in re.findall(r"(\d+),(\d+)", listed[1] if listed else "")]
    return Collective(kind, _first_group(op.text, devices), pairs, size)


def _first_group(text: str, devices: int) -> list[int]:
    """XLA prints groups as lists, as the rows of a transposed range, or as axes of a mesh and parts of them."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", text):
        return [*map(int, listed[1].split(","))]
    if rows := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", text):
        return _transposed_range(rows[2])[: int(rows[1])].tolist()
    if not (mesh := re.search(r"replica_groups=mesh\[([^]]*)\](?:, device_ids=\((\S*)\))?[^{]*\{([^}]*)\}", text)):
        return [*range(devices)]
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
    places = np.zeros(1, int)
    for name, before, count in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[3]):
        count = int(count or sizes[name])
        stride = math.prod([*sizes.values()][[*sizes].index(name) :]) // (int(before or 1) * count)
        places = np.add.outer(places, stride * np.arange(count)).ravel()
    return (_transposed_range(mesh[2])[places] if mesh[2] else places).tolist()


def _transposed_range(text: str) -> np.ndarray:
    """The numbers that a text such as `[2,4]T(1,0)` stands for."""
    shape, *order = ([*map(int, part.split(","))] for part in re.findall(r"[\[(]([\d,]+)[\])]", text))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order[0] if order else range(len(shape))).ravel()
