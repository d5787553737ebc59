"""Estimates how long a step takes, from its arithmetic, its traffic on each kind of link and its bubble."""

from zerojax.analysis.work import Work
from zerojax.kernels.dispatch import MARGIN
from zerojax.plan.layouts import Layout
from zerojax.plan.links import Group, transfer_seconds
from zerojax.plan.targets import Target
from zerojax.plan.workload import Weights, Workload
from zerojax.runtime.machines import MACHINES, Machine

_KERNEL_SECONDS = 4e-6  # to start a kernel
# A step lies between the larger of its compute and the traffic that can overlap it, and their sum. This is the share
# of the smaller one that is not hidden. It doubles where a loop's trip cannot fetch for the next, as in a stage.
_EXPOSED = 0.25


def step_seconds(workload: Workload, layout: Layout, target: Target) -> dict[str, float]:
    """The parts of a step's time on its busiest device, which add up to the whole."""
    machine, layers = MACHINES[target.kind], max(workload.layer_count, 1)
    # All stages wait for the one with most layers, and for the head on the last.
    runs, stage_share = layout.virtual_stages, layout.longest_run(layers) * layout.virtual_stages / layers
    in_layers = _layer_seconds(workload, layout, target)
    weights = workload.outer_weights
    outside = _compute_seconds(workload, workload.outer, weights, layout, machine, "none", is_float8=False)
    parts = {name: layout.units * (stage_share * time + outside.get(name, 0)) for name, time in in_layers.items()}

    compute = sum(parts.values())
    each_unit, once = _zero_seconds(workload, layout, target, stage_share)
    to_host, update_from_host = _offload_seconds(workload, layout, machine, stage_share)
    for name, time, overlaps_well in (
        ("ZeRO's traffic", layout.units * each_unit, not layout.is_scheduled),
        ("offload", layout.units * to_host, not target.card),
    ):
        parts[name] = max(0, time - compute) + (_EXPOSED if overlaps_well else 2 * _EXPOSED) * min(time, compute)

    ticks = (runs - 1) * max(layout.units, layout.stages) + layout.units + layout.stages - 1
    tick = (stage_share * sum(in_layers.values()) + parts["ZeRO's traffic"] / layout.units) / runs
    parts["the pipeline's bubble"] = (ticks - runs * layout.units) * tick
    stages = Group(target, layout.stages, layout.zero_group * layout.tensor)
    passed = 2 * ticks * layout.rows_on_a_device(workload.rows) * workload.layers.inputs / layers
    parts["traffic between stages"] = stages.shift(passed)

    update = workload.on_a_device(layout, is_sharded=layout.zero > 0)
    moments = 2 * (4 * update.trained + update.optimizer_bytes) + 2 * workload.itemsize * update.trained
    muon = workload.muon_flops * layout.replicas / target.devices / machine.flops
    parts["the update"] = transfer_seconds(moments, machine.memory) + muon
    parts["ZeRO's traffic"] += once
    parts["offload"] += update_from_host
    return {name: time for name, time in parts.items() if time > 0}


def _compute_seconds(
    workload: Workload, work: Work, weights: Weights, layout: Layout, machine: Machine, remat: str, *, is_float8: bool
) -> dict[str, float]:
    """One unit's forward and backward pass through a part of the loss, on one device."""
    rows = layout.rows_on_a_device(workload.rows)
    flops = machine.flops * (machine.float32 if workload.itemsize == 4 else 1)
    has_backward = work.gradients + work.grouped_gradients + work.other_gradients > 0
    repeats_all, repeats_mixing = has_backward and remat == "full", has_backward and remat != "none"
    weight_flops = flops * (2 if is_float8 else 1)
    needed = (work.products + work.gradients) / weight_flops + (work.mixing + work.other_gradients) / flops
    needed += (work.fused + work.fused_gradients) / (flops * machine.attention)
    again = (work.recomputed + repeats_all * (work.products - work.last_product)) / weight_flops
    again += repeats_mixing * (work.mixing + work.fused / machine.attention) / flops
    # With the expert axis, a device multiplies a margin of spare rows.
    grouped_flops = flops * machine.grouped / (MARGIN if layout.expert > 1 else 1)
    needed += (work.grouped + work.grouped_gradients) / grouped_flops
    again += repeats_mixing * work.grouped * 2 / 3 / grouped_flops

    # Between products, each pass writes and reads each result once. Float8 reads it twice more, to scale and to cast.
    passes = 1 + 2 * has_backward + repeats_all
    activations = 2 * rows * (work.written * (1 + is_float8) + 2 * (layout.tensor - 1) * work.routed)
    # A device reads its weights in each pass, and adds their gradients to those of the other microbatches.
    sums = 2 * workload.accumulator_itemsize * weights.trained / (layout.zero_group if layout.zero >= 2 else 1)
    held = (passes * workload.itemsize * weights.count + sums * (layout.units > 1)) / layout.tensor
    memory = transfer_seconds(passes * activations + held, machine.memory) + 2 * passes * work.kernels * _KERNEL_SECONDS
    return {"arithmetic": rows * needed, "recomputation": rows * again, "memory traffic": memory}


