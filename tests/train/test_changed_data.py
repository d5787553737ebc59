"""A run that meets other data, and an export that meets another run."""

import json
import shutil

import numpy as np
import pytest

from tests.data.opening import json_lines
from tests.train.runs import logged
from zerojax import ConfigError, Task, best_step, checkpoint_steps, load_config, read_manifest
from zerojax.export import export
from zerojax.export.target import check_target
from zerojax.runtime.hosts import Hosts
from zerojax.tasks import resolve_task
from zerojax.tasks.sources import RecordIdentity, Records
from zerojax.train import train as train_task
from zerojax.train.data_changes import Earlier, check_evaluation, check_finished, open_data

CONFIG = {"optimizer.name": "sgd", "batch.size": 8, "run.dir": "run", "report.tensorboard": False}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zerojax.train.curves.LossPlot.draw", lambda _: None)


def loss_fn(model, x, key):
    return ((x - model["w"]) ** 2).mean(), {"total": x.sum()}


def run(records, *settings, **options):
    task = Task({"w": np.zeros(1, np.float32)}, loss_fn, np.float32(records)[:, None], **options)
    return train_task(CONFIG, *settings, task=task)


def test_new_data_is_refused_or_gets_a_whole_pass_and_the_old_best_stays(tmp_path):
    settings = ["run.epochs=1", "checkpoint.keep=2", "checkpoint.every=1"]
    run(range(16), *settings, eval_data=np.ones((8, 1), np.float32))
    best, new = best_step("run/checkpoints"), {"eval_data": np.zeros((8, 1), np.float32)}
    with pytest.raises(ConfigError, match=r"16 and 40 records.*run.allow_new_data"):
        run(range(100, 140), *settings, **new)
    with pytest.raises(ConfigError, match="no steps left"):
        run(range(100, 140), "run.steps=2", "run.allow_new_data=true", **new)
    run(range(100, 140), "run.steps=4", "run.allow_new_data=true", **new)
    run(range(100, 140), *settings, **new)
    totals = [record["total"] for record in logged(tmp_path / "run")]
    assert (len(totals), sum(totals[2:])) == (7, sum(range(100, 140)))
    assert best in checkpoint_steps("run/checkpoints") and best_step("run/checkpoints") > 2


@pytest.mark.parametrize("every", [0, 1])
def test_a_finished_run_notices_one_changed_record(every):
    records, settings = np.arange(100), ["run.steps=1", f"checkpoint.every={every}"]
    run(records, *settings)
    assert run(records, *settings) is None
    records[1] = 0
    with pytest.raises(ConfigError, match="holds a run on other data"):
        run(records, *settings)


def test_an_export_is_replaced_only_by_its_own_run(tmp_path):
    run(range(8), "run.steps=1", "run.export=out")
    shutil.copytree("run", "copy")
    run(range(8), "run.steps=2", "run.export=out")
    run(range(8), "run.steps=2", "run.dir=copy", "optimizer.lr=0.5")
    with pytest.raises(ConfigError, match="the export of another run"):
        export("copy", "out")
    (tmp_path / "run").rename("moved")
    assert export("moved", "out", step=1) == 1
    with pytest.raises(ConfigError, match="the export of another run"):
        run(range(8), "run.steps=2", "run.dir=moved", "checkpoint.dir=fresh", "run.export=out")

    # An export that records no lineage is of a run that began in that folder with format version 1.
    origin = json.loads((tmp_path / "out/zerojax.json").read_text())
    (tmp_path / "out/zerojax.json").write_text(json.dumps({"run": origin["run"], "step": 1}))
    check_target(tmp_path / "moved", (("folder-0", 1), ("a", 2)), tmp_path / "out")
    with pytest.raises(ConfigError, match="the export of another run"):
        export("moved", "out")


def test_a_finished_run_is_not_exported_as_that_of_other_settings():
    run(range(8), "run.steps=1")
    with pytest.raises(ConfigError, match=r"finished at step 1 with other settings \(optimizer.lr"):
        run(range(8), "run.steps=1", "optimizer.lr=0.5", "run.export=out")
    assert run(range(8), "run.steps=1", "run.export=out") is None


