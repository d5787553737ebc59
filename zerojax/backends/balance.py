"""Counts the arithmetic of each part of a cut loss, shares the layers out by it, and says how evenly that works."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from zerojax.analysis.work import Tally, Work
from zerojax.backends.cut import StageCut, spans
from zerojax.backends.stage_stacks import StageStacks, has_gradient, layers_of_largest_stack, share_that_stays
from zerojax.engine.spec import StepSpec
from zerojax.errors import divisors, format_list
from zerojax.graph.graph import Layer, Op, Value
from zerojax.pipeline.assignment import LayerAssignment, Residence

_WORTH_PADDING = 1.04  # the least gain for which every stage gets as many places for layers as the fullest needs
_UNBALANCED = 1.4  # the busiest stage's arithmetic over the mean
_BEARABLE = 1.1  # the longest run's arithmetic, over the least that it could be
_MOST = 0.5  # of the layers' weights


class Costs(NamedTuple):
    """The FLOPs of one unit's forward and backward pass, with what the stages run again."""

    before: float
    layers: np.ndarray
    after: float

    def up_to(self) -> np.ndarray:
        """[layers + 1]: what is spent up to each bound between layers. The first and last stand for the loss's ends."""
        spent = np.concatenate([[0], self.before + np.cumsum(self.layers)])
        spent[-1] += self.after
        return spent

    def of_runs(self, assignment: LayerAssignment) -> np.ndarray:
        """[stages, virtual stages]."""
        spent, firsts = np.concatenate([[0], np.cumsum(self.layers)]), assignment.firsts
        runs = spent[firsts + assignment.counts] - spent[firsts]
        runs[0, 0] += self.before
        runs[-1, -1] += self.after
        return runs


def choose_residence(cut: StageCut, spec: StepSpec, virtual_stages: int) -> Residence | None:
    """Where the layers' stacks should stay between steps, unless that is where the model's order has them.

    A user's own optimizer must see that order, and a stack in host memory may be too large to move.
    """
    assignment = share_out(cut, spec, virtual_stages)
    if spec.has_own_optimizer or spec.offloads or spec.stages == 1:
        return None
    costs = count_costs(cut, spec)
    even = dataclasses.replace(assignment, lengths=_even_lengths(costs, assignment.counts.size))
    is_faster = _WORTH_PADDING * costs.of_runs(even).sum(1).max() < costs.of_runs(assignment).sum(1).max()
    assignment = even if is_faster and share_that_stays(cut, spec, even) >= _MOST else assignment
    stacks = (spec.params[name] for name in StageStacks(cut, spec, assignment).whole)
    names = frozenset(x.name for x in stacks if x.is_stacked and not (x.update.matrix and 0 in x.update.matrix.dims))
    return Residence(assignment, names) if names and assignment.moves_layers else None


def share_out(cut: StageCut, spec: StepSpec, virtual_stages: int) -> LayerAssignment:
    """Layers run where most of their weights are stored. If those must travel anyway, the runs get equal arithmetic."""
    usual = LayerAssignment(len(cut.layers), spec.stages, virtual_stages)
    if share_that_stays(cut, spec, usual) >= _MOST:
        return usual
    costs = count_costs(cut, spec)
    even = dataclasses.replace(usual, lengths=_even_lengths(costs, usual.counts.size))
    bearable = _BEARABLE * costs.of_runs(even).max()
    if virtual_stages == 1:  # such as the experts' stack, if the first layers are dense
        stored = usual.following(layers_of_largest_stack(cut, spec))
        if share_that_stays(cut, spec, stored) >= _MOST and costs.of_runs(stored).max() <= bearable:
            return stored
    return usual if costs.of_runs(usual).max() <= bearable else even


