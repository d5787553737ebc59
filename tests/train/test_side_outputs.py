"""No log, plot or console that fails or stalls may end or stall a run."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from tests.common import ROOT, finish, start_python
from tests.train.runs import SMALL, lines, logged, start
from zerojax import checkpoint_steps
from zerojax.train.curves import outline
from zerojax.train.metrics_log import MetricsLog
from zerojax.train.side_output import SideOutput


@pytest.mark.slow
def test_a_run_whose_every_side_output_fails_finishes_and_gets_its_log_back(train, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    (run / "config.json").write_text('{"run": {"dir": "run"}, "checkpoint": {"keep": 3}, "mesh": {"replicas": 1}}')
    for name in ("metrics.jsonl", ".loss.png", ".layout.json"):
        (run / name).symlink_to("/dev/full")
    for name in ("tensorboard", "profile"):
        (run / name).touch()
    settings = ["run.steps=30", "report.tensorboard=true", "report.profile_steps=[2, 2]"]
    status, output = train(*settings)
    assert (status, checkpoint_steps(run / "checkpoints")) == (0, [30]), output
    for name in ("metrics.jsonl", "loss.png", "layout.json", "tensorboard", "profile"):
        assert output.count(f"could not write run/{name}") == 1, output

    (run / "metrics.jsonl").unlink()
    assert train(*settings)[0] == 0
    assert [record["step"] for record in logged(run)] == list(range(1, 31))


def test_a_line_that_the_disk_cut_short_is_written_again_whole(tmp_path):
    log, limits = MetricsLog(tmp_path / "metrics.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.add({"step": 1})
    log.write()
    log.add({"step": 2})
    resource.setrlimit(resource.RLIMIT_FSIZE, (17, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            log.write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.add({"step": 3})
    log.write()
    assert logged(tmp_path) == [{"step": 1}, {"step": 2}, {"step": 3}]


def test_a_stalled_output_is_waited_for_once_and_catches_up(caplog):
    output, released, written = SideOutput("the log", "training goes on"), threading.Event(), []
    output.submit(released.wait)
    output.wait(0.01)
    began = time.monotonic()
    output.submit(lambda: written.append(1))
    output.wait(30)
    assert (time.monotonic() - began < 10, written) == (True, [])
    released.set()
    output.close(30)
    assert written == [1]
    assert caplog.messages == ["could not write the log: it has not responded for 0.01 s; training goes on"]


def test_the_outline_of_a_long_curve_keeps_its_spike():
    points = np.stack([np.arange(500_000), np.ones(500_000)], axis=1)
    points[123_457, 1] = 9
    assert len(outline(points)) <= 4000
    assert [123_457, 9] in outline(points).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("console", ["full", "closed", "broken pipe", "unread pipe"])
def test_a_run_finishes_whatever_becomes_of_its_console(tmp_path, console):
    reading, writing = os.pipe()
    if console == "unread pipe":
        os.set_blocking(writing, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writing, b"x")
        os.set_blocking(writing, True)
    if console == "broken pipe":
        os.close(reading)
    redirection = {"full": ">/dev/full 2>&1", "closed": ">&- 2>&-"}.get(console, "2>&1")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "zerojax.train", *SMALL]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        [*command, "run.dir=run", "run.steps=9"], cwd=tmp_path, env=environment, stdout=writing, timeout=120, check=True
    )
    assert (checkpoint_steps(tmp_path / "run/checkpoints"), lines(tmp_path / "run")) == ([9], 9)


@pytest.mark.slow
def test_a_torn_or_unwritable_compilation_cache_costs_only_compiling(tmp_path):
    assert finish(start(tmp_path, "run.steps=1"))[0] == 0
    for entry in (tmp_path / "cache").iterdir():
        os.truncate(entry, 100)
    for steps, warns in ((2, True), (3, False)):
        status, output = finish(start(tmp_path, f"run.steps={steps}"))
        assert (status, "Error reading persistent compilation cache" in output) == (0, warns), output
    status, output = finish(start(tmp_path, "run.steps=4", environment={"JAX_COMPILATION_CACHE_DIR": "/dev/null/x"}))
    assert (status, "compilation cache" in output) == (0, True), output


@pytest.mark.slow
def test_the_kill_benchmark_passes(tmp_path):
    status, output = finish(start_python(ROOT / "benchmarks/kills.py", "--kills=3", cwd=tmp_path))
    assert (status, "equals the uninterrupted run" in output) == (0, True), output
