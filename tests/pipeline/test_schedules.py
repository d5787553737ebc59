import dataclasses
import itertools
import random
import subprocess
import sys
from fractions import Fraction

import pytest

from zerojax.pipeline import schedules
from zerojax.pipeline.schedules import IDLE, make_schedule

SIZES = list(itertools.product((1, 2, 4, 5), (1, 2, 8), (1, 3, 4)))


def ticks_of(table):
    entries = [
        ((unit, stage), tick) for tick, row in enumerate(table) for stage, unit in enumerate(row) if unit != IDLE
    ]
    assert len(dict(entries)) == len(entries)
    return dict(entries)


@pytest.mark.parametrize("name", ["1f1b", "gpipe"])
def test_each_unit_runs_once_on_each_stage_after_all_that_it_needs(name):
    for stages, microbatches, chunks in SIZES:
        schedule = make_schedule(name, stages, microbatches, chunks)
        forward, backward = ticks_of(schedule.forward), ticks_of(schedule.backward)
        assert forward.keys() == backward.keys() == set(itertools.product(range(microbatches * chunks), range(stages)))
        for unit, stage in forward:
            assert forward[unit, stage] <= backward[unit, stage]
            if stage:
                assert forward[unit, stage] == forward[unit, stage - 1] + 1
                assert backward[unit, stage] == backward[unit, stage - 1] - 1
            if unit % chunks:
                assert forward[unit - 1, stage] < forward[unit, stage]
                assert backward[unit - 1, stage] == backward[unit, stage] + 1
        assert schedule.bubble == Fraction(stages - 1, microbatches * chunks + stages - 1)


@pytest.mark.parametrize("name", ["1f1b", "gpipe"])
def test_a_slot_is_not_reused_before_its_backward(name):
    for stages, microbatches, chunks in SIZES:
        schedule = make_schedule(name, stages, microbatches, chunks)
        for size in (1, chunks):
            _, written, read = schedule.slots(size)
            holds = {}
            for tick, stage in itertools.product(range(schedule.ticks), range(stages)):
                if (unit := schedule.forward[tick][stage]) != IDLE:
                    holds[stage, written[tick][stage]] = unit // size
                if (unit := schedule.backward[tick][stage]) != IDLE:
                    assert holds[stage, read[tick][stage]] == unit // size


def test_1f1b_holds_a_bounded_number_of_units_and_gpipe_all():
    assert [make_schedule("1f1b", 4, microbatches).slots(1)[0] for microbatches in (2, 8, 32)] == [2, 7, 7]
    assert make_schedule("gpipe", 4, 32).slots(1)[0] == 32


