"""The interleaved schedule's losses and gradients, against one device's."""

import logging

import jax
import jax.numpy as jnp
import pytest

from tests.common import SGD, assert_close, assert_same_bits, make, normal
from tests.passes.models import CASES
from tests.passes.test_layers_of_models import BASE, check
from tests.pipeline.test_llama import batch_of, gradient, layout, model_of, unpipelined
from tests.plan.programs import compiled
from zerojax import BlockSums, ConfigError, Pipeline, load_config
from zerojax.models import language_model_loss
from zerojax.params.trees import by_path

LAYERS = 7
MODEL = jax.tree.map(lambda x: 0.4 * x, {"stack": normal(0, w=(LAYERS, 6, 6), b=(LAYERS, 6)), **normal(1, lift=(5, 6))})
BATCH = normal(2, x=(60, 4, 5))["x"]


def interleaved(stages, microbatches=1, chunks=1, zero=3, virtual_stages=None):
    config = layout(stages, microbatches, chunks, zero, "interleaved")
    config["pipeline"]["virtual_stages"] = virtual_stages
    return config


def block(layer, x, index, earlier=0, roll=0):
    """A running sum along the sequence, which `earlier` continues. Returns the output, that sum's end and a penalty."""
    sums = earlier + jnp.cumsum(jnp.roll(x, roll, 0) if roll else x, 1)
    y = x + jnp.tanh(sums @ layer["w"] + layer["b"]) / (1 + index)
    return y, sums[:, -1:], 1e-3 * index * jnp.sum(y**2)


def pipeline_of(roll=0):
    def in_chunks(layer, x, unit):
        y, end, penalty = block(layer, x, unit.layer, 0 if unit.past is None else unit.past[unit.chunk - 1], roll)
        return y, end, BlockSums(penalty, {"by_layer": jax.nn.one_hot(unit.layer, LAYERS) * jnp.sum(y)})

    return Pipeline(
        layers="stack",
        before=lambda model, unit: unit.batch @ model["lift"],
        block=in_chunks,
        after=lambda model, x, unit: jnp.mean(jnp.sin(x @ model["lift"].T)),
        keeps=lambda layer, x: x[:, -1:],
    )


def plain_loop(microbatches=1, roll=0):
    def loss(model):
        total, by_layer = 0, jnp.zeros(LAYERS)
        for first in range(microbatches):
            x = BATCH[first::microbatches] @ model["lift"]
            for index in range(LAYERS):
                x, _, penalty = block(jax.tree.map(lambda leaf, i=index: leaf[i], model["stack"]), x, index, roll=roll)
                total, by_layer = total + penalty / len(BATCH), by_layer.at[index].add(jnp.sum(x) / len(BATCH))
            total += jnp.mean(jnp.sin(x @ model["lift"].T)) / microbatches
        return total, by_layer

    (value, by_layer), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(MODEL)
    return {"loss": value, "by_layer": by_layer}, by_path(grads)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("devices", "config"),
    [
        (6, interleaved(3, 5, 2)),  # units wait between rounds, and the runs are 2+1+1 then 1+1+1 layers
        slow(2, interleaved(2, 4, zero=0, virtual_stages=3) | {"layers": {"offload": True}}),
        slow(6, interleaved(3, 2, zero=2)),  # fewer units than stages
    ],
)
def test_losses_sums_and_gradients_are_those_of_a_plain_loop(devices, config):
    expected, grads = plain_loop()
    engine = make(MODEL, pipeline_of(), SGD, config, devices=devices)
    evaluated = engine.evaluate(BATCH)
    metrics, ours = gradient(engine, BATCH)
    for each in (evaluated, metrics):
        assert_close({name: each[name] for name in expected}, expected)
    assert_close(ours, grads)


@pytest.mark.slow
def test_lock_step_gives_the_same(caplog):
    expected, grads = plain_loop(3, roll=1)
    engine = make(MODEL, pipeline_of(roll=1), SGD, interleaved(2, 3), devices=4)
    with caplog.at_level(logging.WARNING, "zerojax"):
        metrics, ours = gradient(engine, BATCH)
    assert "lock-step" in caplog.text
    assert_close(ours | {name: metrics[name] for name in expected}, grads | expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "nnx_scanned"])
def test_a_plain_loss_is_interleaved(name):
    summary = check(name, "pipeline.stages=2", "pipeline.schedule=interleaved", devices=4).summary()
    assert "interleaved, 2 virtual stages, layers 1+1 then 1+1, 2 microbatches" in summary


