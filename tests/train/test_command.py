import json
import math
import re
import shlex
import sys

import jax
import pytest

from tests.common import ROOT, finish, start_python
from tests.train.runs import logged
from zerojax import load_config
from zerojax.train.cli import main
from zerojax.train.progress import Progress
from zerojax.train.settings import as_started, trainer_config

SMALL = [
    "model.layers=1",
    "model.width=32",
    "data.sequence_length=32",
    "optimizer.lr=0.02",
    "zero.min_shard_size=0",
    "sample.tokens=0",
]
QUIET = ["eval.every=0", "sample.tokens=0"]


@pytest.mark.slow
def test_the_command_learns_real_text_and_gives_the_same_losses_on_any_device_count(tmp_path):
    for devices in (1, 4):
        command = [
            "-m",
            "zerojax.train",
            ROOT / "configs/tiny.yaml",
            *SMALL,
            "run.steps=60",
            f"run.dir={devices}",
        ]
        status, output = finish(start_python(*command, cwd=tmp_path, devices=devices))
        assert status == 0, output
    assert "data 4 (cpu), ZeRO stage 3" in output
    assert "step 60/60" in output
    assert "\x1b" not in output
    one, four = logged(tmp_path / "1"), logged(tmp_path / "4")
    assert [record["step"] for record in four] == list(range(1, 61))
    assert {"loss", "grad_norm", "lr", "tokens_per_second"} <= four[0].keys()
    assert one[0]["loss"] == pytest.approx(math.log(256), abs=0.1)
    assert one[-1]["loss"] < one[0]["loss"] / 2
    assert [r["loss"] for r in four[:20]] == pytest.approx([r["loss"] for r in one[:20]], rel=1e-4)
    layout = json.loads((tmp_path / "4/layout.json").read_text())
    assert (layout["mesh"], layout["ticks"]) == ({"replica": 1, "pipeline": 1, "data": 4}, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data", "ticks"), [("pipeline", 2, 14), ("sequence-pipeline", 1, 21)])
def test_the_pipeline_examples_run(tmp_path, monkeypatch, name, data, ticks):
    devices = jax.devices()[: 4 * data]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    assert (
        main([str(ROOT / f"configs/{name}.yaml"), "model.width=16", "run.steps=2", *QUIET, f"run.dir={tmp_path}"]) == 0
    )
    layout = json.loads((tmp_path / "layout.json").read_text())
    assert (layout["mesh"], layout["ticks"]) == ({"replica": 1, "pipeline": 4, "data": data}, ticks)
    assert logged(tmp_path)[1]["loss"] == pytest.approx(math.log(256), abs=0.1)


def test_without_a_file_the_tiny_config_applies_and_its_trainer_sections_are_the_defaults():
    tiny, default = load_config(ROOT / "configs/tiny.yaml").model_dump(), load_config().model_dump()
    assert trainer_config([]).model_dump() == tiny
    assert all(tiny[section] == default[section] for section in ("model", "data", "run", "checkpoint"))


def test_a_pretrained_model_gets_the_tiny_configs_optimizer_only_if_that_is_named():
    config, default = trainer_config(["model.pretrained=base"]), load_config()
    assert (config.optimizer, config.schedule) == (default.optimizer, default.schedule)
    assert trainer_config(["tiny", "model.pretrained=base"]).optimizer.lr == 3e-3


def test_a_pretrained_run_that_began_with_the_tiny_configs_optimizer_keeps_it():
    earlier = trainer_config(["tiny", "model.pretrained=base"]).model_dump(mode="json")

    def resumed(*settings):
        return as_started(trainer_config(["model.pretrained=base", *settings]), earlier, has_own_optimizer=False)

    assert resumed().model_dump(mode="json") == earlier
    assert resumed("optimizer.lr=3e-4").optimizer.lr == 3e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.yaml"], "config file nowhere.yaml does not exist"),
        (["lama3-8b"], " llama3-8b, "),
        (["optimizer.lrr=1"], "did you mean 'optimizer.lr'"),
        (["graph_harvesting=false"], "graph_harvesting"),
        (["data.path=nowhere.txt"], "cannot read data.path nowhere.txt"),
        (["batch.size=30"], "try 24 or 32"),
        (["optimizer.rules=[{match: mlp, lr_scale: 0}]"], "'mlp' matches no parameter"),
        (["run.dir=/dev/null/run"], "cannot make run.dir"),
        (["pipeline.sequence_chunks=3"], "length 128 does not divide into pipeline.sequence_chunks 3"),
        (["model.pretrained=./nowhere"], "./nowhere is not a folder"),
        (["run.export=out", "checkpoint.every=0"], "run.export reads the last checkpoint"),
        (["run.export=/"], "is not empty"),
        (["run.dir=gs://bucket/run"], "put a gs:// bucket in checkpoint.dir"),
    ],
)
def test_bad_input_gives_a_message_and_no_traceback(tmp_path, monkeypatch, capsys, compilations, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert not compilations


def test_help_shows_the_usage(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "key=value" in capsys.readouterr().out


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with Progress(1, 122, 1000, "tokens") as progress:
        for step in (1, 2):
            progress.show({"step": step, "loss": 2.5, "tokens_per_second": 2000})
    assert "loss 2.5000  2,000 tokens/s  0:01:00 left" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.long
def test_the_documented_command_tunes_gpt2_on_a_mixture_and_exports_its_best_step(tmp_path):
    (command,) = re.findall(r"(?m)^python (.*gpt2\.yaml.*)$", (ROOT / "docs/models.md").read_text("utf-8"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    status, output = finish(start_python(*shlex.split(command), cwd=tmp_path, environment={"XLA_FLAGS": ""}), 600)
    assert status == 0, output
    lines = map(json.loads, (tmp_path / "runs/gpt2/eval.jsonl").read_text().splitlines())
    losses = {line["step"]: line["loss"] for line in lines}
    exported = json.loads((tmp_path / "runs/gpt2/export/zerojax.json").read_text())["step"]
    assert losses[exported] == min(losses.values()) < losses[0] / 2
