"""The layouts that a loss can run under without any change to what it computes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from zerojax.analysis.comparisons import find_comparison
from zerojax.analysis.splits import Splits
from zerojax.backends.cut import StageCut
from zerojax.backends.remat import POLICIES
from zerojax.engine.program import Program
from zerojax.errors import ConfigError, divisors
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Op, Value
from zerojax.plan.gpu_compiler import gpus_in_a_host
from zerojax.plan.layouts import Layout
from zerojax.plan.targets import Target
from zerojax.plan.workload import Trace, Workload

_MOST_VIRTUAL_STAGES = 5
_MOST_TENSOR_SHARDS = 16


def why_microbatches_matter(program: Program, trace: Trace, workload: Workload) -> str | None:
    """How another number of microbatches would change the result, if it would."""
    flow, (sums, written, state) = Dataflow(trace.as_written), trace.as_written.outputs
    if op := find_comparison(flow, program.spec.batch.group):
        return f"the loss compares rows with each other at {op.line}"
    if written:
        return "the loss writes to parameters in each microbatch"
    if any(value.uses_batch for value in jax.tree.leaves(state)):
        return "the model keeps statistics of each microbatch"
    live = flow.upstream([sums.total])
    quotients = [op for op in trace.as_written.ops if op.name == "div" and op.outputs[0] in live]
    for op in quotients:
        if op.inputs[1].uses_batch and op.inputs[1].size == 1:
            return f"the loss divides by a count of its microbatch at {op.line}, and not by that of a zerojax.Loss"
    if _is_a_sum(sums, quotients, trace.rows):
        return "the loss seems to be a sum over its rows, and not a mean"
    if workload.is_random:
        return "the loss draws random numbers, as for dropout, from a key for each microbatch"
    if workload.accumulator_itemsize < 4:
        return f"their gradients are added up in {program.spec.precision.accumulate}"
    return None


def _is_a_sum(sums: Any, quotients: list[Op], rows: int) -> bool:
    """Whether the engine takes the loss for a mean, though nothing in it divides by the number of `rows`."""
    total, count, _ = sums
    factors = [_constant(x) for x in total.producer.inputs] if total.producer and total.producer.name == "mul" else []
    # `to_sums` multiplies a mean by its count, and a `Loss` without a count has one of 1.
    if (counted := _constant(count)) is None or counted not in (1, *factors):
        return False
    by_batch = (op.inputs for op in quotients if op.inputs[0].uses_batch)
    return not any((_constant(divisor) or 0.5) % rows == 0 and x.shape[:1] != (rows,) for x, divisor in by_batch)


def _constant(value: Value) -> float | None:
    while value.producer and value.producer.name in ("stop_gradient", "convert_element_type", "broadcast_in_dim"):
        value = value.producer.inputs[0]
    return float(value.constant) if value.constant is not None and not value.shape else None


def layouts(
    program: Program, trace: Trace, workload: Workload, target: Target, *, microbatches: int | None
) -> Iterator[Layout]:
    """All that suit the loss. They keep the program's sequence chunks, and these `microbatches` if they are given."""
    layers, group, given = workload.layer_count, program.spec.batch.group, Layout.of(program.spec)
    staged = _layers_for_stages(trace)
    for mesh in _meshes(program, trace, workload, target, given.chunks, max(staged, 1)):
        whole, left_over = divmod(workload.rows, math.lcm(mesh.replicas * mesh.data, group))
        counts = [count for count in divisors(0 if left_over else whole) if microbatches in (None, count)]
        remats = POLICIES if layers and not mesh.is_scheduled else [given.remat]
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
