"""A run that fails, diverges or is extended keeps its work, and says what it needs."""

import json
import shutil

import numpy as np
import pytest

from tests.common import ONES, SGD, finish, make, start_python
from tests.models.recording import write_recorded
from tests.train.runs import SMALL, flags, logged, outcome, start
from zerojax import Manifest, checkpoint_steps, load_config
from zerojax.export.__main__ import main as export
from zerojax.tasks import resolve_task
from zerojax.train.rate_jumps import warn_of_rate_jump

# The trainer, on which the `count`th batch of a `stream` cannot be read.
FAILING = """
import sys
from tests.train.test_keeping_work import failing
from zerojax.train import cli, evaluation, loop

stream, count, *arguments = sys.argv[1:]
module = loop if stream == "batches" else evaluation
setattr(module, stream, failing(getattr(module, stream), int(count)))
sys.exit(cli.main(arguments))
"""


def failing(make_stream, count):
    seen = []

    def stream(*arguments, **options):
        for batch in make_stream(*arguments, **options):
            seen.append(None)
            if len(seen) == count:
                raise OSError("tokens.bin has shrunk")
            yield batch

    return stream


@pytest.mark.slow
def test_a_batch_that_cannot_be_read_saves_the_run_and_its_checkpoint_exports_alone(train, tmp_path, monkeypatch):
    from zerojax.train import loop

    monkeypatch.setattr(loop, "batches", failing(loop.batches, 4))
    status, output = train("checkpoint.dir=elsewhere")
    assert (status, checkpoint_steps(tmp_path / "elsewhere"), len(logged(tmp_path / "run"))) == (1, [3], 3)
    assert "saved step 3 before stopping" in output
    assert output.endswith("error: tokens.bin has shrunk\n")

    assert export(["run", "first"]) == 0
    shutil.rmtree(tmp_path / "run")
    assert export(["elsewhere", "second"]) == export(["elsewhere/3", "third"]) == 0
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert len({(tmp_path / out / name).read_bytes() for out in ("first", "second", "third")}) == 1


@pytest.mark.slow
def test_a_run_that_failed_in_an_evaluation_resumes_into_the_straight_run(train, tmp_path, monkeypatch):
    from zerojax.train import evaluation

    settings = ["run.steps=6", "eval.every=2", "eval.max_rows=4"]
    assert train(*settings, "run.dir=straight")[0] == 0
    monkeypatch.setattr(evaluation, "one_pass", failing(evaluation.one_pass, 2))
    assert (train(*settings)[0], checkpoint_steps(tmp_path / "run/checkpoints")) == (1, [2])
    assert train(*settings)[0] == 0
    assert outcome(tmp_path / "run") == outcome(tmp_path / "straight")
    assert (tmp_path / "run/eval.jsonl").read_text() == (tmp_path / "straight/eval.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("stream", "count", "step"), [("batches", 4, 3), ("one_pass", 2, 5)])
def test_when_one_host_cannot_read_both_save_and_end(tmp_path, stream, count, step):
    settings = [*SMALL, "run.dir=run", "eval.every=5", "eval.max_rows=4"]
    pair = [
        start_python("-c", FAILING, stream, count * rank, *settings, *own, cwd=tmp_path)
        for rank, own in enumerate(flags())
    ]
    for status, output in map(finish, pair):
        assert (status, "tokens.bin has shrunk" in output, "Traceback" in output) == (1, True, False), output
    assert checkpoint_steps(tmp_path / "run/checkpoints") == [step]


@pytest.mark.slow
def test_hosts_that_do_not_share_the_checkpoint_folder_stop_before_training(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    pair = [start(tmp_path / str(rank), "run.dir=run", *own) for rank, own in enumerate(flags())]
    for status, output in map(finish, pair):
        assert (status, "one folder that all hosts share" in output, "ZeRO stage" in output) == (1, True, False), output


@pytest.mark.slow
def test_a_diverged_run_names_its_way_back_and_can_take_it(train, tmp_path):
    # The rate is 0 at first, and the weights overflow in update 10, just before they are saved.
    ruin = ["optimizer.lr=1e30", "schedule.delay_steps=8", "schedule.delay_scale=0", "optimizer.max_skipped_steps=22"]
    settings, run = ["checkpoint.every=5", "checkpoint.keep=1", "run.steps=40"], tmp_path / "run"
    status, output = train(*settings, *ruin)
    assert [record["skipped"] for record in logged(run)] == [False] * 10 + [True] * 22
    assert (status, checkpoint_steps(run / "checkpoints")) == (1, [5, 10, 30])
    assert "is step 5 in run/checkpoints; add run.resume_from=5 to go back to it" in output
    assert "choose one of 30, 10, 5" in train(*settings, "run.resume_from=7")[1]

    status, output = train(*settings, "run.resume_from=5", "run.steps=12")
    assert (status, checkpoint_steps(run / "checkpoints")) == (0, [12]), output
    assert [record["skipped"] for record in logged(run)] == [False] * 12
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"10", "12", "30"}
    assert len(logged(run / "abandoned-1")) == 32
    assert "resuming from step 12" in train(*settings, "run.resume_from=5", "run.steps=13")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run.dir=taken"], "cannot write checkpoints in"),
        (["run.export=taken/checkpoints/out"], "cannot write to run.export taken/checkpoints/out"),
        (["run.export=out", "checkpoint.dir=out/checkpoints"], "is not empty"),
        (["run.export=run/checkpoints"], "which the run writes"),
        (["run.export=gs://bucket/out"], "must be a local folder"),
        (["run.resume_from=3"], "has no checkpoint of that step"),
    ],
)
def test_a_folder_that_cannot_serve_is_found_before_anything_compiles(
    train, tmp_path, compilations, arguments, message
):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/checkpoints").touch()
    status, output = train(*arguments)
    assert (status, message in output, compilations) == (1, True, []), output


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        (100, ["run.steps=200"], "jumps from 0.000247 to 0.5 at step 101, 2,0"),
        (50, ["optimizer.lr=0.1"], "jumps from 0.516 to 0.05 at step 51 (optimizer.lr 1.0 -> 0.1)"),
        (100, ["run.steps=200", "schedule.total_steps=100"], None),
        (10, ["run.steps=200"], None),
    ],
)
def test_a_jump_of_the_learning_rate_is_pointed_out(caplog, step, changes, message):
    def settings(*more):
        first = ["optimizer.lr=1", "schedule.name=cosine", "schedule.final_scale=0", "run.steps=100"]
        return json.loads(load_config(*first, *more).model_dump_json())

    warn_of_rate_jump(Manifest.model_construct(step=step, config=settings()), settings(*changes))
    assert message in caplog.text if message else not caplog.text


def test_a_pretrained_models_run_goes_back_past_a_damaged_checkpoint(tmp_path):
    engine = make({"w": np.ones(2, np.float32)}, lambda model, x, key: model["w"].sum() * x.mean(), SGD, devices=1)
    for _ in range(2):
        engine.step(ONES)
        engine.save(tmp_path / "checkpoints")
    engine.wait()
    (tmp_path / "checkpoints/2/manifest.json").write_text("{")
    settings = [
        f"model.pretrained={write_recorded(tmp_path / 'in', 'yarn')}",
        "data.tokenizer=bytes",
        "sample.tokens=0",
    ]
    config = load_config(*settings, f"run.dir={tmp_path}", "run.resume_from=1", "data.sequence_length=8")
    assert resolve_task(config, for_training=True)[0].model.pretrained
