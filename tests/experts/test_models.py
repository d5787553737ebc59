"""The built-in models with experts. test_layer.py holds the layer against a loop, and test_families.py their logits."""

import json

import jax
import numpy as np
import pytest

from tests.common import SGD, assert_close, assert_same_bits, make, normal
from tests.models.recording import write_recorded
from tests.models.test_families import load, logits, updates_of, weights
from tests.models.test_llama import build
from tests.pipeline.test_llama import batch_of, gradient
from tests.train.runs import logged
from zerojax import ConfigError, load_config
from zerojax.export import export
from zerojax.models import generate, language_model_loss, load_pretrained, resolve, save_pretrained
from zerojax.models.flops import flops_per_token

MIXTRAL = {"model": {"architecture": "mixtral", "layers": 2, "experts": 4, "balance_loss": 0.5, "z_loss": 0.1}}
UP = "layers/mlp/routed_experts/up/kernel"


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(
    "layout",
    [
        ["mesh={expert: 2, context: 2}", "batch.microbatches=2", "model.remat=dots"],
        ["mesh={expert: 2, tensor: 2}", "pipeline={stages: 2, sequence_chunks: 2}", "batch.microbatches=2"],
        ["mesh={expert: 4}", "pipeline.sequence_chunks=4", "zero.stage=2"],
    ],
)
def test_losses_loads_and_gradients_are_those_of_whole_rows_on_one_device(layout):
    def mean(model):
        loss = language_model_loss(model, batch, jax.random.key(0))
        return loss.total / loss.count, loss

    batch = batch_of(8, 8)
    model = build(MIXTRAL, *[key for key in layout if key.startswith("model")])
    (value, loss), grads = jax.jit(jax.value_and_grad(mean, has_aux=True))(model)
    metrics, ours = gradient(make(model, language_model_loss, SGD, *layout, devices=8), batch)
    assert metrics["loss"] == pytest.approx(float(value), rel=1e-5)
    assert metrics["balance_loss"] == pytest.approx(float(loss.metrics["balance_loss"]), rel=1e-5)
    np.testing.assert_array_equal(metrics["expert_load"], loss.metrics["expert_load"].value)
    assert metrics["expert_load"].sum(1).tolist() == [2 * batch["mask"].sum()] * 2
    assert_close(ours, weights(grads))


@pytest.mark.slow
def test_some_experts_train_with_muon_and_the_run_goes_on_in_another_layout(tmp_path):
    rules = [
        {"match": "*/routed_experts/*", "except_experts": [1, 2], "lr_scale": 0},
        {"match": "*/routed_experts/*", "layers": "0:1", "experts": 2, "lr_scale": 0},
        {"match": "*/down/*", "use": "adamw"},
        {"match": "*", "except": "*/mlp/*", "lr_scale": 0},
    ]
    config, batch = {"optimizer": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "rules": rules}}, batch_of(8, 8)
    model = build(MIXTRAL, "model.routing_bias=true")
    spread = make(model, language_model_loss, config, "mesh.expert=2", "zero.offload_optimizer=true", devices=4)
    alone = make(model, language_model_loss, config)
    assert_close(spread.step(batch), alone.step(batch))
    spread.save(tmp_path)
    spread.wait()
    alone.load(tmp_path)
    assert_same_bits(dict(alone.params), dict(spread.params))
    assert_close(spread.step(batch), alone.step(batch))
    assert_close(spread.params, alone.params)
    for path in (UP, UP.replace("/up/", "/down/")):
        has_moved = np.any(spread.params[path] != np.asarray(weights(model)[path]), (2, 3))
        assert has_moved.tolist() == [[False, True, False, False], [False, True, True, False]]


def test_each_experts_adapter_is_merged_into_an_export_that_is_read_into_shards(tmp_path):
    model = build(MIXTRAL, "model.lora={rank: 2, targets: [up, down]}")
    engine = make(model, language_model_loss)
    engine.set_params(normal(0, **{UP.replace("kernel", "lora/b/kernel"): (2, 4, 2, 20)}))
    save_pretrained(engine, tmp_path)
    np.testing.assert_allclose(logits(load(tmp_path)), logits(engine.model), atol=1e-4)
    spread = make(lambda: load_pretrained(tmp_path), language_model_loss, "mesh={expert: 2, tensor: 2}", devices=8)
    assert_close(spread.params, weights(load(tmp_path)), 0)
    assert spread.state.params[UP].addressable_shards[0].data.shape == (2, 2, 8, 10)


@pytest.mark.slow
def test_prompts_are_continued_as_the_logits_say():
    model, prompt = build(MIXTRAL), [3, 1, 4]
    row = prompt + generate(model, [prompt], 6)[0]
    assert logits(model, np.array([row])).argmax(-1)[0, 2:-1].tolist() == row[3:]


def test_muon_leaves_the_router_to_adamw_and_flops_count_the_active_experts():
    config, updates = updates_of(MIXTRAL, "model={shared_experts: 1, routing_bias: true}", "optimizer.name=muon")
    groups = {path.removeprefix("layers/mlp/"): update.group for path, update in updates.items()}
    assert (groups["router/kernel"], groups["routing_bias"]) == ("adamw", "balance")
    assert groups["routed_experts/up/kernel"] == groups["shared_experts/up/kernel"] == "muon"
    dense = flops_per_token(*updates_of("model={layers: 2, mlp_width: 72}"), 10)  # three experts of 24 features
    assert flops_per_token(config, updates, 10) == pytest.approx(dense + 6 * 2 * 8 * 4)


def test_lora_freezes_the_router_and_not_the_routing_bias():
    _, updates = updates_of(resolve(load_config(MIXTRAL, "model={lora: {targets: [query]}, routing_bias: true}")))
    assert [updates[f"layers/mlp/{path}"].group for path in ("router/kernel", "routing_bias")] == ["frozen", "balance"]


def test_a_pretrained_model_takes_its_balancing_from_the_config(tmp_path):
    settings = {"balance_loss": 0.5, "routing_bias": True}
    model = load(write_recorded(tmp_path / "experts", "mixtral"), {"model": settings})
    assert model.config.balance_loss == 0.5
    assert not np.any(weights(model)["layers/mlp/routing_bias"])
    with pytest.raises(ConfigError, match=r"no place for model.routing_bias"):
        save_pretrained(model, tmp_path / "out")
    with pytest.raises(ConfigError, match=r"needs model.architecture mixtral or qwen3_moe"):
        resolve({"model": {"pretrained": write_recorded(tmp_path / "dense", "yarn"), **settings}})
    with pytest.raises(ConfigError, match="mlp_only_layers"):
        resolve({"model": {"pretrained": write_recorded(tmp_path / "mixed", "qwen3_moe", mlp_only_layers=[0])}})


@pytest.mark.slow
def test_the_trainer_logs_each_layers_load_takes_another_balance_loss_and_exports(train, tmp_path):
    settings = "model.architecture=qwen3_moe", "model.layers=2", "mesh.expert=2", "run.steps=2"
    status, output = train(*settings)
    assert status == 0, output
    record = next(record for record in logged(tmp_path / "run") if "balance_loss" in record)
    assert 1 <= record["expert_load/max"] == max(record["expert_load/0"], record["expert_load/1"]) <= 4
    status, output = train(*settings, "model.balance_loss=0.1")
    assert status == 0, output
    export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["num_experts"] == 8
