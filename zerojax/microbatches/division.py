"""Divides a loss into what each microbatch computes and its tail, which runs once for the whole batch."""

import dataclasses
import enum
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax

from zerojax.errors import ConfigError
from zerojax.graph.builder import Builder, bodies, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.products import DOTS
from zerojax.graph.rows import Digit
from zerojax.metrics import Max, PerRow, by_kind
from zerojax.microbatches.counterparts import Counterparts, Guesses
from zerojax.microbatches.dependence import Dependences, is_index_of, multiplies_by_weights, values_in_model
from zerojax.microbatches.sums import ADDITIVE, LINEAR, Dependence, Role
from zerojax.shared import rows_in

_LARGEST_FOR_A_METRIC = 2**26  # elements of an array that is kept for all the rows only so that a metric is exact


class Crossing(NamedTuple):
    """A value of the whole batch's graph that is put together from the microbatches' values, or cut up for them."""

    value: Value
    digit: Digit | None = None  # if it has rows
    ratio: float = 1.0  # if it is a sum
    reduction: str = ""  # if it is an extreme


class Passes(enum.Enum):
    """How the tail's derivative is known in time for the microbatches' backward passes."""

    LINEAR = enum.auto()  # it does not depend on what they compute
    SCALED = enum.auto()  # it is one number, by which their gradient is multiplied afterwards
    TWO = enum.auto()  # they all run forward first


@dataclasses.dataclass(frozen=True, eq=False)
class Division:
    """How the microbatches and the tail work together.

    Attributes:
        whole: the loss's graph for the whole batch, to which all the values here belong.
        line: what the tail takes from the microbatches. The loss is differentiable in the first `differentiable`.
        feeds: what the microbatches take from the whole batch, with the operations and inputs that read it.
    """

    whole: Graph
    microbatches: int
    line: list[Crossing]
    differentiable: int
    feeds: dict[Crossing, list[tuple[Op, int]]]
    passes: Passes
    weights: frozenset[str]  # the paths of those that the tail reads
    notes: tuple[str, ...]  # for the summary


def divide(part: Graph, trace_whole: Callable[[], Graph], group: int, microbatches: int) -> Division | None:
    """None if the sums that the microbatches compute already add up to the whole batch's.

    Args:
        part: the loss's graph for a microbatch.
        trace_whole: gives that for the whole batch. It is not called for a plain mean or a plain `Loss`.
    """
    if rows_in(part.inputs.batch) > group and _adds_up(part, _guessed(part, group, microbatches), microbatches):
        return None
    try:
        whole = with_totals_opened(trace_whole())
    except (AssertionError, TypeError, ValueError) as error:
        warnings.warn(
            f"the loss is the mean of the microbatches' losses, since it cannot take the whole batch's rows ({error}); "
            "to make it independent of batch.microbatches, let it take its sizes from the batch",
            stacklevel=1,
        )
        return None
    flow, other, given = Dataflow(whole), Counterparts(whole, with_totals_opened(part)), set[Value]()
    while True:
        found = Dependences(flow, other, group, microbatches, given)
        if _adds_up(whole, found, microbatches):
            return None
        tail = _Tail(whole, found, other)
        # A random number that both sides read must be drawn once.
        drawn = {value for op in tail.ops if op.name == "random_bits" for value in op.outputs}
        if given >= found.wanted | drawn:
            return _division(whole, found, tail, microbatches)
        given |= found.wanted | drawn


def check_chunks(part: Graph, trace_whole: Callable[[], Graph], group: int, microbatches: int) -> None:
    """Raises unless the totals and counts of units of sequence chunks add up. A tail cannot join chunks.

    Args:
        trace_whole: gives the graph for at least twice the rows, which also shows what a ratio or a sum would do.
    """
    parts = max(microbatches, 2)

    def adds_up(graph: Graph, found: Dependences) -> bool:
        total, count = (found(value) for value in graph.outputs.sums[:2])
        one, other = total.share(parts), count.share(parts)
        return (total.role is Role.MIXED and microbatches == 1) or bool(one and other and math.isclose(one, other))

    if rows_in(part.inputs.batch) > group and _adds_up(part, _guessed(part, group, parts), parts):
        return
    whole = trace_whole()
    if not adds_up(whole, Dependences(Dataflow(whole), Counterparts(whole, part), group, parts, set())):
        raise ConfigError(
            "pipeline.sequence_chunks would change the result, since what the Pipeline's after returns is not a mean "
            "over rows and positions; return zerojax.Loss(total=, count=) with two sums over them, or set "
            "pipeline.sequence_chunks to 1"
        )