@pytest.mark.parametrize(
    ("settings", "sign"),
    [(["run.steps=2"], "a weight is huge"), (["run.steps=3"], "its last step was skipped")],
)
def test_a_run_that_has_diverged_leaves_its_export_alone(tmp_path, settings, sign):
    common = ["run.export=out", "checkpoint.keep=1", "schedule.name=constant", "optimizer.clip_norm=0"]
    run(range(8), *common, "run.steps=1")
    before = (tmp_path / "out/model.safetensors").read_bytes()
    for _ in range(2):
        with pytest.raises(ConfigError, match=sign):
            run(range(8), *common, *settings, "optimizer.lr=1e30")
    with pytest.raises(ConfigError, match="has diverged"):
        export("run", "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == before
    assert export("run", "anyway", step=max(checkpoint_steps("run/checkpoints"))) > 1


def test_large_weights_that_work_are_exported():
    run([5000] * 8, "run.steps=1", "optimizer.lr=0.5", "optimizer.clip_norm=0", "run.export=out")
    assert read_manifest("run/checkpoints").has_blown_up


def test_one_changed_held_out_record_spares_the_best():
    held_out, settings = np.ones((100, 1), np.float32), ["checkpoint.keep=1", "eval.every=1"]
    held_out[1] = 1000
    run(range(8), *settings, "run.steps=1", eval_data=held_out)
    held_out[1] = 1
    run(range(8), *settings, "run.steps=3", eval_data=held_out)
    assert checkpoint_steps("run/checkpoints") == [1, 3]


def test_one_changed_record_of_a_source_on_disk_is_noticed(tmp_path, monkeypatch):
    records = np.lib.format.open_memmap(tmp_path / "records.npy", "w+", np.int32, (1000, 2))
    saved = RecordIdentity(Records(records, "data")).record()
    with monkeypatch.context() as patch:
        patch.setattr("zerojax.tasks.sources._FURTHER_SECONDS", 0)
        assert RecordIdentity(Records(records, "data")).change_since(saved) is None
    records[2] = 1
    assert "the records or their order differ" in RecordIdentity(Records(records, "data")).change_since(saved)


class Text:
    """Opens `a.jsonl` as the trainer would, for a run whose first start had these settings."""

    def __init__(self, folder, *settings, has_split=True):
        self.file, self.earlier = folder / "a.jsonl", None
        self.write(200)
        config, _, first = self.open(*settings)
        extra = first.record() if has_split else first.data.identity.record()
        self.earlier = Earlier(5, 40, config.model_dump(mode="json"), json.loads(json.dumps(extra)))

    def write(self, count):
        json_lines(self.file, *({"text": f"document {n:7}"} for n in range(count)))

    def resolve(self, *settings):
        return resolve_task(load_config("data.path=a.jsonl", "data.sequence_length=16", *settings))

    def open(self, *settings):
        config, task = self.resolve(*settings)
        opened = open_data(config, task, self.earlier, Hosts((0,)))
        check_evaluation(config, task, opened.data)
        return config, task, opened


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ([], ["data.sequence_length=8"], "data.sequence_length 16 -> 8"),
        ([], ["eval.fraction=0.2"], "set eval.fraction=0.02 eval.max_rows=512"),
        (["eval.every=0"], [], "set eval.every=0"),
    ],
)
def test_settings_that_would_change_the_rows_are_refused(tmp_path, before, after, message):
    with pytest.raises(ConfigError, match=message):
        Text(tmp_path, *before).open(*after)


def test_a_run_that_records_no_split_keeps_its_evenly_spaced_rows(tmp_path):
    text = Text(tmp_path, has_split=False)
    held_out = text.open()[2].data.held_out.read(np.arange(4))["tokens"]
    assert [int(bytes(row[8:].tolist())) for row in held_out] == [49, 99, 149, 199]
    assert text.open("eval.every=0")[2].data.training.size == 196
    text.write(300)
    with pytest.raises(ConfigError, match="held out rows by their positions"):
        text.open("run.allow_new_data=true")
    opened = text.open("run.allow_new_data=true", "eval.every=0")[2]
    assert (opened.start, opened.data.training.size) == (40, 300)


def test_a_finished_run_needs_no_data_and_takes_no_other(tmp_path):
    text = Text(tmp_path)
    text.file.unlink()
    check_finished(*text.resolve(), text.earlier, None, Hosts((0,)))
    with pytest.raises(ConfigError, match=r"b\.jsonl"):
        check_finished(*text.resolve("data.path=b.jsonl"), text.earlier, None, Hosts((0,)))
    text.write(201)
    with pytest.raises(ConfigError, match=r"a\.jsonl differs"):
        check_finished(*text.resolve(), text.earlier, None, Hosts((0,)))


@pytest.mark.slow
def test_grown_text_is_evaluated_on_the_same_documents(train, tmp_path):
    text, settings = Text(tmp_path), ["data.path=a.jsonl", "eval.every=1", "eval.fraction=0.1", "checkpoint.keep=1"]
    assert train(*settings, "run.steps=2")[0] == 0
    before = read_manifest("run/checkpoints").held_out["data"]
    text.write(300)
    status, output = train(*settings, "run.steps=3", "run.allow_new_data=true")
    assert (status, "starting a new pass" in output) == (0, True), output
    assert read_manifest("run/checkpoints").held_out["data"] == before
    assert len({json.loads(line)["count"] for line in (tmp_path / "run/eval.jsonl").read_text().splitlines()}) == 1
