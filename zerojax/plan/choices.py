"""The layouts that a loss can run under without any change to what it computes."""

import itertools
import math
from collections.abc import Iterator

import jax

from zerojax.analysis.splits import Splits
from zerojax.backends.cut import StageCut
from zerojax.backends.remat import POLICIES
from zerojax.engine.program import Program
from zerojax.errors import ConfigError, divisors
from zerojax.graph.dataflow import Dataflow
from zerojax.plan.layouts import Layout
from zerojax.plan.targets import Target
from zerojax.plan.workload import Trace, Workload
from zerojax.runtime.machines import gpus_in_a_host

_MOST_VIRTUAL_STAGES = 5
_MOST_TENSOR_SHARDS = 16


def why_microbatches_matter(program: Program, trace: Trace, workload: Workload) -> str | None:
    """How another number of microbatches would change the result, if it would."""
    _, written, state = trace.as_written.outputs
    if written:
        return "the loss writes to parameters in each microbatch"
    if any(value.uses_batch for value in jax.tree.leaves(state)):
        return "the model keeps statistics of each microbatch"
    if workload.is_random:
        return "the loss draws random numbers, as for dropout, from a key for each microbatch"
    if workload.accumulator_itemsize < 4:
        return f"their gradients are added up in {program.spec.precision.accumulate}"
    return None


def layouts(
    program: Program, trace: Trace, workload: Workload, target: Target, *, microbatches: int | None
) -> Iterator[Layout]:
    """All that suit the loss. They keep the program's sequence chunks, and these `microbatches` if they are given."""
    layers, group, given = workload.layer_count, program.spec.batch.group, Layout.of(program.spec)
    staged = _layers_for_stages(trace)
    for mesh in _meshes(program, trace, workload, target, given.chunks, max(staged, 1)):
        whole, left_over = divmod(workload.rows, math.lcm(mesh.replicas * mesh.data, group))
        counts = [count for count in divisors(0 if left_over else whole) if microbatches in (None, count)]
        remats = POLICIES if layers else ["none"]
        runs = range(1, min(_MOST_VIRTUAL_STAGES, staged // mesh.stages) + 1) if mesh.stages > 1 else [1]
        # Stage 1 holds more than stage 2 and sends no less. Without a ZeRO group, any stage but 0 does the same.
        zeros = (3, 2) if mesh.zero_group > 1 else (3,)
        host = [(False, False), (True, False), (True, True)]
        for count, remat, run, zero, inputs, (moments, weights) in itertools.product(
            counts, remats, runs, zeros, (False, True)[: 1 + bool(layers)], host
        ):
            yield mesh._replace(
                microbatches=count,
                remat=remat,
                virtual_stages=run,
                zero=zero,
                offload_layers=inputs,
                offload_optimizer=moments,
                offload_params=weights,
            )


def _meshes(
    program: Program, trace: Trace, workload: Workload, target: Target, chunks: int, most_stages: int
) -> Iterator[Layout]:
    devices, length = target.devices, workload.length
    widest = gpus_in_a_host(devices) if target.card else _MOST_TENSOR_SHARDS
    tensors = _tensor_sizes(program, trace, [size for size in divisors(devices) if size <= widest])
    for tensor, context, stages, replicas in itertools.product(tensors, *[divisors(devices)] * 3):
        data, left_over = divmod(devices, tensor * context * stages * replicas)
        # Only `zerojax.attention` divides its work among context shards.
        splits_length = workload.layers.fused and length and length % (context * tensor * chunks) == 0
        if not left_over and stages <= most_stages and (context == 1 or splits_length):
            for expert in divisors(math.gcd(data, workload.experts)):
                yield Layout(data, replicas, stages, context, tensor, expert, chunks=chunks)


def _tensor_sizes(program: Program, trace: Trace, sizes: list[int]) -> list[int]:
    """Those of `sizes` that divide the model's heads and widths."""
    flow, given = Dataflow(trace.as_written), {path: x.dims for path, x in program.spec.infos.items() if x.split_by}
    return [1, *(size for size in sizes[1:] if trace.graph.layers and not Splits(flow, given, size).shortfall())]


def _layers_for_stages(trace: Trace) -> int:
    """How many layers a pipeline could share out."""
    try:
        return len(StageCut(trace.graph, 2).layers)
    except ConfigError:
        return 0
