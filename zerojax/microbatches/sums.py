"""How a value depends on the rows, and the arithmetic of the values that do not have them as a dim."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from zerojax.graph.graph import Op
from zerojax.graph.rows import Digits

# Linear in their one input.
_MOVES = ("broadcast_in_dim", "copy", "name", "reshape", "sharding_constraint", "slice", "split", "squeeze", "unstack")
LINEAR = (*_MOVES, "convert_element_type", "neg", "reduce_sum", "stop_gradient", "transpose")
# Linear in all their inputs together, apart from the one by which `select_n` chooses.
ADDITIVE = ("add", "add_any", "sub", "concatenate", "stack", "select_n")


class Role(enum.Enum):
    SAME = enum.auto()  # it depends on no row, and is `ratio` times what a microbatch computes
    ROWS = enum.auto()  # each element belongs to one group of rows, and that group's microbatch can compute it
    SUM = enum.auto()  # it is `ratio` times the sum of what the microbatches compute
    EXTREME = enum.auto()  # it is the `reduction` of what they compute, such as the largest
    POOLED = enum.auto()  # it is some other function of all the rows, and about `ratio` times a microbatch's
    MIXED = enum.auto()  # its elements may belong to different rows, and each may depend on all of them


class Dependence(NamedTuple):
    """How one value depends on the rows.

    Attributes:
        digits: where the rows are, or None if they have not been followed. A `SUM` has those that are left to add up.
        ratio: 0 for a value that is zero, and None for one that changes with the number of rows in some other way.
        is_heavy: whether it takes the model, or another network, to compute it.
        is_statistic: whether it comes from a sum over the rows that the model keeps in its state or its parameters.
        is_guessed: whether the order of the rows within their dim is unknown.
    """

    role: Role
    digits: Digits | None = ()
    ratio: float | None = 1.0
    reduction: str = ""
    is_heavy: bool = False
    is_statistic: bool = False
    is_guessed: bool = False

    @property
    def is_pooled(self) -> bool:
        return self.role in (Role.SUM, Role.EXTREME, Role.POOLED)

    @property
    def is_unsettled(self) -> bool:
        """Whether it depends on no row, but does on how many there are."""
        return self.role is Role.SAME and self.ratio not in (0, 1)

    def share(self, microbatches: int) -> float | None:
        """The factor by which the sum of the microbatches' values gives the whole batch's, if there is one."""
        if self.ratio is None or self.role not in (Role.SAME, Role.SUM):
            return None
        return self.ratio / microbatches if self.role is Role.SAME else self.ratio


POOLED = Dependence(Role.POOLED, ratio=None)


def ratio_of_constants(op: Op, inputs: Sequence[Dependence]) -> float | None:
    """For an operation on values that depend on no row."""
    ratios = [each.ratio for each in inputs if each.ratio is not None]
    if len(ratios) < len(inputs):
        return None
    if _is_linear(op):
        return ratios[0]
    if all(ratio in (0, 1) for ratio in ratios) or (op.name in ("eq", "ne", "gt", "lt") and min(ratios) == 0):
        return 1.0
    return _scaled(op, *ratios) if op.name in ("mul", "div") else None


def ratio_of_sums(op: Op, inputs: Sequence[Dependence], microbatches: int) -> float | None:
    """The ratio of the result of an operation on sums and constants, if that is a sum too."""
    if any(each.role not in (Role.SAME, Role.SUM) for each in inputs):
        return None
    shares = [each.share(microbatches) for each in inputs]
    if _is_linear(op):
        return shares[0]
    if op.name in ("mul", "div") and [each.role for each in inputs].count(Role.SAME) == 1:
        first, second = (each.ratio for each in inputs)
        is_linear = op.name == "mul" or inputs[1].role is Role.SAME
        return _scaled(op, first, second) if is_linear and first is not None and second is not None else None
    if op.name == "select_n":
        shares = shares[1:] if inputs[0].role is Role.SAME and not inputs[0].is_unsettled else [None]
    terms = [share for share in shares if share != 0] or [0.0]
    agree = all(share is not None and terms[0] is not None and math.isclose(share, terms[0]) for share in terms)
    return terms[0] if op.name in ADDITIVE and agree else None


def growth(op: Op, inputs: Sequence[Dependence], microbatches: int) -> float | None:
    """The `ratio` of a function of sums, which tells one that is like a mean from one that is like a sum."""
    if any(each.digits or each.ratio is None for each in inputs):
        return None
    grown = [x._replace(ratio=_rounded((x.ratio or 0) * microbatches)) if x.role is Role.SUM else x for x in inputs]
    if op.name in (*ADDITIVE, "max", "min"):  # a constant among sums only keeps a divisor from zero
        ratios = {each.ratio for each in grown[op.name == "select_n" :] if each.role is not Role.SAME}
        return ratios.pop() if len(ratios) == 1 else None
    return ratio_of_constants(op, grown)


def _is_linear(op: Op) -> bool:
    rounds = op.name == "convert_element_type" and op.inputs[0].is_float and not op.outputs[0].is_float
    return op.name in LINEAR and not rounds and op.outputs[0].dtype != bool


def _scaled(op: Op, first: float, second: float) -> float | None:
    if op.name == "mul":
        return _rounded(first * second)
    return _rounded(first / second) if second and op.outputs[0].is_float else None


def _rounded(ratio: float) -> float:
    return 1.0 if math.isclose(ratio, 1) else ratio
