"""The pipelined Llama against its own unpipelined gradient, which tests/models holds against NumPy and Optax."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

from tests.common import SGD, assert_close, assert_same_bits, make
from tests.models.test_llama import build
from zerojax import ConfigError, load_config
from zerojax.compiler.hlo import instructions
from zerojax.engine.initialize import prepare
from zerojax.models import Llama, language_model_loss
from zerojax.params.trees import by_path


def batch_of(rows, length):
    random = np.random.default_rng(0)
    tokens = random.integers(31, size=(rows, length + 1))
    segments = np.cumsum(random.random((rows, length)) < 0.15, axis=1)
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "mask": tokens[:, 1:] % 3 > 0, "segments": segments}


def model_of(layers, tied, *config):
    return build({"model": {"layers": layers, "tie_embeddings": tied}}, *config)


@functools.cache
def unpipelined(layers, tied, rows, length):
    def mean(model):
        loss = language_model_loss(model, batch_of(rows, length), jax.random.key(0))
        return loss.total / loss.count

    loss, grads = jax.jit(jax.value_and_grad(mean))(model_of(layers, tied))
    return float(loss), by_path(nnx.state(grads))


def layout(stages, microbatches=1, chunks=1, zero=3, schedule="1f1b"):
    pipeline = {"stages": stages, "sequence_chunks": chunks, "schedule": schedule}
    return {"pipeline": pipeline, "batch": {"microbatches": microbatches}, "zero": {"stage": zero}}


def gradient(engine, batch):
    before = engine.params
    metrics = engine.step(batch)
    return metrics, {path: before[path] - after for path, after in engine.params.items()}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("devices", "config", "layers", "tied"),
    [
        (4, layout(4, 1, 1, zero=0), 6, True),
        (8, layout(4, 2, 4, zero=3), 6, True),
        (8, layout(4, 8, 1, zero=1), 5, False),
        (6, layout(2, 2, 2, zero=2, schedule="gpipe"), 5, False),
        (8, layout(2, 3, 2, zero=3) | {"mesh": {"replicas": 2}}, 6, True),
    ],
)
def test_the_loss_and_every_gradient_are_the_unpipelined_ones(devices, config, layers, tied):
    loss, grads = unpipelined(layers, tied, 48, 8)
    engine = make(model_of(layers, tied), language_model_loss, SGD, config, devices=devices)
    if config["zero"]["stage"] == 3:
        assert engine.evaluate(batch_of(48, 8))["loss"] == pytest.approx(loss, rel=1e-5)
    metrics, ours = gradient(engine, batch_of(48, 8))
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["grad_norm"] == pytest.approx(np.sqrt(sum(np.sum(np.square(g)) for g in grads.values())), rel=1e-5)
    assert_close(ours, grads)


@pytest.mark.slow
def test_one_row_in_four_chunks_is_exact_and_independent_chunks_are_not():
    def independent(layer, x, unit):
        return layer(x, dataclasses.replace(unit, past=None, whole=unit.batch, start=0))

    loss, grads = unpipelined(2, True, 1, 64)
    exact, wrong = (
        make(model_of(2, True), loss_fn, SGD, layout(2, chunks=4), devices=2)
        for loss_fn in (language_model_loss, dataclasses.replace(language_model_loss, block=independent))
    )
    assert wrong.evaluate(batch_of(1, 64))["loss"] != pytest.approx(loss, rel=1e-4)
    metrics, ours = gradient(exact, batch_of(1, 64))
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert_close(ours, grads)


def test_a_packed_document_does_not_see_the_one_before():
    batch = batch_of(1, 12) | {"segments": np.int32([[0] * 5 + [1] * 7]), "mask": np.arange(12)[None] >= 5}
    alone = {name: batch[name][:, 5:] for name in ("tokens", "targets")}
    packed, single = (
        jax.jit(language_model_loss)(model_of(2, True), b, jax.random.key(0)).total for b in (batch, alone)
    )
    np.testing.assert_allclose(packed, single, rtol=1e-5)


@pytest.mark.slow
def test_muon_frozen_layers_dropout_and_checkpoints_carry_over(tmp_path):
    rules = [{"match": "layers/*", "lr_scale": [0, 1, 1, 0.5, 1]}, {"match": "*/gate/*", "lr_scale": 0}]
    config, batch = (
        {"optimizer": {"lr": 0.01, "eps": 1e-4, "rules": rules}, "batch": {"microbatches": 2}},
        batch_of(4, 8),
    )
    model = model_of(5, True, "model.dropout=0.2")
    plain, piped = (
        make(model, language_model_loss, config),
        make(model, language_model_loss, config, layout(3, 2), devices=3),
    )
    plain.step(batch)
    plain.save(tmp_path)
    piped.load(tmp_path)
    assert piped.step(batch)["loss"] == pytest.approx(float(plain.step(batch)["loss"]), rel=1e-5)
    assert_close(piped.params, plain.params)
    assert_same_bits(piped.params["layers/mlp/up/kernel"][0], np.asarray(model.layers.mlp.up.kernel[0]))
    piped.save(tmp_path)
    plain.load(tmp_path)
    assert_same_bits(dict(plain.params), dict(piped.params))


@pytest.mark.slow
def test_bfloat16_chunks_stay_near_float32():
    loss, grads = unpipelined(2, True, 48, 8)
    engine = make(
        model_of(2, True), language_model_loss, SGD, layout(2, 2, 2, zero=1), "precision.compute=bfloat16", devices=4
    )
    metrics, ours = gradient(engine, batch_of(48, 8))
    assert metrics["loss"] == pytest.approx(loss, rel=0.01)
    assert all(np.linalg.norm(ours[path] - grad) < 0.1 * np.linalg.norm(grad) for path, grad in grads.items())


@pytest.mark.slow
def test_the_compiler_leaves_the_head_where_only_the_last_stage_runs_it():
    engine = make(model_of(2, False), language_model_loss, SGD, layout(2, 2), devices=2)
    hlo = engine.lower(batch_of(2, 64)).compile().as_text()
    # Inside the ticks, the last stage's own turn, and the loss's chunks of positions.
    assert {
        len(each.enclosing_loops) for each in instructions(hlo) if re.search(r"= f32\[\d+,31\]\S* dot\(", each.text)
    } == {3}


@pytest.mark.parametrize("zero", range(4))
def test_nothing_is_stored_on_every_stage(zero):
    def held(devices, stages):
        config = load_config({"model": {"vocab_size": 4096}}, layout(stages, zero=zero), "zero.min_shard_size=0")
        program, _ = prepare(
            lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, devices=jax.devices()[:devices]
        )
        return sum(np.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(program.abstract_state))

    assert held(8, 4) == pytest.approx(held(2, 1) / 4, rel=0.01)


@pytest.mark.parametrize(
    ("devices", "config", "shape", "message"),
    [
        (4, layout(4), (1, 8), "pipeline.stages 4 is more than the model's 3 layers; use at most 3"),
        (8, layout(3), (1, 8), r"pipeline.stages 3 does not divide the 8 devices; try one of \[1, 2, 4, 8\]"),
        (2, layout(2, 3), (8, 8), "8 does not divide into 3 microbatches x 1 data shards; try 6 or 9"),
        (
            2,
            layout(2, 1, 4),
            (1, 10),
            "length 10 does not divide into pipeline.sequence_chunks 4; try a length of 8 or 12, or 2",
        ),
        (2, layout(2, 1, 4), (1, 3), "length 3 does not divide .* try a length of 4, or 3 chunks"),
    ],
)
def test_what_cannot_work_is_refused_with_the_numbers(compilations, devices, config, shape, message):
    with pytest.raises(ConfigError, match=message):
        make(model_of(3, False), language_model_loss, config, devices=devices).step(batch_of(*shape))
    assert "jit(step)" not in compilations
