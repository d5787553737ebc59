"""Ranks all layouts by their estimated speed, and makes plans for the best few."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from zerojax.config import ConfigSource, load_config
from zerojax.engine import batches
from zerojax.engine.summary import format_bytes
from zerojax.errors import ConfigError
from zerojax.loss import LossFn
from zerojax.params.trees import PyTree
from zerojax.plan import choices
from zerojax.plan.layouts import Layout
from zerojax.plan.memory import Memory, step_memory
from zerojax.plan.planner import plan, prepare_for, trace_step
from zerojax.plan.report import Plan
from zerojax.plan.speed import step_seconds
from zerojax.plan.targets import Target, parse_target
from zerojax.plan.workload import Workload, read_workload, trace_loss, with_true_groups
from zerojax.runtime.machines import MACHINES
from zerojax.sharding.mesh import abstract_mesh

_WANTED, _MOST_PLANS = 3, 6
_MARGIN = 1.15  # on estimated temporaries, where no compiler will check them
# Each axis or offload must earn this much speed, or the estimate's noise would choose needlessly intricate layouts.
_PRICE = 1.01


class Candidate(NamedTuple):
    settings: list[str]  # `key=value`s to add after the config's
    plan: Plan

    @property
    def bytes_per_device(self) -> int:
        """The compiler's figure, or without one the estimate."""
        return self.plan.bytes_per_device if self.plan.compiled else self.plan.estimated_bytes_per_device or 0

    def as_json(self) -> dict[str, Any]:
        return {"settings": self.settings} | self.plan.as_json()

    def __str__(self) -> str:
        memory = f"{format_bytes(self.bytes_per_device)} {'as compiled' if self.plan.compiled else 'by estimate'}"
        host = f", and {format_bytes(self.plan.host_bytes)} on the host" if self.plan.host_bytes else ""
        kind = "a modelled" if self.plan.timeline else "an estimated"
        speed = f"{kind} {self.plan.speed}, limited by {self.plan.limited_by}"
        return f"{speed}; {memory} of {format_bytes(self.plan.capacity)}{host}\n   {' '.join(self.settings)}"


@dataclasses.dataclass(frozen=True)
class Search:
    """`print` it, or take `as_json()`.

    Attributes:
        layouts: how many were ranked.
        candidates: those that were planned and fit, fastest first.
        notes: what the search held fixed, and why it passed over any layout that it tried.
    """

    target: str
    layouts: int
    candidates: list[Candidate]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"candidates": [candidate.as_json() for candidate in self.candidates]}

    def __str__(self) -> str:
        outcome = "these fit, fastest first. Add one's settings to your command:" if self.candidates else "none fits"
        lines = [f"{number}. {candidate}" for number, candidate in enumerate(self.candidates, 1)]
        return "\n".join([f"{self.target}: of {self.layouts:,} layouts, {outcome}", *lines, *self.notes])