def _layer_seconds(workload: Workload, layout: Layout, target: Target) -> dict[str, float]:
    """One unit's time in all the layers, with the traffic that their products wait for."""
    machine, work, remat = MACHINES[target.kind], workload.layers, layout.effective_remat
    rows, layers = layout.rows_on_a_device(workload.rows), workload.layer_count
    weights = workload.layer_weights.plus(workload.expert_weights, 1 / layout.expert)
    parts = _compute_seconds(workload, work, weights, layout, machine, remat, is_float8=workload.is_float8)

    # Attention and the MLP each gather their input and scatter their result, forward and backward, and the backward
    # pass gathers the inputs again. Their products then read and write those arrays whole, on every tensor shard.
    # The experts' MLP does so over the expert axis too.
    calls = 5.5 if remat == "full" else 5
    tensor = Group(target, layout.tensor)
    experts = Group(target, layout.expert * layout.tensor, layout.context)
    mlp = experts if layout.expert > 1 else tensor
    for group in (tensor, mlp) if work.fused or work.mixing else (mlp,):
        whole, name = calls * rows * group.size * work.inputs, "tensor traffic" if group is tensor else "expert traffic"
        parts[name] = parts.get(name, 0) + group.gather(whole, calls * layers)
        parts["memory traffic"] += transfer_seconds(2 * whole * (1 - 1 / group.size), machine.memory)
    attends = 2 + (remat != "none")
    context = Group(target, layout.context, layout.tensor)
    parts["context traffic"] = context.all_to_all(
        attends * rows * (work.attended or 4 * work.inputs), 4 * attends * layers
    )
    return parts


def _zero_seconds(workload: Workload, layout: Layout, target: Target, stage_share: float) -> tuple[float, float]:
    """The time that weights and gradients travel for each unit, and once in a step."""
    each_unit = once = 0.0
    layers, inner = stage_share * workload.layer_count, layout.zero_group * layout.tensor
    for weights, share, apart, calls in (
        (workload.layer_weights, stage_share, 1, layers),
        (workload.expert_weights, stage_share, layout.expert, layers * (workload.expert_weights.count > 0)),
        (workload.outer_weights, 1, 1, 1),
    ):
        group = Group(target, layout.zero_group // apart, layout.tensor * apart)
        size = workload.itemsize * share / (layout.tensor * apart)
        gradients = group.gather(size * weights.trained, calls)
        if layout.zero >= 2:  # only shards pass between replicas
            replicas = Group(target, layout.replicas, inner * layout.stages)
            each_unit += gradients + 2 * replicas.gather(size * weights.trained / group.size, calls)
        else:  # XLA all-reduces them whole, and not shard by shard
            each_unit += 2 * group._replace(size=group.size * layout.replicas).gather(size * weights.trained, calls)
        each_unit += 2 * group.gather(size * weights.count, calls) * (layout.zero == 3)
        once += gradients * (layout.zero in (1, 2))  # the updated weights, which are as large
    outer = workload.outer_weights.count * (workload.itemsize + workload.accumulator_itemsize)
    outer /= inner if layout.zero == 3 else layout.tensor
    return each_unit, once + Group(target, layout.stages, inner).gather(outer)


def _offload_seconds(workload: Workload, layout: Layout, machine: Machine, stage_share: float) -> tuple[float, float]:
    """The time on the link to host memory for each unit, and for the update."""
    held = workload.on_a_device(layout, is_sharded=layout.zero > 0)
    inputs = layout.rows_on_a_device(workload.rows) * workload.layers.inputs * stage_share
    each_unit = 2 * (inputs * layout.offload_layers + held.master_bytes * layout.offload_params)
    masters_too = layout.offload_params or (layout.offload_optimizer and layout.zero in (1, 2))
    update = 2 * (held.optimizer_bytes * layout.offload_optimizer + 4 * held.trained * masters_too)
    return transfer_seconds(each_unit, machine.host), transfer_seconds(update, machine.host)
