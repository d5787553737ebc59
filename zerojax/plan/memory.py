"""Estimates a step's memory without compiling it."""

from typing import NamedTuple

from zerojax.plan.layouts import Layout
from zerojax.plan.workload import Workload


class Memory(NamedTuple):
    """Bytes for each device."""

    state: float
    temporaries: float
    host: float
    host_temporaries: float  # among `host`

    @property
    def total(self) -> float:
        return self.state + self.temporaries


def within_limit(workload: Workload, layout: Layout, limit: int) -> Layout:
    """The layout with the setting that stands for `layers.remat: auto` in the estimates: the first that fits."""
    if layout.remat != "auto":
        return layout
    tried = [layout._replace(remat=remat) for remat in ("none", "dots", "full")]
    return next((x for x in tried if step_memory(workload, x).total <= limit), tried[-1]._replace(offload_layers=True))


def step_memory(workload: Workload, layout: Layout) -> Memory:
    whole, part = (workload.on_a_device(layout, is_sharded=x) for x in (False, layout.zero > 0))
    narrow, layers = workload.itemsize, max(workload.layer_count, 1)
    has_working_copy = narrow < 4 and layout.zero in (1, 2) and not layout.offload_params
    masters = (part if layout.zero == 3 or has_working_copy else whole).master_bytes
    masters_on_host = layout.offload_params or (layout.offload_optimizer and has_working_copy)
    host = masters * masters_on_host + part.optimizer_bytes * layout.offload_optimizer
    state = masters + part.optimizer_bytes + narrow * whole.cast * has_working_copy - host

    # A microbatch's gradients have the compute dtype. Stages add each layer's to the sums at once.
    summed = part if layout.zero >= 2 else whole
    is_accumulated = layout.units > 1 or layout.is_scheduled
    gradients = summed.trained * (narrow * (not layout.is_scheduled) + workload.accumulator_itemsize * is_accumulated)
    # Weights are cast a layer at a time under remat, but otherwise, and for stages, all at once.
    casts_all = narrow < 4 and not has_working_copy and (layout.effective_remat == "none" or is_accumulated)
    casts = narrow * (part if layout.zero == 3 else whole).cast * (casts_all and not layout.offload_params)

    rows, work = layout.rows_on_a_device(workload.rows), workload.layers
    inputs = rows * work.inputs
    outer_copies, share = 0.0, 1.0
    if layout.is_scheduled:
        runs = layout.virtual_stages
        in_flight = min(layout.units * runs, (runs + 1) * layout.stages - 2 + layout.chunks)
        share = (layout.units if layout.is_gpipe else in_flight) * layout.longest_run(layers) / layers
        inputs *= share
        # Each stage has its own copy of the outer weights, and its own sums of their gradients.
        outer = workload.outer_weights.count / layout.tensor
        outer_copies = outer * narrow / (layout.zero_group if layout.zero == 3 else 1)
        outer_copies += outer * workload.accumulator_itemsize / (layout.zero_group if layout.zero >= 2 else 1)
    routed = (layout.tensor - 1) * work.routed
    kept = share * rows * {"none": work.kept + routed, "dots": work.kept_dots, "full": 0}[layout.effective_remat]

    # A running layer has its results and their gradients, its weights, the next layer's, and its weights' gradients.
    layer = workload.layer_weights.plus(workload.expert_weights, 1 / layout.expert).count / layers / layout.tensor
    gathered_inputs = 4 * rows * (layout.tensor * layout.expert - 1) * work.inputs / layers
    in_a_layer = (
        2 * rows * (work.peak + 2 * routed / layers) + gathered_inputs + narrow * layer * (3 if layout.zero == 3 else 1)
    )
    outside = rows * max(workload.outer.peak, workload.outer.kept) + 2 * narrow * workload.largest_outer / layout.tensor
    activations = kept + inputs * (not layout.offload_layers) + max(in_a_layer, outside)
    offloaded = inputs * layout.offload_layers
    return Memory(state, gradients + casts + outer_copies + activations, host + offloaded, offloaded)
