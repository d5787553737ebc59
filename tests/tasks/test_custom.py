"""The trainer on a model, a loss and data as a user writes them."""

import dataclasses
import json

import grain
import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import zerojax
from tests.common import ROOT, assert_close, finish, normal, start_python
from tests.train.runs import flags, logged
from zerojax import ConfigError, DataError, Max, Sum, Task, best_step, checkpoint_steps, load_config, read_manifest
from zerojax.data.batches import batches
from zerojax.export import export
from zerojax.plan.__main__ import main as plan_command
from zerojax.tasks import resolve_task
from zerojax.train import train
from zerojax.train.cli import main

DATA, HELD_OUT = normal(0, x=(20, 3), y=20), normal(1, x=(11, 3), y=11)
CONFIG = {
    "optimizer": {"name": "sgd", "lr": 0.1, "clip_norm": 0},
    "schedule.name": "constant",
    "batch.size": 8,
    "run.dir": "run",
    "report.tensorboard": False,
}
EXAMPLE = ["--task", f"{ROOT}/examples/image_classifier.py:task", "classifier"]


def loss_fn(model, batch, key):
    errors = (batch["x"] @ model["w"] - batch["y"]) ** 2
    return errors.mean(), {"errors": {"worst": Max(errors.max()), "large": Sum((errors > 1).sum())}}


def regression(data=DATA, **options):
    return Task({"w": np.ones(3, np.float32)}, loss_fn, data, **options)


def evaluations(folder):
    return [json.loads(line) for line in (folder / "eval.jsonl").read_text().splitlines()]


def rows_of(task, *settings, steps, first_row=0, local_rows=np.arange(4)):  # noqa: B008
    config = load_config(*settings)
    source = task.open_data(config).training
    stream = batches(source, rows=4, seed=config.seed, first_row=first_row, local_rows=local_rows)
    return np.concatenate([next(stream) for _ in range(steps)])


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zerojax.train.curves.LossPlot.draw", lambda _: None)


def test_a_stopped_and_resumed_run_is_a_plain_loop_and_evaluates_each_record_once(tmp_path, capsys):
    lines = []

    def augment(record, rng):
        return record | {"y": record["y"] + np.float32(rng.normal())}

    task = regression(eval_data=HELD_OUT, augment=augment, on_finish=lambda _: "a\x1b[2Jb\r\x9b")
    train(CONFIG, "run.steps=2", task=task, loggers=[lambda step, values: lines.append((step, values))])
    engine = train(CONFIG, "run.epochs=1.9", "run.export=out", task=task)  # 38 rows, in five steps

    stream = batches(task.open_data(load_config()).training, rows=8, seed=0, first_row=0, local_rows=np.arange(8))
    w, losses = np.ones(3), []
    for batch in (next(stream) for _ in range(5)):
        errors = batch["x"] @ w - batch["y"]
        w, losses = w - 0.1 * 2 * errors @ batch["x"] / 8, [*losses, np.mean(errors**2)]
    np.testing.assert_allclose([record["loss"] for record in logged(tmp_path / "run")], losses, rtol=1e-5)
    assert_close(engine.params, {"w": w})
    assert_close(safetensors.numpy.load_file("out/model.safetensors"), {"w": w})
    errors = (HELD_OUT["x"] @ w - HELD_OUT["y"]) ** 2
    expected = {"loss": errors.mean(), "errors/worst": errors.max(), "errors/large": sum(errors > 1), "count": 11}
    assert evaluations(tmp_path / "run")[-1] == pytest.approx({"step": 5, **expected}, rel=1e-5)
    assert [(step, "eval/loss" in values) for step, values in lines] == [(0, True), (1, False), (2, False), (2, True)]
    assert lines[1][1]["train/loss"] == pytest.approx(losses[0])
    assert lines[1][1]["train/rows_per_second"] > 0
    assert "sample:\na\ufffd[2Jb\ufffd\ufffd\n" in capsys.readouterr().out
    assert main(["run.dir=run"]) == 1
    assert "task custom -> language" in capsys.readouterr().err


