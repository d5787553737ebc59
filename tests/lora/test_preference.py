"""DPO from the command line, against TRL's recorded steps."""

import json

import numpy as np
import pytest

from tests.data.opening import dataset, everything, json_lines
from tests.lora.recording import BETA, FORMS, RATE, RECORDED, RUNS, STEPS, write_model
from tests.train.runs import logged, outcome
from zerojax import ConfigError
from zerojax.export import export
from zerojax.train import train as run

QUIET = ["eval.every=0", "sample.tokens=0", "report.tensorboard=false", "data.sequence_length=44"]
SUMS = [{"prompt": f"{a}+{b}=", "chosen": str(a + b), "rejected": "no"} for a in range(8) for b in range(8)]
LAYOUTS = [
    ["mesh.tensor=2"],
    ["mesh.tensor=2", "mesh.context=2", "batch.microbatches=2"],
    ["pipeline.stages=2", "batch.microbatches=2", "mesh.tensor=2"],
    ["mesh.tensor=2", "zero.stage=1", "zero.offload_optimizer=true"],
]


@pytest.mark.sampled
@pytest.mark.parametrize(("form", "has_lora", "layout"), [(*each, x) for each, x in zip(RUNS, LAYOUTS, strict=True)])
def test_the_steps_are_those_of_trl(tmp_path, form, has_lora, layout):
    base, adapters = write_model(tmp_path)
    settings = {
        "model": {"pretrained": adapters if has_lora else base},
        "data": {"path": json_lines(tmp_path / "pairs.jsonl", *FORMS[form])},
        "optimizer": {"name": "sgd", "lr": RATE, "clip_norm": 0, "weight_decay": 0},
        "run": {"steps": STEPS, "dir": tmp_path / "run"},
    }
    run(settings, *QUIET, f"preference.beta={BETA}", "batch.size=4", "checkpoint.every=0", *layout)
    for name, theirs in json.loads(RECORDED.read_text())["runs"][form].items():
        ours = [step[name] for step in logged(tmp_path / "run")]
        np.testing.assert_allclose(ours[name == "accuracy" :], theirs[name == "accuracy" :], atol=1e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["null", "{rank: 2, also_train: norm/*}"])
def test_a_run_learns_evaluates_resumes_exactly_and_exports(train, tmp_path, lora):
    json_lines(tmp_path / "pairs.jsonl", *SUMS)
    settings = ["data.path=pairs.jsonl", f"model.lora={lora}", "model.dropout=0", "eval.every=3", "eval.fraction=0.1"]
    status, output = train(*settings, "run.steps=6", "run.dir=straight", "report.rows=1", "sample.tokens=2")
    assert status == 0, output
    assert "row 1, rejected" in output
    assert "⟦no" in output
    assert [train(*settings, f"run.steps={steps}")[0] for steps in (3, 6)] == [0, 0]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "straight")
    assert logged(tmp_path / "run")[0]["loss"] == pytest.approx(np.log(2))
    last = json.loads((tmp_path / "run/eval.jsonl").read_text().splitlines()[-1])
    assert last["margin"] > 0
    assert last["accuracy"] == 1
    assert len([*(tmp_path / "run/checkpoints").glob("frozen-*")]) == 1
    export("run", "out")
    assert (tmp_path / "out/config.json").exists()


def halves(tmp_path, record, *settings):
    (tmp_path / "template").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    path = json_lines(tmp_path / "pairs.jsonl", record)
    batch = everything(
        dataset(path, f"data.chat_template={tmp_path / 'template'}", "data.sequence_length=32", *settings).training
    )
    targets, mask = batch["targets"][0], batch["mask"][0]
    return [
        (bytes(x[: m.argmax()].tolist()).decode(), bytes(x[m & (x < 256)].tolist()).decode())
        for x, m in zip(targets, mask, strict=True)
    ]


def test_a_prompt_that_the_chats_repeat_is_read_once(tmp_path):
    chosen, rejected = ([{"role": "user", "content": "hi"}, {"role": "assistant", "content": x}] for x in ("yes", "no"))
    expected = halves(tmp_path, {"prompt": "hi", "chosen": chosen[1:], "rejected": rejected[1:]})
    assert [(prompt[-5:], answer) for prompt, answer in expected] == [("hi;a:", "yes;"), ("hi;a:", "no;")]
    for prompt in ("hi", chosen[:1], None):
        record = {"prompt": prompt, "chosen": chosen, "rejected": rejected, "messages": chosen, "score_chosen": 8.0}
        assert halves(tmp_path, record) == expected


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([SUMS[0], {"text": "plain"}], "1 records with 'chosen' and 'rejected', and 1 other documents"),
        ([SUMS[0] | {"chosen": [{"role": "assistant", "content": "0"}]}], "line 1: .* both be strings"),
        ([SUMS[0] | {"rejected": "long " * 20}], "line 1: this example, the longest, needs a row of 10"),
        ([SUMS[0] | {"completion": "another answer"}], "has no place for 'completion'"),
    ],
)
def test_unclear_pairs_are_refused(tmp_path, records, message):
    with pytest.raises(ConfigError, match=message):
        dataset(json_lines(tmp_path / "pairs.jsonl", *records), "data.sequence_length=32")


def test_settings_that_cannot_apply_are_refused(train, tmp_path):
    assert "preference.beta needs a data.path whose records" in train("preference.beta=0.3")[1]
    json_lines(tmp_path / "pairs.jsonl", *SUMS)
    assert "set pipeline.sequence_chunks to 1" in train("data.path=pairs.jsonl", "pipeline.sequence_chunks=2")[1]
