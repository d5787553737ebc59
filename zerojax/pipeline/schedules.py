"""Pipeline schedules as plain tables. This module imports nothing but the standard library.

A unit is one chunk of one microbatch: unit u is chunk u % chunks of microbatch u // chunks. In a tick,
each stage runs at most one forward unit, then at most one backward unit, and then all pass their results
on. So a unit must reach each stage on the tick after the one before.

With v virtual stages, each stage holds v runs of layers, and a unit goes round the stages v times. Between two rounds
it may wait: at the first stage on its way forward, and at the last on its way back.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from fractions import Fraction

IDLE = -1
Table = tuple[tuple[int, ...], ...]
"""[tick][stage]: a unit, a virtual stage or a slot, or `IDLE`."""

_Visits = list[tuple[int, int]]
"""The `(unit, tick)` of each unit that passes through one run of layers, in order."""


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`forward` and `backward` give each entry's unit, and `forward_virtual` and `backward_virtual` its virtual stage.

    Virtual stage j of stage s holds run `j * stages + s` of the model's layers.
    """

    name: str
    stages: int
    microbatches: int
    chunks: int
    forward: Table
    backward: Table
    virtual_stages: int = 1

    def __post_init__(self) -> None:
        """Refuses a table that the executor would run to a wrong result."""
        units, (forward, backward) = list(range(self.microbatches * self.chunks)), self._visits
        hops = [
            (run % self.stages == 0, earlier, later)
            for path in (forward, backward)
            for run, (earlier, later) in enumerate(itertools.pairwise(path), 1)
        ]
        finished, runs = dict(forward[-1]), self.stages * self.virtual_stages
        rules = {
            "every stage runs each unit forward once for each virtual stage, in order": (
                [[unit for unit, _ in visits] for visits in forward] == [units] * runs
            ),
            "every stage runs each unit backward once for each virtual stage, with a microbatch's chunks in reverse": (
                not self.has_backward
                or [[unit for unit, _ in visits] for visits in backward] == [_backward_order(units, self.chunks)] * runs
            ),
            "a unit reaches each stage on the tick after the one before": all(
                later == [(unit, tick + 1) for unit, tick in earlier] for wraps, earlier, later in hops if not wraps
            ),
            "a unit starts a round of the stages only once it has finished the round before": all(
                end < start
                for wraps, earlier, later in hops
                for (_, end), (_, start) in zip(earlier, later, strict=False)
                if wraps
            ),
            "a unit goes backward only once it has gone forward through the last stage": all(
                tick >= finished.get(unit, 0) for unit, tick in backward[0]
            ),
            "both tables have the same ticks": len(self.forward) == len(self.backward),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"the schedule '{self.name}' breaks the rule that {broken[0]}")

    @functools.cached_property
    def forward_virtual(self) -> Table:
        """A unit that comes to a stage again goes through its next virtual stage."""
        return _rounds(self.forward)

    @functools.cached_property
    def backward_virtual(self) -> Table:
        last = self.virtual_stages - 1
        return tuple(tuple(IDLE if done == IDLE else last - done for done in row) for row in _rounds(self.backward))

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
        """Where a virtual stage keeps what a unit, or a microbatch's units, need from their forward to their backward.

        Returns the number of slots, which a stage's virtual stages share, and the slot for each entry of the forward
        and the backward table.
        """
        return self._allocate(lambda stage, unit, virtual: (unit // units_per_slot, virtual))

    def loss_slots(self) -> tuple[int, Table, Table]:
        """The same for the loss's gradient, which only the last run of layers keeps."""
        last = self.stages - 1, self.virtual_stages - 1
        return self._allocate(lambda stage, unit, virtual: unit if (stage, virtual) == last else None)

    def waits(self) -> tuple[Table, Table]:
        """For each entry of the forward and the backward table, how many ticks ago its input could have been used."""
        tables = []
        for path, stage in zip(self._visits, (0, self.stages - 1), strict=True):
            table = [[0] * self.stages for _ in range(self.ticks)]
            for run in range(self.stages, len(path), self.stages):
                for (_, end), (_, start) in zip(path[run - 1], path[run], strict=True):
                    table[start][stage] = start - end - 1
            tables.append(tuple(map(tuple, table)))
        return tables[0], tables[1]

    def draw(self) -> str:
        """A line for each stage and a column for each phase that runs.

        An entry is F2 or B2 for microbatch 2, F2.1 for its chunk 1, and F2v1 or F2.1v1 in virtual stage 1.
        """

        def cell(letter: str, unit: int, virtual: int) -> str:
            microbatch, chunk = divmod(unit, self.chunks)
            suffix = (f".{chunk}" if self.chunks > 1 else "") + (f"v{virtual}" if self.virtual_stages > 1 else "")
            return "." if unit == IDLE else f"{letter}{microbatch}{suffix}"

        columns = [
            [cell(letter, *entry) for entry in row]
            for letter, row in zip(itertools.cycle("FB"), self._phases)
            if any(unit != IDLE for unit, _ in row)
        ]
        width = max(len(text) for column in columns for text in column)
        return "\n".join(
            f"stage {stage}  " + " ".join(column[stage].ljust(width) for column in columns).rstrip()
            for stage in range(self.stages)
        )

    @functools.cached_property
    def _phases(self) -> list[list[tuple[int, int]]]:
        """Each stage's `(unit, virtual stage)` in the forward and then the backward phase of each tick."""
        ticks = zip(self.forward, self.forward_virtual, self.backward, self.backward_virtual, strict=True)
        return [list(zip(*phase, strict=True)) for rows in ticks for phase in (rows[:2], rows[2:])]

    @functools.cached_property
    def _visits(self) -> tuple[list[_Visits], list[_Visits]]:
        """The visits to each run of layers, in the order in which a unit meets the runs going forward, and backward."""

        def along(table: Table, stages: range) -> list[_Visits]:
            path: dict[int, _Visits] = {run: [] for run in range(self.stages * self.virtual_stages)}
            for tick, (units, rounds) in enumerate(zip(table, _rounds(table), strict=True)):
                for position, stage in enumerate(stages):
                    if units[stage] != IDLE:
                        path.setdefault(rounds[stage] * self.stages + position, []).append((units[stage], tick))
            return list(path.values())

        return along(self.forward, range(self.stages)), along(self.backward, range(self.stages)[::-1])

    def _allocate(self, user_of: Callable[[int, int, int], Hashable]) -> tuple[int, Table, Table]:
        """Gives a slot to each `user_of(stage, unit, virtual stage)` that is not None, from first to last use."""
        columns = []
        for stage, entries in enumerate(zip(*self._phases, strict=True)):
            users = [None if unit == IDLE else user_of(stage, unit, virtual) for unit, virtual in entries]
            last_use = {user: position for position, user in enumerate(users)}
            slot_of: dict[Hashable, int] = {None: IDLE}
            taken: set[int] = set()
            for position, user in enumerate(users):
                if user not in slot_of:
                    slot_of[user] = next(slot for slot in itertools.count() if slot not in taken)
                    taken.add(slot_of[user])
                if last_use[user] == position:
                    taken.discard(slot_of[user])
            columns.append([slot_of[user] for user in users])
        phases = tuple(zip(*columns, strict=True))
        return max(map(max, columns)) + 1, phases[::2], phases[1::2]


def make_schedule(name: str, stages: int, microbatches: int, chunks: int = 1, virtual_stages: int = 1) -> Schedule:
    """Each stage does what the one before it did a tick earlier. Backward units come back up, chunks in reverse.

    The backward passes start once all units are through for `gpipe`, and as early as they can for `1f1b` and
    `interleaved`. The schedule `forward`, for evaluation, has none.
    """
    units = list(range(microbatches * chunks))
    forward = _in_rounds(units, stages, chunks, virtual_stages)
    backward = _in_rounds(_backward_order(units, chunks), stages, chunks, virtual_stages)
    finished = {unit: position for position, unit in enumerate(forward) if unit != IDLE}
    earliest = max(finished[unit] - position for position, unit in enumerate(backward) if unit != IDLE)
    delay = {"1f1b": earliest, "interleaved": earliest, "gpipe": len(forward) - 1, "forward": None}[name]
    first_backward, backward = (0, []) if delay is None else (stages - 1 + delay, backward)

    def table(order: list[int], start: Callable[[int], int]) -> Table:
        return tuple(
            tuple(
                order[position] if 0 <= (position := tick - start(stage)) < len(order) else IDLE
                for stage in range(stages)
            )
            for tick in range(len(forward) + stages - 1 + first_backward)
        )

    tables = table(forward, lambda stage: stage), table(backward, lambda stage: first_backward + stages - 1 - stage)
    return Schedule(name, stages, microbatches, chunks, *tables, virtual_stages)


def _in_rounds(units: list[int], stages: int, chunks: int, rounds: int) -> list[int]:
    """The order in which a stage takes the units: a group of them makes all its rounds before the next group starts.

    A round takes `stages` ticks, so a group of that size leaves no gap. Where the units do not divide into such
    groups, the groups are larger, which costs a wait and no gap. They are then whole microbatches, since one that lies
    in two groups holds its memory through both. Only fewer units than stages leave a gap.
    """
    if len(units) < stages:
        return (units + [IDLE] * (stages - len(units))) * (rounds - 1) + units
    together = chunks if len(units) % stages else 1
    count = len(units) // together
    groups = count // -(-stages // together)
    bounds = [count * group // groups * together for group in range(groups + 1)]
    return [unit for start, end in itertools.pairwise(bounds) for unit in units[start:end] * rounds]


def _backward_order(units: list[int], chunks: int) -> list[int]:
    return sorted(units, key=lambda unit: (unit // chunks, -unit))


def _rounds(table: Table) -> Table:
    """For each entry, how often its stage has had its unit before."""
    seen: dict[tuple[int, int], itertools.count[int]] = collections.defaultdict(itertools.count)
    return tuple(
        tuple(IDLE if unit == IDLE else next(seen[stage, unit]) for stage, unit in enumerate(row)) for row in table
    )
