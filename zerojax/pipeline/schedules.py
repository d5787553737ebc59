"""Pipeline schedules as plain tables. This module imports nothing but the standard library.

A unit is one chunk of one microbatch: unit u is chunk u % chunks of microbatch u // chunks. In a tick,
each stage runs at most one forward unit, then at most one backward unit, and then all pass their results
on. So a unit must reach each stage on the tick after the one before.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from fractions import Fraction

IDLE = -1
Table = tuple[tuple[int, ...], ...]
"""[tick][stage]: a unit or a slot, or `IDLE`."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    name: str
    stages: int
    microbatches: int
    chunks: int
    forward: Table
    backward: Table

    def __post_init__(self) -> None:
        """Refuses a table that the executor would run to a wrong result."""
        units, last = list(range(self.microbatches * self.chunks)), self.stages - 1
        forward, backward = (
            [_ticks_of(table, stage) for stage in range(self.stages)] for table in (self.forward, self.backward)
        )
        rules = {
            "every stage runs each unit forward once, in order": all(
                [unit for unit, _ in ticks] == units for ticks in forward
            ),
            "every stage runs each unit backward once, with a microbatch's chunks in reverse": not self.has_backward
            or all([unit for unit, _ in ticks] == _backward_order(units, self.chunks) for ticks in backward),
            "a unit reaches each stage on the tick after the one before": all(
                later == [(unit, tick + 1) for unit, tick in earlier]
                for earlier, later in [*itertools.pairwise(forward), *itertools.pairwise(reversed(backward))]
            ),
            "a unit goes backward only once it has gone forward through the last stage": all(
                tick >= dict(forward[last]).get(unit, 0) for unit, tick in backward[last]
            ),
            "both tables have the same ticks": len(self.forward) == len(self.backward),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"the schedule '{self.name}' breaks the rule that {broken[0]}")

    @functools.cached_property
    def has_backward(self) -> bool:
        return any(unit != IDLE for row in self.backward for unit in row)

    @property
    def ticks(self) -> int:
        return len(self.forward)

    @property
    def bubble(self) -> Fraction:
        """The share of its time that a stage is idle. A phase of a tick takes time only if some stage works in it."""
        phases = [row for row in self.forward + self.backward if set(row) != {IDLE}]
        return Fraction(sum(row.count(IDLE) for row in phases), len(phases) * self.stages)

    def slots(self, units_per_slot: int) -> tuple[int, Table, Table]:
        """Where a stage keeps what a unit, or a microbatch's units, need from their forward to their backward.

        Returns the number of slots, and the slot for each entry of the forward and the backward table.
        """
        slot_of: dict[tuple[int, int], int] = {}
        for stage in range(self.stages):
            ticks = zip(self.forward, self.backward, strict=True)
            users = [unit // units_per_slot for rows in ticks for row in rows if (unit := row[stage]) != IDLE]
            last_use = {user: position for position, user in enumerate(users)}
            taken: set[int] = set()
            for position, user in enumerate(users):
                if (stage, user) not in slot_of:
                    slot_of[stage, user] = next(slot for slot in itertools.count() if slot not in taken)
                    taken.add(slot_of[stage, user])
                if last_use[user] == position:
                    taken.remove(slot_of[stage, user])

        def of(table: Table) -> Table:
            return tuple(
                tuple(
                    IDLE if unit == IDLE else slot_of[stage, unit // units_per_slot] for stage, unit in enumerate(row)
                )
                for row in table
            )

        return max(slot_of.values()) + 1, of(self.forward), of(self.backward)

    def draw(self) -> str:
        """A line for each stage and a column for each phase that runs: F2 and B2, or F2.1 for chunk 1."""

        def cell(letter: str, unit: int) -> str:
            microbatch, chunk = divmod(unit, self.chunks)
            return "." if unit == IDLE else f"{letter}{microbatch}" + (f".{chunk}" if self.chunks > 1 else "")

        phases = (
            phase for rows in zip(self.forward, self.backward, strict=True) for phase in zip("FB", rows, strict=True)
        )
        columns = [[cell(letter, unit) for unit in row] for letter, row in phases if set(row) != {IDLE}]
        width = max(len(text) for column in columns for text in column)
        return "\n".join(
            f"stage {stage}  " + " ".join(column[stage].ljust(width) for column in columns).rstrip()
            for stage in range(self.stages)
        )


# For each schedule, the tick of the last stage's first backward, from (stages, microbatches, chunks).
_FIRST_BACKWARD: dict[str, Callable[[int, int, int], int | None]] = {
    "1f1b": lambda stages, microbatches, chunks: stages + chunks - 2,  # as soon as one microbatch is through
    "gpipe": lambda stages, microbatches, chunks: stages + microbatches * chunks - 2,  # once all are
    "forward": lambda stages, microbatches, chunks: None,  # for evaluation
}


def make_schedule(name: str, stages: int, microbatches: int, chunks: int = 1) -> Schedule:
    """Stage s runs forward unit u at tick u + s. Backward units come back up the stages, chunks in reverse."""
    units = list(range(microbatches * chunks))
    first_backward = _FIRST_BACKWARD[name](stages, microbatches, chunks)
    ticks = len(units) + stages - 1 + (first_backward or 0)

    def table(order: list[int], start: Callable[[int], int]) -> Table:
        return tuple(
            tuple(
                order[position] if 0 <= (position := tick - start(stage)) < len(order) else IDLE
                for stage in range(stages)
            )
            for tick in range(ticks)
        )

    reverse = [] if first_backward is None else _backward_order(units, chunks)
    backward = table(reverse, lambda stage: (first_backward or 0) + stages - 1 - stage)
    return Schedule(name, stages, microbatches, chunks, table(units, lambda stage: stage), backward)


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """Each stage holds an equal shard of the stack, so the padding leaves the last ones short."""
    most = -(-layers // stages)
    return [max(0, min(most, layers - stage * most)) for stage in range(stages)]


def _backward_order(units: list[int], chunks: int) -> list[int]:
    return sorted(units, key=lambda unit: (unit // chunks, -unit))


def _ticks_of(table: Table, stage: int) -> list[tuple[int, int]]:
    """The `(unit, tick)` of each unit that the stage runs, in order."""
    return [(row[stage], tick) for tick, row in enumerate(table) if row[stage] != IDLE]
