"""How the results of a loop, a branch or another call depend on the rows, given what its bodies make of them."""

from collections.abc import Callable, Sequence

import jax

from zerojax.graph.builder import bodies, carried_inputs
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.moves import TRIP
from zerojax.microbatches.sums import POOLED, Dependence, Role

Read = Callable[[Graph, Sequence[Dependence]], list[Dependence]]
"""From the dependences of a body's inputs to those of its outputs."""


def through_call(
    call: Op, inputs: list[Dependence], read: Read, found: Callable[[Value], Dependence]
) -> list[Dependence]:
    """`found` gives the dependence of a value in a body that has been read. What cannot be followed is `POOLED`."""
    choosers = inputs[:1] if call.name == "cond" else inputs if call.name == "while" else []
    if any(each.role is not Role.SAME or each.is_unsettled for each in choosers):
        return [POOLED] * len(call.outputs)
    by_body = [_through(call, body, inputs, read, found) or [POOLED] * len(call.outputs) for body in bodies(call)]
    return [_joined(alternatives) for alternatives in zip(*by_body, strict=True)]


def _through(
    call: Op, body: Graph, given: list[Dependence], read: Read, found: Callable[[Value], Dependence]
) -> list[Dependence] | None:
    carried, skipped = carried_inputs(call), len(given) - len(jax.tree.leaves(body.inputs))
    is_scan, carry = call.name == "scan", given[carried.start : carried.stop]
    rest = [_shifted(each, -1) if is_scan else each for each in given[carried.stop :]]

    def trip(carry: list[Dependence]) -> list[Dependence]:
        return read(body, [*given[: carried.start], *carry, *rest][skipped:])

    if is_scan and any(digit.dim == 0 for each in given[carried.stop :] for digit in each.digits or ()):
        is_nested = any(digit.dim == TRIP for each in given for digit in each.digits or ())
        return None if is_nested else _over_rows(call, body, carry, trip(carry), found)
    for _ in range(len(carry) + 2):
        outputs = trip(carry)
        before, carry = carry, [_joined(pair) for pair in zip(carry, outputs, strict=False)]
        if carry == before:
            return carry + [_shifted(each, 1) if is_scan else each for each in outputs[len(carry) :]]
    return None


def _over_rows(
    scan: Op, body: Graph, first: list[Dependence], outputs: list[Dependence], found: Callable[[Value], Dependence]
) -> list[Dependence] | None:
    """The results of a scan that takes other rows on each trip. It may carry nothing but sums of them."""
    results = [
        each._replace(digits=each.digits and tuple(x._replace(dim=x.dim + 1) for x in each.digits)) for each in outputs
    ]
    carries = jax.tree.leaves(body.inputs)[carried_inputs(scan).start :]
    for index, (start, carry, value) in enumerate(zip(first, carries, jax.tree.leaves(body.outputs), strict=False)):
        if [op.name for op in carry.consumers] == ["convert_element_type"]:
            carry = carry.consumers[0].outputs[0]
        is_sum = carry.consumers == [value.producer] and carry.consumers[0].name == "add" and not value.consumers
        if not (is_sum and start.ratio == 0):
            return None
        (term,) = (found(each) for each in carry.consumers[0].inputs if each is not carry)
        adds_up = term.role in (Role.ROWS, Role.SUM) and [digit.dim for digit in term.digits or ()] == [TRIP]
        results[index] = Dependence(Role.SUM, ratio=term.ratio, is_heavy=term.is_heavy) if adds_up else POOLED
    return results


def _shifted(each: Dependence, by: int) -> Dependence:
    """For a slice of a stack, or a stack of slices. The trips of a scan around this one stay what they are."""
    digits = each.digits and tuple(x if x.dim == TRIP else x._replace(dim=x.dim + by) for x in each.digits)
    return each._replace(digits=digits)


def _joined(alternatives: Sequence[Dependence]) -> Dependence:
    """The dependence of a value that is one of these, as a branch's result or a loop's carry is."""
    is_heavy = any(each.is_heavy for each in alternatives)
    kinds = {each._replace(is_heavy=is_heavy) for each in alternatives}
    kinds = {each for each in kinds if each.ratio != 0} or kinds
    roles = {each.role for each in kinds}
    if len(kinds) == 1:
        return kinds.pop()
    if Role.ROWS in roles and roles <= {Role.ROWS, Role.SAME}:
        followed = {each for each in kinds if each.role is Role.ROWS and each.digits}
        return followed.pop() if len(followed) == 1 else Dependence(Role.ROWS, None, is_heavy=is_heavy)
    role = Role.SAME if roles == {Role.SAME} else Role.MIXED if Role.MIXED in roles else Role.POOLED
    return Dependence(role, ratio=None, is_heavy=is_heavy)
