"""What a block may do under stages: mix rows, constrain shardings, read its layer's index and return sums.

Each result is held against a plain loop over microbatches and layers on one device.
"""

import dataclasses
import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from tests.common import SGD, assert_close, make, normal
from tests.pipeline.test_llama import gradient, layout
from zerojax import BlockSums, ConfigError, Loss, Pipeline, gather, shard_rows
from zerojax.params.trees import by_path

LAYERS, MICROBATCHES = 3, 2
MODEL = jax.tree.map(lambda x: 0.4 * x, {"stack": normal(0, w=(LAYERS, 8, 8)), **normal(1, lift=(5, 8))})
BATCH = normal(2, x=(16, 4, 5))["x"]


def pipeline_of(block, **changes):
    parts = {
        "before": lambda model, unit: unit.batch @ model["lift"],
        "block": lambda layer, x, unit: block(layer["w"], x, unit.layer),
        "after": lambda model, x, unit: jnp.mean(jnp.sin(x + jnp.arange(len(x))[:, None, None])),
    }
    return Pipeline(layers="stack", **parts | changes)


def plain_loop(block):
    def loss(model):
        total = 0
        for first in range(MICROBATCHES):
            x = BATCH[first::MICROBATCHES] @ model["lift"]
            for index in range(LAYERS):
                x = block(model["stack"]["w"][index], x, index)
            total += jnp.mean(jnp.sin(x + jnp.arange(len(BATCH))[first::MICROBATCHES, None, None]))
        return total / MICROBATCHES

    value, grads = jax.jit(jax.value_and_grad(loss))(MODEL)
    return by_path(grads) | {"loss": float(value)}


def constrained(w, x, layer):
    if jax.sharding.get_abstract_mesh().empty:
        return x @ w
    return shard_rows(jax.lax.with_sharding_constraint(x @ gather(w), PartitionSpec(None, None, "data")))


def by_hand(w, x, layer):
    if jax.sharding.get_abstract_mesh().empty:
        return (x - x.mean(0)) @ w
    rows = PartitionSpec("data")
    centre = jax.shard_map(
        lambda x: x - jax.lax.pmean(x.mean(0), "data"), in_specs=rows, out_specs=rows, axis_names={"data"}
    )
    return centre(x) @ w


