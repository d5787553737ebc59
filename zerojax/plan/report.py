"""A plan's figures, and what to change if they do not fit."""

import dataclasses
import math
from typing import Any

from zerojax.engine.summary import format_bytes
from zerojax.offload.limits import pinned_advice, pinned_limit
from zerojax.plan.targets import Target
from zerojax.plan.timeline import WAITING, Timeline
from zerojax.plan.traffic import Traffic
from zerojax.runtime.machines import gpus_in_a_host
from zerojax.sharding.memory import GPU_SHARE, gpu_share


@dataclasses.dataclass(frozen=True)
class Plan:
    """`print` it, or take `as_json()`.

    Attributes:
        compiled: whether the figures are the compiler's. If not, they are the state's arithmetic alone.
        bytes_per_device: XLA's arguments + outputs - aliases + temporaries.
        capacity: the bytes that JAX can use on a device, or `memory.limit_gib` if that is less.
        bytes_by_kind: the parts of `bytes_per_device`.
        offloaded_bytes: the training state that each device keeps in host memory besides.
        collectives: by kind, the calls in a step and the bytes that each device sends.
        advice: keys to change, if it does not fit.
        hlo: the compiled program's text.
        timeline: on GPUs, the compiled step as a model of them plays it.
        missing: the pieces of the compiler that are not installed, each with the command that gets it.
        notes: what else a run on the target should know.
        versions: of the packages that gave the figures.
        host_temporary_bytes: what else each device puts in host memory during a step, such as its layers' inputs.
        estimated_seconds: the parts of a step's time. They are missing only if the loss cannot be traced here.
        estimated_rows_per_second: for all the devices together.
        estimated_tokens_per_second: the same in tokens, unless nothing says how many a row has.
        estimated_bytes_per_device: with the activations, by arithmetic and not by the compiler.
    """

    target: str
    mesh: dict[str, int]
    parameters: int
    compiled: bool
    bytes_per_device: int
    capacity: int
    bytes_by_kind: dict[str, int]
    offloaded_bytes: int
    collectives: dict[str, Traffic]
    bubble: float
    advice: list[str]
    hlo: str = dataclasses.field(repr=False)
    timeline: Timeline | None = None
    missing: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    host_temporary_bytes: int = 0
    estimated_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    estimated_rows_per_second: float | None = None
    estimated_tokens_per_second: float | None = None
    estimated_bytes_per_device: int | None = None

    @property
    def parts(self) -> dict[str, float]:
        """The seconds of a step: the timeline's and the pipeline's bubble, or without a timeline, the estimate's."""
        if not self.timeline:
            return self.estimated_seconds
        idle = {"the pipeline's bubble": self.timeline.total * self.bubble / (1 - self.bubble)} if self.bubble else {}
        return {**self.timeline.seconds, **idle}

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def limited_by(self) -> str | None:
        """The largest of the `parts`."""
        return max(self.parts, key=self.parts.__getitem__, default=None)

    @property
    def speed(self) -> str:
        """The rate that the `parts` give, in words."""
        work = (self.estimated_tokens_per_second or self.estimated_rows_per_second or 0) * sum(
            self.estimated_seconds.values()
        )
        rate = work / self.seconds if work else 0
        return f"{float(f'{rate:.3g}'):,.10g} {'tokens' if self.estimated_tokens_per_second else 'rows'}/s"

    @property
    def host_bytes(self) -> int:
        """All the host memory that one device needs."""
        return self.offloaded_bytes + self.host_temporary_bytes

    @property
    def fits(self) -> bool:
        return self.bytes_per_device <= self.capacity

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "hlo"}
        collectives = {kind: calls._asdict() for kind, calls in self.collectives.items()}
        return fields | {
            "fits": self.fits,
            "limited_by": self.limited_by,
            "collectives": collectives,
            "timeline": self.timeline and vars(self.timeline),
            "seconds": self.seconds,
        }

    def __str__(self) -> str:
        spare = format_bytes(abs(self.capacity - self.bytes_per_device))
        verdict = f"fits, with {spare} to spare" if self.fits else f"does not fit, by {spare}"
        if self.fits and not self.compiled:
            verdict = f"the state fits, and leaves {spare} for activations"
        sizes = self.bytes_by_kind | {"total": self.bytes_per_device}
        mesh = " x ".join(f"{axis} {size}" for axis, size in self.mesh.items())
        lines = [
            f"{self.target}: {self.parameters:,} parameters on {mesh}",
            "bytes per device:",
            *(f"  {kind:12} {format_bytes(size):>10}" for kind, size in sizes.items()),
            f"of {format_bytes(self.capacity)}: {verdict}",
        ]
        if self.estimated_bytes_per_device and not self.compiled:
            outcome = "would fit" if self.estimated_bytes_per_device <= self.capacity else "would not fit"
            lines.append(
                f"with activations, an estimated {format_bytes(self.estimated_bytes_per_device)}, which {outcome}"
            )
        if self.host_bytes:
            temporaries = self.host_temporary_bytes
            part = f", of which {format_bytes(temporaries)} are temporaries" if temporaries else ""
            lines.append(f"in host memory: {format_bytes(self.host_bytes)} for each device{part}")
        if self.collectives:
            lines.append("collectives in a step, and what each device sends:")
        for kind, (calls, size) in self.collectives.items():
            lines.append(f"  {kind:19} {calls:>6,} calls {format_bytes(size):>10}")
        lines += self._describe_time() if self.seconds else []
        lines += [f"pipeline bubble: {self.bubble:.1%}", *self.notes] if self.bubble else self.notes
        if self.compiled:
            lines.append(f"compiled, not run, with {', '.join(map(' '.join, self.versions.items()))}")
        else:
            lines.append("The total is only the state's arithmetic: nothing was compiled.")
        for heading, items in ("to make it fit:", self.advice), ("to compile it, this machine needs:", self.missing):
            lines += [heading, *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)

    def _describe_time(self) -> list[str]:
        speed = f"{self.speed} in all, " * bool(self.estimated_seconds)
        kind = "modelled" if self.timeline else "estimated"
        lines = [f"{kind} speed: {speed}{self.seconds:.3g} s a step, limited by {self.limited_by}"]
        for name, time in sorted(self.parts.items(), key=lambda part: -part[1]):
            if self.timeline:
                waits = self.timeline.waiting if name == WAITING else {}
                mostly = f", mostly for {max(waits, key=waits.__getitem__)}" if waits else ""
                lines.append(f"  {name:23} {time / self.seconds:4.0%} {time * 1e3:9,.1f} ms{mostly}")
            elif time >= 0.005 * self.seconds:
                lines.append(f"  {name:23} {time / self.seconds:4.0%}")
        return lines


def gpu_notes(plan: Plan, target: Target) -> list[str]:
    """How JAX's limits on memory bear on the plan."""
    assert target.card
    share = f"JAX reserves {gpu_share():.0%} of the card's {format_bytes(target.card.memory)}"
    # The rest of the card is for CUDA's context, NCCL's buffers and the kernels.
    needed = math.ceil(100 * plan.bytes_per_device / target.card.memory + 1) / 100
    notes = [share if plan.fits or needed > 0.95 else f"{share}; with {GPU_SHARE}={needed} it would reserve enough"]
    if (pinned := plan.host_bytes * gpus_in_a_host(target.devices)) > pinned_limit():
        notes.append(
            f"a host pins {format_bytes(pinned)}, and JAX stops at {format_bytes(pinned_limit())}; the trainer lifts "
            f"that limit, and your own program should set {pinned_advice(pinned)} before JAX starts"
        )
    return notes