@pytest.mark.slow
def test_a_llama_in_chunks_has_its_unpipelined_gradients(caplog):
    loss, grads = unpipelined(5, True, 48, 8)
    engine = make(model_of(5, True), language_model_loss, SGD, interleaved(2, 3, 2), devices=8)
    metrics, ours = gradient(engine, batch_of(48, 8))
    assert_close(ours | {"loss": metrics["loss"]}, grads | {"loss": loss})
    assert "lock-step" not in caplog.text


@pytest.mark.slow
def test_dropout_frozen_layers_averages_offload_and_checkpoints_see_the_layers_in_order(tmp_path):
    def dropping(layer, x, unit):
        return block(layer, x * jax.random.bernoulli(unit.key, 0.8, x.shape), unit.layer)[:2]

    loss_fn = Pipeline(**vars(pipeline_of()) | {"block": dropping})
    rules = [{"match": "stack/w", "lr_scale": [1, 0.5, 0, 1, 2, 0, 1]}, {"match": "stack/b", "lr_scale": 0}]
    rules[0]["matrix"] = {"in": [1], "out": [2]}
    config = [{"optimizer": {"name": "muon", "lr": 0.01, "eps": 1e-4, "rules": rules}}, "ema.decay=0.5"]
    plain = make(MODEL, loss_fn, *config, "batch.microbatches=2")
    piped = make(MODEL, loss_fn, *config, interleaved(2, 2), "zero.offload_optimizer=true", devices=4)
    for _ in range(2):
        assert piped.step(BATCH)["loss"] == pytest.approx(float(plain.step(BATCH)["loss"]), rel=1e-5)
    assert_close(piped.params, plain.params)
    assert_close(piped.ema_params, plain.ema_params)
    assert_same_bits(piped.params["stack/b"], MODEL["stack"]["b"])
    piped.save(tmp_path)
    plain.load(tmp_path)
    assert_same_bits(dict(plain.params), dict(piped.params))


@pytest.mark.slow
def test_float16_with_a_working_copy_gives_what_it_gives_under_1f1b():
    half = ["precision.compute=float16", "precision.loss_scale.initial=128", "optimizer.lr=0.1"]
    half += [{"optimizer": {"rules": [{"match": "stack/w", "lr_scale": 0}]}}]  # too large for evaluation to copy
    engines = [
        make(MODEL, pipeline_of(), SGD, config, *half, devices=4)
        for config in (interleaved(2, 3, zero=1), layout(2, 3, zero=1))
    ]
    for _ in range(2):
        assert not any(engine.step(BATCH)["skipped"] for engine in engines)
    assert_close(engines[0].params, engines[1].params)
    ours, theirs = (float(engine.evaluate(BATCH)["loss"]) for engine in engines)
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.gpu_compiler
def test_on_gpus_only_activations_change_stages():
    settings = ["data.path=null", "data.sequence_length=128", "model.layers=8", "optimizer.norm_backend=xla"]
    settings += ["pipeline.stages=2", "batch.microbatches=4", "pipeline.schedule=interleaved", "zero.stage=1"]
    result, _ = compiled("h100-2", *settings)
    assert result.bubble == pytest.approx(1 / 9)
    assert result.collectives["collective-permute"] == (2 * 12, 2 * 12 * 128 * 512 * 2)  # each way in each tick


def test_virtual_stages_belong_to_the_interleaved_schedule():
    with pytest.raises(ConfigError, match=r"virtual_stages 2 needs pipeline.schedule interleaved, but that is gpipe"):
        load_config("pipeline.virtual_stages=2", "pipeline.schedule=gpipe")
    engine = make(MODEL, pipeline_of(), SGD, interleaved(2, 4), devices=2)
    assert engine.schedule.virtual_stages == 2
    assert load_config(engine.config.model_dump(), "pipeline.schedule=1f1b").pipeline.runs_per_stage == 1
    assert make(MODEL, pipeline_of(), SGD, interleaved(1, 4)).schedule is None


def test_too_few_layers_are_refused_with_the_nearest_sizes(compilations):
    with pytest.raises(ConfigError, match=r"4 x pipeline.virtual_stages 2 = 8 .* 7 layers; .* most 1, or .* most 3"):
        make(MODEL, pipeline_of(), interleaved(4), devices=4)
    case = CASES["gpt"]
    engine = make(case.build, case.loss_fn, BASE, interleaved(2, virtual_stages=3), devices=2)
    with pytest.raises(ConfigError, match=r"= 6 is more than the model's 4 layers; set .*virtual_stages to at most 2"):
        engine.step(case.batch(0, 8))
    assert "jit(step)" not in compilations
