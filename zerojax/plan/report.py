"""A plan's figures, and what to change if they do not fit."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from zerojax.engine.spec import StepSpec
from zerojax.engine.summary import format_bytes
from zerojax.kernels.attention_xla import PLAIN_SCOPE
from zerojax.offload.limits import pinned_advice, pinned_limit
from zerojax.plan.gpu_compiler import gpus_in_a_host
from zerojax.plan.targets import Target
from zerojax.plan.traffic import Traffic
from zerojax.sharding.axes import CONTEXT, DATA, PIPELINE, REPLICA, ZERO_AXES, axis_size
from zerojax.sharding.memory import GPU_SHARE, gpu_share
from zerojax.sharding.mesh import row_shards


@dataclasses.dataclass(frozen=True)
class Plan:
    """`print` it, or take `as_json()`.

    Attributes:
        compiled: whether the figures are the compiler's. If not, they are the state's arithmetic alone.
        bytes_per_device: XLA's arguments + outputs - aliases + temporaries.
        capacity: the bytes that JAX can use on a device.
        bytes_by_kind: the parts of `bytes_per_device`.
        offloaded_bytes: the training state that each device keeps in host memory besides.
        collectives: by kind, the calls in a step and the bytes that each device sends.
        advice: keys to change, if it does not fit.
        hlo: the compiled program's text.
        overlap: on GPUs, for each kind of collective, the share of its bytes that have a matrix product scheduled
            between the collective's start and its end.
        missing: the pieces of the GPU compiler that are not installed, each with the command that gets it.
        notes: what else a run on the target should know.
        versions: of the packages that gave the figures.
        host_temporary_bytes: what else each device puts in host memory during a step, such as its layers' inputs.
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
    overlap: dict[str, float] = dataclasses.field(default_factory=dict)
    missing: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    host_temporary_bytes: int = 0

    @property
    def host_bytes(self) -> int:
        """All the host memory that one device needs."""
        return self.offloaded_bytes + self.host_temporary_bytes

    @property
    def fits(self) -> bool:
        return self.bytes_per_device <= self.capacity

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "hlo"}
        return fields | {"fits": self.fits, "collectives": {k: v._asdict() for k, v in self.collectives.items()}}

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
        if self.host_bytes:
            temporaries = self.host_temporary_bytes
            part = f", of which {format_bytes(temporaries)} are temporaries" if temporaries else ""
            lines.append(f"in host memory: {format_bytes(self.host_bytes)} for each device{part}")
        if self.collectives:
            lines.append("collectives in a step, and what each device sends:")
        for kind, (calls, size) in self.collectives.items():
            overlapped = f"  {self.overlap[kind]:6.1%} overlapped with products" if kind in self.overlap else ""
            lines.append(f"  {kind:19} {calls:>6,} calls {format_bytes(size):>10}{overlapped}")
        lines += [f"pipeline bubble: {self.bubble:.1%}", *self.notes] if self.bubble else self.notes
        if self.compiled:
            lines.append(f"compiled, not run, with {', '.join(map(' '.join, self.versions.items()))}")
        else:
            lines.append("This is only the state's arithmetic: nothing was compiled, and activations are not counted.")
        for heading, items in {
            "to make it fit:": self.advice,
            "to compile it, this machine needs:": self.missing,
        }.items():
            lines += [heading, *(f"  {item}" for item in items)] if items else []
        return "\n".join(lines)


def gpu_notes(plan: Plan, target: Target) -> list[str]:
    """How JAX's limits on memory bear on the plan, and whether zerojax's attention has to do without cuDNN."""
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
    if PLAIN_SCOPE in plan.hlo:
        notes.append(
            "attention holds whole score matrices, since cuDNN does not take this GPU, dtype or shape; see docs/gpus.md"
        )
    return notes


def advise(spec: StepSpec, sizes: dict[str, int], rows: int, own_advice: Sequence[tuple[float, str]]) -> list[str]:
    """The settings that would free memory, those that free the most first.

    Args:
        own_advice: the model's own settings, each with the share of the temporaries that it would free.
    """
    weights, moments, temporaries = sizes["weights"], sizes["optimizer"], sizes.get("temporaries", 0)
    state, zero, axes, microbatches = weights + moments, spec.zero, spec.mesh.shape, spec.batch.microbatches
    rows_per_device = rows // row_shards(spec.mesh) // microbatches
    is_gpipe = spec.schedule and spec.schedule.name == "gpipe" and axes[PIPELINE] > 1
    options = [  # whether it applies, about how many bytes it frees, and what to say
        (
            zero.stage < 3 and axis_size(spec.mesh, *ZERO_AXES) > 1,
            state + temporaries,
            "zero.stage=3 shards the weights, moments and gradients",
        ),
        (axes[REPLICA] > 1, state / 2, "mesh.replicas=1 shards the state over more devices"),
        (is_gpipe, temporaries, "pipeline.schedule=1f1b keeps fewer activations"),
        *((temporaries, share * temporaries, line) for share, line in own_advice),
        (
            temporaries and rows_per_device > 1,
            temporaries * 0.9,
            f"batch.microbatches={microbatches * rows_per_device} runs one row at a time",
        ),
        (
            temporaries and rows_per_device == 1 and axes[DATA] % 2 == 0,
            temporaries / 2,
            f"mesh.context={2 * axis_size(spec.mesh, CONTEXT)} with batch.microbatches={2 * microbatches} halves the "
            "positions on each device",
        ),
        (spec.precision.compute == "float32", temporaries / 2, "precision.compute=bfloat16 halves the activations"),
        (not zero.offload_optimizer, moments, f"zero.offload_optimizer=true moves {format_bytes(moments)} to the host"),
        (not zero.offload_params, weights, f"zero.offload_params=true moves {format_bytes(weights)} to the host"),
        (True, 0, "a target with more devices or more memory"),
    ]
    return [line for applies, _, line in sorted(options, key=lambda option: -option[1]) if applies]