def test_the_best_checkpoint_is_kept_across_a_resume_and_exported(tmp_path):
    """The weight goes from 0 towards 1 by a tenth of the way each step, and is nearest to the held-out 0.27 at 3."""
    data, held_out = ({"x": np.ones((8, 1)), "y": np.full(8, y)} for y in (1.0, 0.27))
    task = Task({"w": np.zeros(1, np.float32)}, loss_fn, data, eval_data=held_out)
    config = [CONFIG, "optimizer.lr=0.05", "eval.every=1", "checkpoint.every=2", "checkpoint.keep=2"]
    train(*config, "run.steps=5", task=task)
    assert checkpoint_steps("run/checkpoints") == [3, 4, 5]
    train(*config, "run.steps=10", "run.export=out", "run.export_best=true", task=task)
    assert (checkpoint_steps("run/checkpoints"), best_step("run/checkpoints")) == ([3, 8, 10], 3)
    assert export("run", "again", best=True) == 3
    for folder in ("out", "again"):
        assert safetensors.numpy.load_file(f"{folder}/model.safetensors")["w"] == pytest.approx(1 - 0.9**3)


def test_an_interim_checkpoint_displaces_no_other_and_goes_once_it_is_not_the_best():
    engine = zerojax.initialize({"w": np.ones(3, np.float32)}, loss_fn, CONFIG, devices=jax.devices()[:1])
    kept = []
    for options in [{}, {"best": True, "interim": True}, {"best": True, "interim": True}, {}, {"best": True}]:
        engine.step(jax.tree.map(lambda leaf: leaf[:8], DATA))
        engine.save("saved", keep=1, **options)
        engine.wait()
        kept.append(checkpoint_steps("saved"))
    assert kept == [[1], [1, 2], [1, 3], [3, 4], [5]]