def search(
    model: Any,
    loss_fn: LossFn,
    config: ConfigSource = None,
    *,
    batch: PyTree,
    target: str,
    optimizer: optax.GradientTransformation | None = None,
    tokens_per_row: int | None = None,
) -> Search:
    """The layouts under which `plan` with these arguments is fastest and fits. None changes what a step computes.

    >>> found = search(model, loss_fn, config, batch=batch, target="h100-8")  # doctest: +SKIP
    >>> engine = initialize(model, loss_fn, [config, *found.candidates[0].settings])  # doctest: +SKIP
    """
    config, batch = load_config(config), batches.marked(batch)
    hardware = parse_target(target).within(config.memory)
    rows, count = batches.count_rows(batch), config.batch.microbatches
    if config.batch.rows_per_device:
        given_mesh = abstract_mesh(config.mesh, hardware.devices, config.pipeline.stages)
        count = batches.resolve_batch(config.batch, given_mesh).microbatches
    batches.check_rows(rows, config.batch, abstract_mesh(load_config().mesh, 1, 1))
    # The loss is read without a layout, since the config's own need not suit the target.
    simplest = load_config(config, Layout(1).settings(config, rows), "batch.size=null")
    program = prepare_for(hardware, model, loss_fn, simplest, optimizer)
    traced_rows = min(rows, max(rows // count, 2 * config.batch.group))
    program = with_true_groups(program, batch, traced_rows, hardware)
    trace = trace_loss(program, batch, traced_rows, hardware)
    workload = read_workload(program, trace, rows)

    reason = choices.why_microbatches_matter(program, trace, workload)
    notes = [f"batch.microbatches stays {count}, since {reason}"] if reason else []
    fixed = count if reason else None
    layouts = list(choices.layouts(program, trace, workload, hardware, microbatches=fixed))
    if not layouts:
        raise ConfigError(
            f"no layout spreads {rows // (fixed or 1)} rows of this model over the {hardware.devices} devices of "
            f"{target}; make batch.size a multiple of {hardware.devices * (fixed or 1)}"
            + "".join(f". {x}" for x in notes)
        )
    options = {"batch": batch, "target": target, "optimizer": optimizer, "tokens_per_row": tokens_per_row}

    def try_layout(layout: Layout) -> Candidate | None:
        settings = layout.settings(config, rows)
        chosen = load_config(config, settings)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = plan(model, loss_fn, chosen, **options)
                if hardware.missing_compiler():
                    trace_step(prepare_for(hardware, model, loss_fn, chosen, optimizer), batch)
        except (ConfigError, TypeError, ValueError) as error:  # the others come from a loss that expects certain shapes
            notes.append(f"passed over {' '.join(settings)}: {' '.join(str(error).split()):.300}")
            return None
        if (candidate := Candidate(settings, result)).bytes_per_device > result.capacity:
            notes.append(f"passed over {' '.join(settings)}: it needs {format_bytes(candidate.bytes_per_device)}")
        return candidate

    found = _best(layouts, workload, hardware, try_layout)
    if not found:
        least = min(layouts, key=lambda layout: _overrun(step_memory(workload, layout), 1, hardware))
        memory, settings = step_memory(workload, least), " ".join(least.settings(config, rows))
        notes.append(
            f"the nearest needs an estimated {format_bytes(memory.total)} of {format_bytes(hardware.capacity)}, and "
            f"{format_bytes(memory.host)} on the host for each device: {settings}"
        )
    if missing := next((candidate.plan.missing for candidate in found if candidate.plan.missing), None):
        notes.append(f"Memory is an estimate where nothing was compiled. This machine needs {'; and '.join(missing)}")
    return Search(target, len(layouts), found, notes)


def _best(
    layouts: list[Layout], workload: Workload, hardware: Target, try_layout: Callable[[Layout], Candidate | None]
) -> list[Candidate]:
    """Tries the fastest layout for each set of axes. A plan that is too large corrects the later estimates."""

    def cost(layout: Layout) -> float:
        sizes = (layout.replicas, layout.stages, layout.context, layout.tensor, layout.expert, layout.microbatches)
        offloads = layout.offload_layers + layout.offload_optimizer + layout.offload_params
        extras = sum(size > 1 for size in sizes) + offloads
        return sum(step_seconds(workload, layout, hardware).values()) * _PRICE**extras

    # What estimated temporaries are multiplied by, without stages and with them.
    factors = dict.fromkeys([False, True], _MARGIN if hardware.missing_compiler() else 1.0)
    memories = {layout: step_memory(workload, layout) for layout in layouts}
    found: list[Candidate] = []
    done, refused, tried = set(), set(), 0
    for layout in sorted((x for x in layouts if _overrun(memories[x], 1, hardware) <= 1), key=cost):
        memory = memories[layout]
        axes = tuple(size > 1 for size in (layout.stages, layout.context, layout.tensor, layout.expert))
        is_too_large = _overrun(memory, factors[layout.is_scheduled], hardware) > 1
        if axes in done or (axes, layout.zero) in refused or is_too_large:
            continue
        candidate, tried = try_layout(layout), tried + 1
        if candidate is None:  # XLA may fail at one ZeRO stage and compile the other
            refused.add((axes, layout.zero))
        elif candidate.bytes_per_device > hardware.capacity:
            factors[layout.is_scheduled] = 1.05 * (candidate.bytes_per_device - memory.state) / memory.temporaries
        else:
            done.add(axes)
            found.append(candidate)
        if len(found) == _WANTED or tried >= _MOST_PLANS * (1 if found else 2):
            break
    return sorted(found, key=lambda candidate: candidate.plan.seconds or math.inf)


def _overrun(memory: Memory, factor: float, hardware: Target) -> float:
    """The larger of the shares that a layout needs of a device's memory and of its host's."""
    on_the_host = memory.host / (0.8e9 * MACHINES[hardware.kind].host_memory)
    return max((memory.state + factor * memory.temporaries) / hardware.capacity, on_the_host)
