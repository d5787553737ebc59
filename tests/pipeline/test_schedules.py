import dataclasses
import itertools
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
