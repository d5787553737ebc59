"""What to change when a step does not fit, for a plan and for a run that exhausts a device's memory."""

import contextlib
import re
from collections.abc import Iterator

import jax

from zerojax.engine.compiled import OverLimitError
from zerojax.engine.program import Program
from zerojax.engine.summary import format_bytes, summarize
from zerojax.errors import DeviceMemoryError
from zerojax.sharding.axes import CONTEXT, DATA, PIPELINE, REPLICA, ZERO_AXES, axis_size
from zerojax.sharding.memory import GPU_SHARE, gpu_share
from zerojax.sharding.mesh import platform_of, row_shards

_EXHAUSTED = re.compile(r"(?i)out of memory|RESOURCE_EXHAUSTED.*(allocat|reserve|hbm)")
_ELSEWHERE = re.compile(r"(?i)pinned|host memory|space (host|[vs]mem)|nccl")  # no layout would help with these
_AMOUNT = re.compile(r"(?:allocat\w+|reserve|Used|temporaries \(|size=) ?([\d.]+) ?([KMGT]?)")


@contextlib.contextmanager
def explaining_memory(program: Program, doing: str, rows: int | None = None) -> Iterator[None]:
    """Replaces XLA's report of exhausted memory with advice. `rows` is the size of the batch, if there is one."""
    try:
        yield
    except OverLimitError as error:
        built, limit = error.args[0], program.spec.memory.limit_gib
        advice = advise(program, summarize(program).bytes_per_device | {"temporaries": built.temporaries}, rows or 0)
        first = (
            f"memory.limit_gib is {limit:g}, and the step takes {format_bytes(built.total)} on each device. Raise the "
            "limit, or start again with some of these:"
        )
        raise DeviceMemoryError("\n  ".join([first, *advice])) from None
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises the second from its fast path
        first_line = str(error).partition("\n")[0]
        is_xlas = isinstance(error, jax.errors.JaxRuntimeError) or first_line.startswith("RESOURCE_EXHAUSTED")
        if not is_xlas or not _EXHAUSTED.search(first_line) or _ELSEWHERE.search(first_line):
            raise
        raise DeviceMemoryError(_explain(program, doing, rows, first_line)) from None


def _explain(program: Program, doing: str, rows: int | None, report: str) -> str:
    sizes, found = summarize(program).bytes_per_device, _AMOUNT.search(report)
    wanted = int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")) if found else 0
    state = sizes["weights"] + sizes["optimizer"]
    advice = advise(program, sizes | {"temporaries": (wanted or state) if rows else 0}, rows or 0)
    if platform_of(program.spec.mesh) == "gpu" and gpu_share() < 0.9:
        advice.insert(0, f"{GPU_SHARE}=0.92 in the environment lets JAX use more than {gpu_share():.0%} of each GPU")
    if not program.spending.is_frugal:
        advice.insert(0, "a lower memory.limit_gib leaves more of each device to the other arrays of your program")
    asked = f"XLA asked for {format_bytes(wanted)}, and " if wanted else ""
    return "\n".join(
        [
            f"a device ran out of memory (RESOURCE_EXHAUSTED) while {doing}: {asked}the weights and the optimizer take "
            f"{format_bytes(state)} on each device. To make it fit, start again with some of these:",
            *(f"  {line}" for line in advice),
            "python -m zerojax.plan --search, or zerojax.plan.search, finds settings that fit on GPUs and TPUs",
        ]
    )


def advise(program: Program, sizes: dict[str, int], rows: int) -> list[str]:
    """The settings that would free memory, those that free the most first. `sizes` are a device's bytes by kind."""
    spec = program.spec
    weights, moments, temporaries = sizes["weights"], sizes["optimizer"], sizes.get("temporaries", 0)
    state, zero, axes, microbatches = weights + moments, spec.zero, spec.mesh.shape, spec.batch.microbatches
    rows_per_device = rows // row_shards(spec.mesh) // microbatches
    is_gpipe = spec.schedule and spec.schedule.name == "gpipe" and axes[PIPELINE] > 1
    frozen = sum(x.placements.master.bytes_per_device(x.dtype) for x in spec.params.values() if not x.update.trainable)
    is_pretrained = not spec.adapter.architecture or spec.adapter.architecture.pretrained  # as far as is known
    options = [  # whether it applies, about how many bytes it frees, and what to say
        (
            zero.stage < 3 and axis_size(spec.mesh, *ZERO_AXES) > 1,
            state + temporaries,
            "zero.stage=3 shards the weights, moments and gradients",
        ),
        (axes[REPLICA] > 1, state / 2, "mesh.replicas=1 shards the state over more devices"),
        (is_gpipe, temporaries, "pipeline.schedule=1f1b keeps fewer activations"),
        *((temporaries, share * temporaries, line) for share, line in _for_layers(program)),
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
        (
            not zero.offload_optimizer and moments > weights / 100,
            moments,
            f"zero.offload_optimizer=true moves {format_bytes(moments)} to the host",
        ),
        (
            not spec.quantised and frozen > weights / 4,
            0.7 * frozen,
            "precision.frozen=nf4 stores the layers' frozen matrices in 4.5 bits a value",
        ),
        (
            not spec.additions.adapters and is_pretrained,
            0.9 * state + sizes.get("gradients", 0),
            "model.lora=16 with precision.frozen=nf4 trains only adapters, on 4-bit weights",
        ),
        (not zero.offload_params, weights, f"zero.offload_params=true moves {format_bytes(weights)} to the host"),
        (True, 0, "more devices, or devices with more memory"),
    ]
    return [line for applies, _, line in sorted(options, key=lambda option: -option[1]) if applies]


def _for_layers(program: Program) -> list[tuple[float, str]]:
    """What could change in the way the layers run, each with about the share of the temporaries that it would free."""
    spec = program.spec
    offloads = spec.layers.offload or (spec.remat == "auto" and program.spending.is_frugal and program.memory_line)
    advice = [] if offloads else [(0.2, "layers.offload=true keeps each layer's input in host memory")]
    if spec.remat not in ("auto", "full"):
        advice.append((1.0, "layers.remat=full keeps only each layer's input"))
    if program.loss.front_end.can_chunk:
        advice.append((1 / 3, "a shorter data.sequence_length, or shorter rows of your own, shrink the activations"))
    return advice