BLOCKS = {  # each with whether it makes the partitioner permute within a stage
    "centre": (lambda w, x, layer: (x - x.mean(0)) @ w, False),
    "attend across rows": (
        lambda w, x, layer: jnp.einsum("ab,b...->a...", jnp.tanh(x[:, 0] @ x[:, 0].T), x) @ w / 4,
        False,
    ),
    "constrain": (constrained, False),
    "own shard_map": (by_hand, False),
    "sort rows": (lambda w, x, layer: jnp.sort(x @ w, axis=0), False),
    "branch on the layer": (lambda w, x, layer: jax.lax.cond(layer == 1, lambda: x - x.mean(0), lambda: x @ w), False),
    "roll rows": (lambda w, x, layer: jnp.roll(x, 1, axis=0) @ w, True),
    "roll in one layer": (lambda w, x, layer: jax.lax.cond(layer == 2, lambda: jnp.roll(x, 3, 0), lambda: x) @ w, True),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_sees_all_the_rows_of_its_microbatch_and_never_deadlocks(name, caplog):
    block, permutes = BLOCKS[name]
    engine = make(MODEL, pipeline_of(block), SGD, layout(2, MICROBATCHES, zero=3), devices=8)
    with caplog.at_level(logging.WARNING, "zerojax"):
        metrics, grads = gradient(engine, BATCH)
    assert_close(grads | {"loss": metrics["loss"]}, plain_loop(block))
    assert ("lock-step" in caplog.text) == permutes


def test_evaluation_runs_in_lock_step_too():
    block, _ = BLOCKS["roll rows"]
    engine = make(MODEL, pipeline_of(block), SGD, layout(2, MICROBATCHES), devices=4)
    assert engine.evaluate(BATCH)["loss"] == pytest.approx(plain_loop(block)["loss"], abs=1e-5)


@pytest.mark.parametrize(("stages", "devices"), [(1, 8), (2, 8)])
def test_a_held_out_batch_gets_the_same_microbatches_on_any_number_of_devices(stages, devices):
    loss_fn, rows = pipeline_of(BLOCKS["centre"][0], after=lambda model, x, unit: jnp.mean(jnp.sin(x + 1))), BATCH[:6]
    engine = make(MODEL, loss_fn, SGD, layout(stages, MICROBATCHES), devices=devices)
    expected = np.mean([loss_fn(MODEL, rows[first::2], jax.random.key(0)) for first in range(2)])
    assert engine.evaluate(rows)["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_block_can_print(capfd):
    def block(w, x, layer):
        jax.debug.print("layer {} has {} rows", layer, jnp.ones(len(x), int).sum())
        return x @ w

    engine = make(MODEL, pipeline_of(block), SGD, layout(2, MICROBATCHES), devices=4)
    jax.block_until_ready(engine.evaluate(BATCH))
    jax.effects_barrier()
    assert sorted(capfd.readouterr().out.splitlines()) == [f"layer {i // 2} has 8 rows" for i in range(2 * LAYERS)]
    engine.step(BATCH)
    jax.effects_barrier()
    assert set(capfd.readouterr().out.splitlines()) == {f"layer {i} has 8 rows" for i in range(LAYERS)}


def test_a_step_with_stages_is_compiled_once_for_each_shape_of_batch(compilations):
    chex.clear_trace_counter()
    # The loss is traced for a microbatch, for the whole batch, and in the stages.
    before = chex.assert_max_traces(lambda model, unit: unit.batch @ model["lift"], n=3)
    engine = make(MODEL, pipeline_of(BLOCKS["centre"][0], before=before), SGD, layout(2, 2), devices=4)
    for _ in range(3):
        engine.step(BATCH)
    assert compilations.count("jit(step)") == 1


@pytest.mark.slow
def test_dropout_masks_depend_on_neither_stages_nor_shards():
    def block(layer, x, unit):
        return jax.random.bernoulli(unit.key, 0.7, x.shape) * x @ layer["w"]

    loss_fn = dataclasses.replace(pipeline_of(None), block=block)
    alone, *others = (
        gradient(make(MODEL, loss_fn, SGD, layout(stages, MICROBATCHES), devices=devices), BATCH)[1]
        for stages, devices in [(1, 1), (2, 8), (3, 3)]
    )
    chex.assert_trees_all_close(alone, *others, atol=1e-6)


def penalised(layer, x, unit):
    y = jnp.tanh(x @ layer["w"])
    counts = {"negative": jnp.sum(y < 0), "by_layer": jax.nn.one_hot(unit.layer, LAYERS) * jnp.sum(y**2)}
    return y, (), BlockSums(total=0.01 * (1 + unit.layer) * jnp.sum(y**2), metrics=counts)


PENALISED = Pipeline(
    layers="stack",
    before=lambda model, unit: unit.batch @ model["lift"],
    block=penalised,
    after=lambda model, x, unit: Loss(total=jnp.sum(jnp.sin(x)), count=jnp.sum(unit.batch[..., 0] > 0)),
    keeps=lambda layer, x: (),
)


def penalised_in_a_loop(model):
    x, squares, negative, count = BATCH @ model["lift"], [], 0, np.sum(BATCH[..., 0] > 0)
    for w in model["stack"]["w"]:
        x = jnp.tanh(x @ w)
        squares.append(jnp.sum(x**2))
        negative += jnp.sum(x < 0)
    squares = jnp.stack(squares)
    loss = (jnp.sum(jnp.sin(x)) + 0.01 * squares @ jnp.arange(1.0, LAYERS + 1)) / count
    return loss, {"negative": negative / count, "by_layer": squares / count}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("config", "devices"),
    [(layout(1, 2), 2), (layout(2, 2, 2, zero=2), 4), (layout(3, 4, schedule="gpipe"), 3)],
    ids=["scan", "chunks", "gpipe"],
)
def test_a_blocks_sums_join_the_loss_and_the_metrics(config, devices):
    (loss, extra), grads = jax.jit(jax.value_and_grad(penalised_in_a_loop, has_aux=True))(MODEL)
    metrics, ours = gradient(make(MODEL, PENALISED, SGD, config, devices=devices), BATCH)
    assert_close(ours | {name: metrics[name] for name in ["loss", *extra]}, by_path(grads) | {"loss": loss} | extra)


def test_frozen_layers_still_add_their_sums():
    frozen = {"optimizer": {"rules": [{"match": "stack/w", "lr_scale": [0, 0, 1]}]}}
    metrics, (loss, extra) = make(MODEL, PENALISED, SGD, frozen).step(BATCH), penalised_in_a_loop(MODEL)
    assert_close({name: metrics[name] for name in ["loss", *extra]}, {"loss": loss} | extra)


def test_a_pipeline_called_by_hand_returns_the_blocks_sums_in_the_form_that_after_uses():
    loss, extra = penalised_in_a_loop(MODEL)
    result = PENALISED(MODEL, BATCH, jax.random.key(0))
    assert_close({"loss": result.total / result.count, **result.metrics}, {"loss": loss} | extra)
    scalar = pipeline_of(lambda w, x, layer: (x, BlockSums(total=32.0)), after=lambda model, x, unit: 1.0)
    assert float(scalar(MODEL, BATCH, jax.random.key(0))) == pytest.approx(1 + LAYERS * 32 / len(BATCH))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(
    ("sums", "message"),
    [
        (BlockSums(total=jnp.ones(2)), r"BlockSums.total should be a scalar, but has shape \(2,\)"),
        (BlockSums(metrics={"taken": 1}), "block and after both return the metric taken"),
        (BlockSums(metrics={"lr": 1}), "a metric named 'lr', which the engine reports itself"),
    ],
)
def test_sums_that_do_not_fit_are_refused(stages, sums, message):
    loss_fn = pipeline_of(lambda w, x, layer: (x @ w, sums), after=lambda model, x, unit: (x.mean(), {"taken": 1}))
    with pytest.raises(ConfigError, match=message):
        make(MODEL, loss_fn, SGD, layout(stages), devices=2).step(BATCH)


def test_a_block_cannot_wait_for_another_stage():
    loss_fn = pipeline_of(lambda w, x, layer: jax.lax.psum(x @ w, "pipeline"))
    with pytest.raises(NameError, match="unbound axis name"):
        make(MODEL, loss_fn, SGD, layout(2), devices=2).step(BATCH)


def test_a_subclass_keeps_its_own_call():
    class Doubled(Pipeline):
        def __call__(self, model, batch, key):
            return 2 * super().__call__(model, batch, key)

    block, _ = BLOCKS["centre"]
    engine = make(MODEL, Doubled(**vars(pipeline_of(block))), SGD, layout(1, MICROBATCHES))
    assert engine.step(BATCH)["loss"] == pytest.approx(2 * plain_loop(block)["loss"], abs=1e-5)
