"""Plays a step that XLA has compiled for GPUs on a model of them, and says where its time goes.

One stream runs the kernels in the order of the schedule. A kernel takes as long as its arithmetic or its memory traffic
needs, whichever is longer. Transfers run one after another beside that stream, and cost the step only the time for
which it waits for them. The model knows nothing of a kernel's quality, so it serves to compare programs.
"""

import collections
import dataclasses
import functools
from typing import NamedTuple, Self

from zerojax.compiler.hlo import Module, Operation
from zerojax.compiler.loops import RARE_BRANCH
from zerojax.plan.kernel_work import Arithmetic, arithmetic, bytes_moved
from zerojax.plan.targets import Target
from zerojax.plan.traffic import Collective, read_collective
from zerojax.runtime.machines import MACHINES, gpus_in_a_host

PRODUCTS, ATTENTION, OTHER_KERNELS, WAITING = "products", "attention", "other kernels", "waiting"

_WITHOUT_A_KERNEL = frozenset(
    "parameter constant tuple get-tuple-element bitcast after-all partition-id replica-id opt-barrier".split()  # noqa: SIM905
)
_KERNEL_START, _TRANSFER_START = 3e-6, 20e-6  # seconds
# The shares of their peaks that memory and links sustain. On an H100 they give 2.7 TB/s, 340 GB/s and 42 GB/s.
_MEMORY_SHARE, _LINK_SHARE, _NETWORK_SHARE = 0.8055, 0.7556, 0.84
# A product alone is faster than `Machine.flops`, a whole step's rate. On an H100 they give 660 and 500 TFLOP/s.
_PRODUCT_SPEED, _ATTENTION_SPEED, _FLOAT8_SPEED = 1.2133, 0.7576, 1.818


@dataclasses.dataclass
class Timeline:
    """A modelled step on one device.

    Attributes:
        seconds: spent in `products`, `attention` and `other kernels`, and `waiting` for transfers.
        waiting: that last part, by the kind of transfer.
        sent: the bytes that the device sends `within a host`, `between hosts` and `to and from host memory`.
        flops: of the products and attention.
    """

    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    waiting: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    sent: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    flops: float = 0.0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def add(self, other: Self, times: float = 1) -> None:
        self.flops += times * other.flops
        for own, added in (self.seconds, other.seconds), (self.waiting, other.waiting), (self.sent, other.sent):
            for key, value in added.items():
                own[key] += times * value

    def wait_until(self, end: float, kind: str) -> None:
        if (seconds := end - self.total) > 0:
            self.seconds[WAITING] += seconds
            self.waiting[kind] += seconds


class _Transfer(NamedTuple):
    kind: str
    sent: dict[str, float]


def play(hlo: str, target: Target) -> Timeline:
    """The timeline of a program's text. A conditional takes its slowest branch that is not marked as rare."""
    player = _Player(Module(hlo), target)
    return player.play(player.module.entry)


class _Player:
    def __init__(self, module: Module, target: Target) -> None:
        self.module, self._devices, self._machine = module, target.devices, MACHINES[target.kind]
        self._rates = {
            "within a host": _LINK_SHARE * self._machine.link * 1e9,
            "between hosts": _NETWORK_SHARE * self._machine.network * 1e9,
            "to and from host memory": _LINK_SHARE * self._machine.host * 1e9,
        }
        self.play = functools.cache(self._play)

    def _play(self, computation: str) -> Timeline:
        line, links_are_free, under_way = Timeline(), 0.0, dict[Operation, tuple[float, str]]()
        for op in self.module.computations[computation]:
            if op.opcode in _WITHOUT_A_KERNEL:
                continue
            if op.opcode.endswith("-done"):
                line.wait_until(*under_way.pop(op, (0, "")))
            elif op.opcode in ("while", "conditional", "call"):
                slowest = max(map(self.play, self._usual_callees(op)), key=lambda inner: inner.total)
                line.add(slowest, self.module.trips(op) if op.opcode == "while" else 1)
            elif transfer := self._transfer(op):
                seconds = _TRANSFER_START + max(size / self._rates[link] for link, size in transfer.sent.items())
                links_are_free = max(links_are_free, line.total) + seconds
                line.add(Timeline(sent={link: size for link, size in transfer.sent.items() if size}))
                if op.end and '"is_sync":true' not in op.text:
                    under_way[op.end] = links_are_free, transfer.kind
                else:
                    line.wait_until(links_are_free, transfer.kind)
            else:
                self._run_kernel(op, line)
        return line

    def _usual_callees(self, op: Operation) -> list[str]:
        callees = self.module.callees(op)
        usual = [name for name in callees if not any(RARE_BRANCH in x.text for x in self.module.computations[name])]
        return usual if op.opcode == "conditional" and usual else callees

    def _run_kernel(self, op: Operation, line: Timeline) -> None:
        parts = arithmetic(op, self.module)
        computing = sum(part.flops / self._flops_per_second(part) for part in parts)
        moving = bytes_moved(op, self.module) / (_MEMORY_SHARE * self._machine.memory * 1e9)
        kind = ATTENTION if any(part.is_attention for part in parts) else PRODUCTS if parts else OTHER_KERNELS
        line.seconds[kind] += _KERNEL_START + max(computing, moving)
        line.flops += sum(part.flops for part in parts)

    def _flops_per_second(self, part: Arithmetic) -> float:
        by_dtype = (
            1 if part.dtype in ("bf16", "f16") else _FLOAT8_SPEED if "f8" in part.dtype else self._machine.float32
        )
        return self._machine.flops * _PRODUCT_SPEED * (_ATTENTION_SPEED if part.is_attention else by_dtype)

    def _transfer(self, op: Operation) -> _Transfer | None:
        for each in (op, *self.module.inside(op)):
            if collective := read_collective(each, self._devices):
                return _Transfer(collective.kind, self._by_link(collective))
        is_a_copy = op.opcode.endswith("-start") or op.opcode in ("copy", "dynamic-slice", "dynamic-update-slice")
        if is_a_copy and any(array.is_on_host for each in (op, *op.operands) for array in each.results):
            on_device = [x.nbytes for each in (op, *op.operands) for x in each.results if not x.is_on_host]
            return _Transfer("offload", {"to and from host memory": max(on_device, default=0)})
        return None

    def _by_link(self, collective: Collective) -> dict[str, float]:
        each, count = gpus_in_a_host(self._devices), len(collective.group)
        hosts = len({device // each for device in collective.group})
        if collective.pairs:
            leaving = float(any(source // each != target // each for source, target in collective.pairs))
            staying = 1 - leaving
        elif collective.kind == "all-to-all":
            leaving = (count - count / hosts) / max(count - 1, 1)
            staying = 1 - leaving
        else:  # each of a group's rings leaves a host through the network card of another member
            leaving, staying = hosts / count * (hosts > 1), float(count > hosts)
        return {"within a host": staying * collective.sent, "between hosts": leaving * collective.sent}
