"""The trainer, `plan` and `export` on translated models."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy

from tests.common import assert_close, finish, make, start_python
from tests.data.opening import json_lines
from tests.models.test_transformers import our_logits
from tests.pytorch.test_families import FAMILIES, SIZES, their_logits, their_model
from tests.pytorch.test_modules import loss_fn, modules
from tests.train.runs import flags, logged
from zerojax import Task
from zerojax.export import export
from zerojax.models import from_torch, language_model_loss, load_pretrained, save_pretrained
from zerojax.models.weight_files import StoredTensor
from zerojax.plan.__main__ import plan_training
from zerojax.train import train
from zerojax.train.settings import trainer_config

pytestmark = pytest.mark.hub

QUIET = ["eval.every=0", "sample.tokens=0", "report.tensorboard=false"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("zerojax.train.curves.LossPlot.draw", lambda _: None)


def test_a_task_with_batch_statistics_and_dropout_resumes_exactly_and_is_exported(tmp_path):
    import torch

    module, x = modules()["convolutional"]
    module.append(torch.nn.Dropout(0.2))
    task, settings = Task(from_torch(module), loss_fn, list(x)), ["batch.size=8", "report.tensorboard=false"]
    settings += ["precision.compute=bfloat16", "schedule.name=constant"]
    whole = train(*settings, "run={steps: 3, dir: whole}", task=task).model.state_dict()
    train(*settings, "run={steps: 1, dir: run}", task=task)
    built = dataclasses.replace(task, model=lambda: from_torch(module))
    resumed = train(*settings, "run={steps: 3, dir: run, export: out}", task=built).model.state_dict()
    assert_close(resumed, whole, 0)
    assert whole["1.num_batches_tracked"] == 3
    exported = safetensors.numpy.load_file("out/model.safetensors") | safetensors.numpy.load_file(
        "out/state.safetensors"
    )
    assert_close({name: exported[name.replace(".", "/")] for name in whole}, whole, 0)


def test_each_shard_is_read_by_itself_and_a_plan_needs_no_weights(tmp_path, monkeypatch):
    theirs, read, sizes = their_model("olmo3", tmp_path), StoredTensor.read, []

    def noting(tensor, index):
        values = read(tensor, index)
        sizes.append(values.size / np.prod(tensor.shape))
        return values

    monkeypatch.setattr(StoredTensor, "read", noting)
    make(lambda: load_pretrained(tmp_path), language_model_loss, "zero.stage=3", devices=4)
    assert set(sizes) == {0.25}

    (tmp_path / "model.safetensors").unlink()
    config = trainer_config([{"model": {"pretrained": tmp_path}}, "batch.size=8", "data.sequence_length=32"])
    result = plan_training(config, "v6e-8")
    assert result.parameters == theirs.num_parameters()
    assert result.estimated_tokens_per_second > 0


def test_a_multimodal_folder_trains_its_text_model_and_keeps_its_towers(tmp_path):
    import torch
    import transformers

    tower = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 8}
    config = transformers.AutoConfig.for_model(
        "gemma4", text_config=SIZES | FAMILIES["gemma4_text"], vision_config=tower
    )
    torch.manual_seed(0)
    theirs, tokens = transformers.AutoModelForCausalLM.from_config(config), np.arange(2, 18).reshape(2, 8)
    theirs.save_pretrained("in")
    engine = make(lambda: load_pretrained("in"), language_model_loss, "optimizer={lr: 0.01, weight_decay: 0.1}")
    np.testing.assert_allclose(our_logits(engine.model, tokens), their_logits(theirs, tokens).detach(), atol=1e-4)
    engine.step({"tokens": tokens, "targets": tokens})
    save_pretrained(engine, "out")
    np.testing.assert_allclose(our_logits(engine.model, tokens), their_logits("out", tokens).detach(), atol=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert_close(tuned.model.vision_tower.state_dict(), theirs.model.vision_tower.state_dict(), 0)


@pytest.mark.long
def test_two_processes_train_as_one_does_and_the_run_is_exported(tmp_path):
    their_model("olmoe", tmp_path / "in")
    json_lines(tmp_path / "data.jsonl", *({"text": f"The sum of {n} and 1 is {n + 1}."} for n in range(40)))
    settings = ["model.pretrained=in", "data={path: data.jsonl, sequence_length: 32}", "batch.size=8", "run.steps=2"]
    settings += ["zero.min_shard_size=0", "optimizer.lr=0.01", *QUIET]
    arguments = ["-m", "zerojax.train", *settings, "run.dir=two", "mesh.expert=2", "sample.tokens=2"]
    for status, output in map(finish, [start_python(*arguments, *own, cwd=tmp_path) for own in flags()]):
        assert status == 0, output
    engine, tokens = train(*settings, "run.dir=one"), np.arange(16).reshape(2, 8)
    two, one = ([record["loss"] for record in logged(tmp_path / name)] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-5)
    export("two", "out")
    np.testing.assert_allclose(their_logits("out", tokens).detach(), our_logits(engine.model, tokens), atol=1e-3)


def test_translating_turns_on_no_telemetry(tmp_path):
    code = "import os, json; old = {*os.environ}; import zerojax.pytorch; print(json.dumps([*{*os.environ} - old]))"
    status, output = finish(start_python("-c", code, cwd=tmp_path))
    assert status == 0, output
    assert not [name for name in json.loads(output.splitlines()[-1]) if "TELEMETRY" in name]