def replay(schedule):
    """Runs a table as the executor does, with names for arrays, and checks that each entry finds what it needs."""
    stages, chunks, runs = schedule.stages, schedule.chunks, schedule.stages * schedule.virtual_stages
    tables = schedule.forward, schedule.backward
    virtuals, waits = (schedule.forward_virtual, schedule.backward_virtual), schedule.waits()
    slots = {"inputs": schedule.slots(1)[1:], "past": schedule.slots(chunks)[1:], "loss": schedule.loss_slots()[1:]}
    made, holds = {}, {}
    for tick, (back, step), stage in itertools.product(range(schedule.ticks), enumerate((1, -1)), range(stages)):
        if (unit := tables[back][tick][stage]) == IDLE:
            continue
        run = virtuals[back][tick][stage] * stages + stage
        if 0 <= run - step < runs:
            assert made[back, unit, run - step] == tick - 1 - waits[back][tick][stage] < tick
        if (unit - step) // chunks == unit // chunks:
            assert (back, unit - step, run) in made
        names = {"inputs": (unit, run), "past": (unit // chunks, run)} | ({"loss": unit} if run == runs - 1 else {})
        for kind, name in names.items():
            place = kind, stage, slots[kind][back][tick][stage]
            assert not back or holds[place] == name
            holds[place] = name
        assert made.setdefault((back, unit, run), tick) == tick
    assert len(made) == (1 + schedule.has_backward) * schedule.microbatches * chunks * runs


def test_an_interleaved_table_is_right_has_the_least_bubble_and_holds_no_more_than_1f1b():
    draw = random.Random(0)
    for _ in range(150):
        stages, virtual = draw.randint(2, 8), draw.randint(1, 4)
        microbatches, chunks = draw.randint(1, 12), draw.choice((1, 1, 2, 3, 4))
        schedule, units = make_schedule("interleaved", stages, microbatches, chunks, virtual), microbatches * chunks
        forward = make_schedule("forward", stages, microbatches, chunks, virtual)
        replay(schedule)
        replay(forward)
        if units >= stages:
            assert schedule.bubble == forward.bubble == Fraction(stages - 1, virtual * units + stages - 1)
        else:  # the last unit cannot start sooner, nor pass through the runs faster
            assert schedule.bubble == forward.bubble == 1 - Fraction(virtual * units, units - 1 + virtual * stages)
        plain = make_schedule("1f1b", stages, microbatches, chunks)
        for size in (1, chunks):  # a slot has a share of 1 / virtual of a stage's layers
            assert schedule.slots(size)[0] <= virtual * plain.slots(size)[0]
        assert schedule.loss_slots()[0] <= plain.slots(1)[0]


def test_an_interleaved_table_holds_as_much_for_any_number_of_microbatches():
    tables = [make_schedule("interleaved", 4, microbatches, 1, 2) for microbatches in (8, 32, 128)]
    assert [table.slots(1)[0] for table in tables] == [2 * 4 + 4 - 1] * 3
    assert not any(wait for table in tables for rows in table.waits() for row in rows for wait in row)
    assert [make_schedule("interleaved", 4, microbatches, 1, 2).slots(1)[0] for microbatches in (33, 131)] == [12, 12]


def test_virtual_stages_are_drawn():
    assert make_schedule("interleaved", 2, 2, virtual_stages=2).draw().splitlines() == [
        "stage 0  F0v0 F1v0 F0v1 F1v1 .    .    B0v1 B1v1 B0v0 B1v0",
        "stage 1  .    F0v0 F1v0 F0v1 B0v1 F1v1 B1v1 B0v0 B1v0 .",
    ]


def test_a_table_with_a_round_too_soon_or_too_many_is_refused():
    with pytest.raises(ValueError, match="only once it has finished the round before"):
        schedules.Schedule("hasty", 2, 1, 1, ((0, IDLE), (0, 0), (IDLE, 0)), ((IDLE, IDLE),) * 3, 2)
    with pytest.raises(ValueError, match="forward once for each virtual stage"):
        dataclasses.replace(make_schedule("interleaved", 2, 2, 1, 3), virtual_stages=2)


def test_a_schedule_is_made_and_drawn_without_jax():
    script = (
        "import sys; sys.modules['jax'] = None; sys.path.insert(0, sys.argv[1]);"
        "import schedules; print(schedules.make_schedule('1f1b', 2, 2).draw())"
    )
    drawn = subprocess.check_output(
        [sys.executable, "-c", script, schedules.__file__.removesuffix("schedules.py")], text=True
    )
    assert drawn == "stage 0  F0 F1 .  .  B0 B1\nstage 1  .  F0 B0 F1 B1 .\n"


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda s: {"forward": ((IDLE, IDLE), *s.forward[1:])}, "runs each unit forward once"),
        (lambda s: {"backward": s.forward}, "chunks in reverse"),
        (lambda s: {"forward": tuple((row[1], row[1]) for row in s.forward)}, "on the tick after the one before"),
        (lambda s: {"backward": (*s.backward[1:], (IDLE, IDLE))}, "only once it has gone forward"),
    ],
)
def test_a_table_that_the_executor_cannot_run_is_refused(change, rule):
    schedule = make_schedule("1f1b", stages=2, microbatches=2, chunks=2)
    with pytest.raises(ValueError, match=rule):
        dataclasses.replace(schedule, **change(schedule))