@pytest.mark.parametrize("seed", range(6))
def test_each_epoch_has_every_group_once_whatever_the_hosts_and_the_resume(seed):
    random = np.random.default_rng(seed)
    group, size = int(random.choice([1, 2])), 4 * int(random.integers(3, 9))
    source = [np.arange(size), list(range(size)), grain.MapDataset.range(size)][seed % 3]
    task, settings = regression(source, read_threads=1 + seed % 2), [f"seed={seed}", f"batch.group={group}"]
    first, second = rows_of(task, *settings, steps=size // 2).reshape(2, size)
    assert sorted(first) == sorted(second) == list(range(size)) != list(first) != list(second)
    assert (np.diff(first.reshape(-1, group)) == 1).all()
    assert list(rows_of(task, *settings, steps=2, first_row=4, local_rows=np.array([2, 3]))) == [*first[[6, 7, 10, 11]]]
    data = task.open_data(load_config(*settings, "eval.fraction=0.25"))
    held_out = data.held_out.read(np.arange(data.held_out.size))
    assert {*rows_of(task, *settings, "eval.fraction=0.25", steps=size // 2)} == set(range(size)) - set(held_out)
    assert 0 < len(held_out) <= size // 4


def test_grain_draws_anew_in_each_epoch_and_an_endless_source_keeps_its_order():
    noisy = grain.MapDataset.range(4).random_map(lambda _, rng: rng.random(), seed=0)
    assert len(set(rows_of(regression(noisy), steps=3))) == 12
    endless = grain.MapDataset.range(5).shuffle(7).repeat()
    assert list(rows_of(regression(endless), steps=3)) == list(endless[:12])


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (regression(iter([1])), [], "cannot be read by index"),
        (regression([]), [], "data is empty"),
        (regression({"x": np.ones(3), "y": np.ones(4)}), [], "as many rows each"),
        (regression([{"x": 1, "name": "a"}]), [], "'name' in record 0 of the task's data is a str"),
        (regression([[1, 2], [3]]), [], r"record 1 .* has .*\(1,\).* same shapes"),
        (regression(grain.MapDataset.range(4).filter(bool)), [], "record 0 .* is None"),
        (regression(), ["batch.size=24", "batch.group=3"], "20 records .* not whole groups"),
        (regression(), ["eval.every=5"], "nothing to evaluate on"),
        (regression(), ["model.width=64"], "only the built-in task reads model.width"),
        (regression(), ["task.a=1"], "only a function"),
        (regression(grain.MapDataset.range(4).repeat()), ["run.epochs=1"], "endless"),
        (lambda width=1: None, ["task.widht=1"], "did you mean 'task.width'"),
        (lambda width=1: None, ["task.width=wide"], "task.width.* got 'wide'"),
        (lambda path: None, [], "needs the setting task.path"),
        (lambda: None, [], "should be a zerojax.Task"),
        (None, ["task.width=1"], "--task"),
        (None, ["task=os:getcwd"], "never names code"),
        ("no_such_module:task", [], "there is no module 'no_such_module'"),
        ("json:lods", [], "did you mean 'loads'"),
        ("json", [], "should be module:name"),
    ],
)
def test_a_faulty_task_is_refused_before_a_model_is_built(monkeypatch, task, settings, message):
    monkeypatch.setattr("zerojax.train.loop.initialize", None)
    with pytest.raises((ConfigError, DataError), match=message):
        train(CONFIG, *settings, task=task)


def test_settings_get_their_types_and_are_recorded_with_their_defaults():
    @dataclasses.dataclass
    class Sizes:
        width: int = 1

    got = {}

    def task(config, sizes: Sizes, name="a", dropout=0, limit=None, depth=2, activation=jax.nn.relu):
        got.update(seed=config.seed, sizes=sizes, name=name, dropout=dropout, limit=limit)
        return regression()

    settings = ["seed=3", "task.sizes.width=8", "task.name=007", "task.dropout=0.5", "task.limit=10"]
    config, _ = resolve_task(load_config(*settings), task)
    assert got == {"seed": 3, "sizes": Sizes(8), "name": "007", "dropout": 0.5, "limit": 10}
    assert config.task == {"sizes": {"width": 8}, "name": "007", "dropout": 0.5, "limit": 10, "depth": 2}


@pytest.mark.slow
def test_a_task_is_planned(capsys):
    assert plan_command([*EXAMPLE, "task.depth=1", "--target", "h100-8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == (16 * 16 + 16) + (9 * 16 * 16 + 32) + (16 * 4 + 4)


@pytest.mark.slow
def test_a_tasks_optimizer_is_unclipped_unless_its_run_began_with_clipping(tmp_path):
    task, config = regression(optimizer=optax.sgd(0.1)), {"batch.size": 8, "report.tensorboard": False}
    straight = train(config, "run.dir=straight", "run.steps=2", "optimizer.clip_norm=1", task=task)
    train(config, "run.dir=resumed", "run.steps=1", "optimizer.clip_norm=1", task=task)
    assert_close(train(config, "run.dir=resumed", "run.steps=2", task=task).params, straight.params, 0)
    new = train(config, "run.dir=new", "run.steps=1", task=task)
    norm = logged(tmp_path / "new")[0]["grad_norm"]
    assert norm > 2
    assert np.linalg.norm(new.params["w"] - 1) == pytest.approx(0.1 * norm, rel=1e-4)
    assert json.loads((tmp_path / "new/config.json").read_text())["optimizer"]["clip_norm"] == 0


@pytest.mark.slow
def test_the_built_in_task_takes_another_optimizer_and_still_exports(tmp_path):
    def task(config):
        return dataclasses.replace(zerojax.tasks.language_task(config), optimizer=optax.sgd(0.0))

    small = {"model": {"layers": 1, "width": 16}, "run": {"steps": 2, "export": "out"}, "eval.max_rows": 4}
    train(small, "sample.tokens=0", task=task)
    first, last = evaluations(tmp_path / "runs/tiny")
    assert first["loss"] == last["loss"]
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_size"] == 16


@pytest.mark.slow
@pytest.mark.long
def test_the_image_classifier_gives_the_same_run_on_two_processes(tmp_path):
    def start(*arguments, devices):
        return start_python("-m", "zerojax.train", *EXAMPLE, *arguments, cwd=tmp_path, devices=devices)

    def on_two(epochs):
        pair = [start(*short, f"run.epochs={epochs}", "run.dir=two", *own, devices=2) for own in flags()]
        for status, output in list(map(finish, pair)):
            assert status == 0, output

    short = ["task.images=128", "eval.every=4", "schedule.total_steps=8", "zero.min_shard_size=0"]
    on_two(1)
    on_two(2)
    assert finish(start(*short, "run.epochs=2", "run.dir=one", devices=1))[0] == 0
    for read in (logged, evaluations):
        one, two = ([record["loss"] for record in read(tmp_path / name)] for name in ("one", "two"))
        np.testing.assert_allclose(two, one, rtol=1e-4)
    assert [record["count"] for record in evaluations(tmp_path / "two")] == [101] * 3
    assert read_manifest(tmp_path / "two/checkpoints").rows_seen == 256


@pytest.mark.slow
def test_weights_and_biases_gets_a_resumed_run_as_one(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    for steps in (2, 3):
        task = regression(eval_data=HELD_OUT)
        train(CONFIG, f"run.steps={steps}", "report.wandb={project: trial, offline: true}", task=task)
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    written = b"".join(file.read_bytes() for file in files)
    assert all(name in written for name in (b"trial", b"train/errors/worst", b"eval/loss"))
    assert all(repr(record["loss"]).encode() in written for record in logged(tmp_path / "run"))