def describe_stages(cut: StageCut, spec: StepSpec, assignment: LayerAssignment) -> tuple[list[str], str | None]:
    """The lines for the summary, and a warning if the stages are badly unbalanced."""
    lines = [f"layers: {spans(cut.layers)}, shared out among the stages"]
    if others := [layer.label for layer in cut.graph.layers if layer not in cut.layers]:
        lines.append(f"layers on the first or last stage: {format_list(others)}")
    costs = count_costs(cut, spec)
    by_stage = costs.of_runs(assignment).sum(1)
    if spec.stages == 1 or not (total := by_stage.sum()):
        return lines, None
    figures = (
        f"{format_list((f'{cost / total:.0%}' for cost in by_stage), 16)} of the arithmetic, with "
        f"{costs.before / total:.0%} before the layers and {costs.after / total:.0%} after them"
    )
    if (ratio := by_stage.max() / by_stage.mean()) < _UNBALANCED:
        return [*lines, f"stages: they do {figures}"], None
    warning = (
        f"the pipeline's stages are badly unbalanced: they do {figures}, so stage {by_stage.argmax()} has {ratio:.1f} "
        f"times the mean and the others wait for it; {_advice(cut, spec, costs)}"
    )
    return [*lines, warning], warning


def count_costs(cut: StageCut, spec: StepSpec) -> Costs:
    graph, works = cut.graph, dict[Op, Work]()
    tally = Tally(value for value in graph.inputs.params.values() if has_gradient(value, spec))
    for op in graph.ops:
        tally.work = works[op] = Work()
        tally.visit(op)

    def flops(ops: Iterable[Op], is_run_again: bool) -> float:
        work = Work()
        for op in ops:
            work.add(works[op])
        return work.forward + work.backward + (work.forward if is_run_again and work.backward else 0)

    given = {*cut.outer.values(), *(value for layer in cut.layers for value in layer.outputs)}
    backward = with_backward_pass(cut, spec)
    return Costs(
        flops(_needed(cut.slot_of, given), True),
        np.array(
            [
                flops([layer], spec.remat == "full") if layer in backward else works[layer].forward
                for layer in cut.layers
            ],
            float,
        ),
        flops(_needed(jax.tree.leaves(graph.outputs.sums), given), False),
    )


def with_backward_pass(cut: StageCut, spec: StepSpec) -> set[Layer]:
    """The layers on a way from a trained weight to the loss's total. A frozen encoder or a teacher is on none."""
    ops = [op for op in cut.graph.ops if op.name != "stop_gradient"]
    varying = {value for value in cut.graph.inputs.params.values() if has_gradient(value, spec)}
    for op in ops:
        varying.update(() if varying.isdisjoint(op.inputs) else op.outputs)
    counted = {cut.graph.outputs.sums.total, *jax.tree.leaves([layer.results.sums for layer in cut.layers])}
    for op in reversed(ops):
        counted.update(() if counted.isdisjoint(op.outputs) else op.inputs)
    return {layer for layer in cut.layers if any(value in varying and value in counted for value in layer.outputs)}


def _needed(values: Iterable[Value], given: set[Value]) -> set[Op]:
    """The operations that compute `values` from those that are `given`."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value.producer and value.producer not in found and value not in given:
            found.add(value.producer)
            pending += value.producer.inputs
    return found


def _even_lengths(costs: Costs, runs: int) -> tuple[int, ...]:
    """The number of layers in each run, at least one, such that the longest is short and the others are alike."""
    spent = costs.up_to() / max(costs.up_to()[-1], 1)
    first, end = np.indices((len(spent),) * 2)
    penalty = np.where(first < end, (spent[end] - spent[first]) ** 8, np.inf)  # of a run between each two bounds
    best, starts = penalty[0], []
    for _ in range(runs - 1):
        starts.append((best[:, None] + penalty).argmin(0))
        best = (best[:, None] + penalty).min(0)
    bounds = [len(costs.layers)]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return tuple(stop - start for start, stop in itertools.pairwise([0, *reversed(bounds)]))


def _advice(cut: StageCut, spec: StepSpec, costs: Costs) -> str:
    """A divisor of the number of stages suits the same devices."""
    assert spec.schedule

    def is_balanced(stages: int) -> bool:
        assert spec.schedule
        by_stage = costs.of_runs(LayerAssignment(len(cut.layers), stages, spec.schedule.virtual_stages)).sum(1)
        return by_stage.max() < _UNBALANCED * by_stage.mean()

    advice = f"set pipeline.stages to {max(filter(is_balanced, divisors(spec.stages)[:-1]))}"
    if costs.before + costs.after > costs.layers.sum():
        advice += ", or if the model's main layers are others than these, set layers.path to a pattern for them"
    return advice