def with_totals_opened(graph: Graph) -> Graph:
    """`graph` without any `checkpoint` that is around the end of the loss, so that the line can go through it."""

    def is_around_totals(op: Op) -> bool:
        return op.name == "remat2" and not any(value.shape for value in op.outputs if value.uses_batch)

    def rule(op: Op, build: Builder) -> list[Value] | None:
        return build.inline(bodies(op)[0], build.new(op.inputs)) if is_around_totals(op) else None

    return replace(graph, rule, inside_calls=False) if any(map(is_around_totals, graph.ops)) else graph


def _guessed(part: Graph, group: int, microbatches: int) -> Dependences:
    flow = Dataflow(part)
    guesses = Guesses(part, rows_in(part.inputs.batch), microbatches, values_in_model(flow))
    return Dependences(flow, guesses, group, microbatches, set())


def _adds_up(graph: Graph, found: Dependences, microbatches: int) -> bool:
    def is_right(kind: type | None, value: Value) -> bool:
        each = found(value)
        if kind is PerRow:
            return each.role is Role.ROWS and each.digits == (Digit(0, found.rows // found.groups, found.groups),)
        if kind is Max:
            return each.reduction == "reduce_max" if each.role is Role.EXTREME else each[:3] == (Role.SAME, (), 1)
        share = each.share(microbatches)
        return share is not None and not each.digits and (share == 0 or math.isclose(share, 1))

    return not found.fed and not found.wanted and all(jax.tree.leaves(by_kind(is_right, graph.outputs.sums)))


class _Tail:
    """The operations after the last values that the microbatches can hand over, and those values."""

    def __init__(self, whole: Graph, found: Dependences, other: Counterparts) -> None:
        self._found, self._other = found, other
        sums, self.averaged = whole.outputs.sums, list[str]()
        fed = [op.inputs[position] for op, position, _ in found.fed]
        ops, self.line = self._back_from([sums.total, sums.count, *fed])
        for name, metric in sums.metrics.items():
            more, line = self._back_from(jax.tree.leaves(metric))
            largest = max((value.size for value in line.keys() - self.line.keys()), default=0)
            if largest > _LARGEST_FOR_A_METRIC and isinstance(metric, Value) and metric.size < largest:
                self.averaged.append(name)
                more, line = set(), {metric: Crossing(metric)}
            ops, self.line = ops | more, self.line | line
        self.ops = [op for op in whole.ops if op in ops]

    def _back_from(self, values: list[Value]) -> tuple[set[Op], dict[Value, Crossing]]:
        ops, line, pending = set(), {}, list(values)
        while pending:
            value = pending.pop()
            if crossing := self._crossing(value, self._found(value)):
                line[value] = crossing
            elif value.producer and value.producer not in ops:
                ops.add(value.producer)
                pending += value.producer.inputs
        return ops, line

    def _crossing(self, value: Value, each: Dependence) -> Crossing | None:
        """What takes no model to compute, the tail computes for itself."""
        if not each.is_heavy or any(is_index_of(op, value) for op in value.consumers):
            return None
        if each.role is Role.ROWS and (digit := self._found.scaled_dim(value)) and not each.is_guessed:
            if each.digits is None:
                return Crossing(value, digit) if value.shape[digit.dim] == self._found.rows else None
            is_whole = [(x.dim, x.count) for x in each.digits] == [(digit.dim, digit.count)]
            return Crossing(value, each.digits[0]) if is_whole else None
        if each.role in (Role.SUM, Role.EXTREME) and not each.digits and self._other.shape(value) == value.shape:
            return Crossing(value, None, each.ratio or 1.0, each.reduction)
        return None


def _division(whole: Graph, found: Dependences, tail: _Tail, microbatches: int) -> Division:
    on_the_way = _differentiable_upstream(whole, tail)
    line = sorted(tail.line.values(), key=lambda crossing: crossing.value not in on_the_way)
    differentiable = [crossing for crossing in line if crossing.value in on_the_way]
    obstacle = _first_nonlinear(tail, on_the_way, {crossing.value for crossing in differentiable})
    passes, notes, caveats = Passes.LINEAR, list[str](), list[str]()
    if obstacle or any(crossing.reduction for crossing in differentiable):
        (first, *others), has_sums = differentiable, any(layer.results.sums for layer in whole.layers)
        is_one_sum = not (others or has_sums or first.value.shape or first.reduction)
        passes = Passes.SCALED if is_one_sum else Passes.TWO
    if passes is Passes.TWO:
        where = (obstacle or differentiable[0].value.producer or tail.ops[0]).line
        size = sum(4 * crossing.value.size for crossing in line) / 2**20
        notes.append(
            f"each takes a second forward pass, since the loss combines their rows at {where}; "
            f"{size:,.1f} MiB are kept between the passes"
        )
    multiplied = {x for op in tail.ops if multiplies_by_weights(op) for value in op.inputs for x in value.sources}
    sizes = {path: value.size for path, value in whole.inputs.params.items()}
    if len(multiplied) > 1 and 2 * sum(sizes[path] for path in multiplied) > sum(sizes.values()):
        caveats.append(
            f"most of the model runs on the whole batch, and microbatches save little memory, since the loss combines "
            f"rows at {next((x for x in tail.ops if found(x.outputs[0]).role is Role.MIXED), tail.ops[0]).line}. "
            "If the rows that belong together are consecutive, set batch.group to their number"
        )
    caveats += [
        f"the metric '{name}' is a mean over the microbatches, since its exact value would need a large array for "
        "all the rows at once; compute it from sums, or reduce that array within each row first"
        for name in tail.averaged
    ]
    feeds: dict[Crossing, list[tuple[Op, int]]] = {}
    for op, position, digit in found.fed:
        feeds.setdefault(Crossing(op.inputs[position], digit), []).append((op, position))
    read = [*(value for op in tail.ops for value in op.inputs), *jax.tree.leaves(whole.outputs.sums)]
    weights = frozenset(value.param for value in read if value.param)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=1)
    lines = tuple(f"microbatches: {line}" for line in notes + caveats)
    return Division(whole, microbatches, line, len(differentiable), feeds, passes, weights, lines)


def _differentiable_upstream(whole: Graph, tail: _Tail) -> set[Value]:
    """The values of the tail through which the total has a derivative in the weights."""
    moving = set(whole.inputs.params.values())
    for op in whole.ops:
        if op.name != "stop_gradient" and not moving.isdisjoint(op.inputs):
            moving.update(value for value in op.outputs if value.is_float)
    found = moving & {whole.outputs.sums.total}
    for op in reversed(tail.ops):
        if any(value in found and value not in tail.line for value in op.outputs):
            found.update(moving.intersection(op.inputs))
    return found


def _first_nonlinear(tail: _Tail, on_the_way: set[Value], differentiable: set[Value]) -> Op | None:
    """The first operation whose derivative in the `differentiable` values depends on what the microbatches compute."""
    moving, unknown = set(differentiable), set(tail.line)
    for op in tail.ops:
        known = [value not in unknown for value in op.inputs]
        unknown.update([] if all(known) else op.outputs)
        if on_the_way.isdisjoint(op.outputs) or moving.isdisjoint(op.inputs):
            continue
        moving.update(op.outputs)
        if op.name in ("mul", *DOTS):
            is_linear = any(known)
        elif op.name in ("div", "gather", "pad"):
            is_linear = known[1]
        else:
            is_linear = known[0] if op.name == "select_n" else op.name in (*LINEAR, *ADDITIVE, "rev")
        if not is_linear:
            return op
    return None
