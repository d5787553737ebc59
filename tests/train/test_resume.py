import json
import os
import random
import signal
import time

import pytest
from safetensors.numpy import load_file

from tests.common import finish, start_python
from tests.train.runs import SMALL, lines, logged, outcome, start, wait_until
from zerojax import checkpoint_steps, load_config
from zerojax.export import export
from zerojax.train.metrics_log import MetricsLog
from zerojax.train.run_directory import RunDirectory

KILLS = int(os.environ.get("ZEROJAX_KILLS", "3"))
# The trainer, killed in its second save when the arrays are written and the manifest is not.
KILLED_IN_SECOND_SAVE = """
import os, signal, sys
from zerojax.checkpoint import directory
from zerojax.train.cli import main

def commit_once(*arguments, commit=directory.commit):
    directory.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    commit(*arguments)

directory.commit = commit_once
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_run_killed_at_random_moments_equals_the_straight_run(tmp_path):
    settings = [f"run.steps={30 * KILLS + 110}", "checkpoint.every=5", "checkpoint.keep=1"]
    status, output = finish(start(tmp_path, *settings, "run.dir=straight"))
    assert status == 0, output

    run, chance = tmp_path / "killed", random.Random(0)
    status, output = finish(
        start_python("-c", KILLED_IN_SECOND_SAVE, *SMALL, *settings, "run.dir=killed", cwd=tmp_path)
    )
    assert status == -signal.SIGKILL, output
    assert [marker.name for marker in run.glob("checkpoints/*.incomplete")] == ["10.incomplete"]
    assert (run / "checkpoints/10/weights/_METADATA").exists()
    assert checkpoint_steps(run / "checkpoints") == [5]

    for kill in range(KILLS):
        target, process = lines(run) + chance.randrange(1, 20), start(tmp_path, *settings, "run.dir=killed")
        wait_until(lambda target=target: lines(run) >= target, process)
        if kill % 2:
            wait_until(lambda: any(run.glob("checkpoints/*.incomplete")), process)
        time.sleep(chance.uniform(0, 0.01 if kill % 2 else 0.05))
        process.kill()
        assert finish(process)[0] == -signal.SIGKILL

    target, process = lines(run) + 1, start(tmp_path, *settings, "run.dir=killed")
    wait_until(lambda: lines(run) >= target, process)
    process.send_signal(signal.SIGINT)
    status, output = finish(process)
    assert (status, checkpoint_steps(run / "checkpoints")) == (0, [lines(run)]), output
    assert "stopped by a signal" in output

    status, output = finish(start(tmp_path, *settings, "run.dir=killed"))
    assert status == 0, output
    assert "resuming from step" in output
    assert outcome(run) == outcome(tmp_path / "straight")
    assert not any(run.glob("checkpoints/*.incomplete"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_finished_run_says_so_is_never_taken_over_and_can_be_extended(train, tmp_path):
    assert train("run.steps=3")[0] == 0
    before = contents(tmp_path)
    assert train("run.steps=3") == (0, "run is already finished, at step 3; raise run.steps to extend it\n")
    for other, named in [("model.heads=4", "model.heads 2 -> 4"), ("seed=1", "seed 0 -> 1")]:
        status, output = train("run.steps=9", other)
        assert (status, named in output) == (1, True)
    assert contents(tmp_path) == before

    status, output = train("run.steps=5", "zero.stage=1", "optimizer.rules=[{match: '*/mlp/*', lr_scale: 0}]")
    assert status == 0
    assert "differ from those of the checkpoint: optimizer.rules" in output
    assert "newly frozen, so the moments are dropped: layers/mlp/down/kernel" in output
    assert [record["step"] for record in logged(tmp_path / "run")] == [1, 2, 3, 4, 5]

    # Nor may this run's checkpoints be continued in the folder of another model's log.
    (tmp_path / "other").mkdir()
    (tmp_path / "other/metrics.jsonl").write_text('{"step": 7}\n')
    (tmp_path / "other/config.json").write_text(load_config(*SMALL, "model.width=64").model_dump_json())
    assert "model.width 64 -> 16" in train("run.dir=other", "checkpoint.dir=run/checkpoints")[1]

    (tmp_path / "run/checkpoints/5/state/_METADATA").unlink()
    status, output = train("run.steps=9")
    assert (status, "5/state/_METADATA is missing" in output) == (1, True)


@pytest.mark.slow
def test_a_run_that_diverges_logs_each_skip_and_its_log_is_kept_from_other_runs(train, tmp_path):
    status, output = train("optimizer.lr=1e30", "optimizer.max_skipped_steps=3")
    assert (status, "3 steps in a row were skipped" in output) == (1, True)
    assert [record["skipped"] for record in logged(tmp_path / "run")][-4:] == [False, True, True, True]
    status, output = train()
    assert (status, "optimizer.lr 1e+30 -> 0.02" in output) == (1, True)


def test_a_folder_in_use_or_of_unknown_origin_is_refused(train, tmp_path):
    other = load_config("run.dir=run", "checkpoint.dir=shared")
    with RunDirectory(other).claimed():
        for arguments in ([], ["run.dir=other", "checkpoint.dir=shared"]):
            status, output = train(*arguments)
            assert (status, f"in use by another trainer (process {os.getpid()}" in output) == (1, True)
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    assert "of unknown origin" in train()[1]
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "holds config.json of unknown origin" in train("run.dir=.")[1]


def test_rewinding_drops_later_lines_and_one_cut_short(tmp_path):
    log = MetricsLog(tmp_path / "metrics.jsonl")
    log.path.write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n{"step": 4}')
    assert log.last_step() == 3
    log.rewind(2)
    log.add({"step": 3, "loss": float("nan")})
    log.write()
    assert logged(tmp_path) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": None}]


@pytest.mark.slow
def test_a_finished_run_exports_from_a_host_that_has_only_its_checkpoints(train, tmp_path):
    settings = ["run.steps=2", "checkpoint.dir=shared", "ema.decay=1", "eval.every=2", "eval.max_rows=4"]
    assert train(*settings, "run.export=first")[0] == 0
    status, output = train(*settings, "run.dir=on-another-host", "run.export=second")
    assert (status, "already finished" in output) == (0, True), output
    first, second = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir() if file.name != "zerojax.json"}
        for name in ("first", "second")
    )
    assert first == second
    assert "model.safetensors" in first

    # With a decay of 1, the average stays at the first weights.
    before, after = map(json.loads, (tmp_path / "run/eval.jsonl").read_text().splitlines())
    assert after["ema_loss"] == pytest.approx(before["loss"]) != after["loss"]
    export("shared", "average", ema=True)
    norms = [load_file(f"{name}/model.safetensors")["model.norm.weight"] for name in ("average", "first")]
    assert [bool((norm == 1).all()) for norm in norms] == [True, False]
