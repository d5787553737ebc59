"""Groups of rows, shared inputs, kinds of metric and the moving average, against a plain loop in every layout."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.common import SGD, Net, assert_close, assert_same_bits, make, net_batch, net_loss, normal
from zerojax import BlockSums, CheckpointError, ConfigError, Max, PerRow, Pipeline, Shared, Sum
from zerojax.params.trees import by_path

LAYERS, ROWS, RATE, DECAY = 2, 16, 0.3, 0.6
MODEL = jax.tree.map(lambda x: 0.5 * x, normal(0, stack=(LAYERS, 7, 7), head=7, frozen=7))
BASE = {
    "optimizer": {"name": "sgd", "lr": RATE, "clip_norm": 0, "rules": [{"match": "frozen", "lr_scale": 0}]},
    "ema.decay": DECAY,
    "batch.group": 2,
}


def block(w, x, batch):
    return jnp.tanh(x @ w) * batch["gain"]


def after(model, x, batch):
    scores = x @ (model["head"] + model["frozen"]) + batch["table"][batch["id"]]
    loss = -jax.nn.log_sigmoid(batch["beta"] * (scores[0::2] - scores[1::2])).mean()
    return loss, {
        "mean": scores.mean(),
        "positive": Sum((scores > 0).sum()),
        "largest": Max(scores.max() - 100),
        "each": {"score": PerRow(scores), "id": PerRow(batch["id"]), "positive": PerRow(scores > 0)},
    }


def plain_loss(model, batch, key):
    return after(model, jax.lax.scan(lambda x, w: (block(w, x, batch), None), batch["x"], model["stack"])[0], batch)


IN_PARTS = Pipeline(
    layers="stack",
    before=lambda model, unit: unit.batch["x"],
    block=lambda w, x, unit: block(w, x, unit.batch),
    after=lambda model, x, unit: after(model, x, unit.batch),
)


def batch_of(step, share=Shared):
    values = normal(step, x=(ROWS, 7), table=ROWS, gain=7)
    shared = {name: share(values[name]) for name in ("table", "gain")}
    return {"x": values["x"], "id": np.arange(ROWS)[::-1], "beta": 0.5 + step, **shared}


@jax.jit
def plain_step(model, batch):
    (loss, metrics), grads = jax.value_and_grad(plain_loss, has_aux=True)(model, batch, None)
    metrics = {path.removesuffix("/value"): value for path, value in by_path(metrics).items()}
    return model | {name: model[name] - RATE * grads[name] for name in ("stack", "head")}, metrics | {"loss": loss}


@pytest.mark.sampled
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("loss_fn", "devices", "config"),
    [
        (plain_loss, 1, []),
        (plain_loss, 4, ["batch.microbatches=4"]),
        (plain_loss, 2, ["batch.microbatches=2", "zero.stage=1", "zero.offload_optimizer=true"]),
        (plain_loss, 4, ["batch.microbatches=2", "pipeline.stages=2"]),
        (IN_PARTS, 4, ["batch.microbatches=4", "pipeline.stages=2", "zero.stage=2"]),
        (IN_PARTS, 2, ["batch.microbatches=2", "zero.offload_params=true"]),
    ],
    ids=["alone", "microbatches", "offload", "stages", "parts", "offloaded parts"],
)
def test_a_preference_loss_trains_as_in_a_plain_loop(loss_fn, devices, config, compilations):
    engine, model, average = make(MODEL, loss_fn, BASE, *config, devices=devices), MODEL, MODEL
    for step in range(3):
        metrics = by_path(engine.step(batch_of(step)))
        model, expected = plain_step(model, batch_of(step, np.asarray))
        average = jax.tree.map(lambda e, w: DECAY * e + (1 - DECAY) * np.float64(w), average, model)
        assert_close({name: metrics[name] for name in expected}, expected)
    assert (metrics["each/id"].dtype, metrics["each/positive"].dtype) == (np.int32, bool)
    assert compilations.count("jit(step)") == 1
    assert_close(engine.params, model)
    assert_close(engine.ema_params, average)
    assert_close(engine.ema_model, average)
    held_out, expected = (
        by_path(engine.evaluate(batch_of(5), ema=True)),
        plain_step(average, batch_of(5, np.asarray))[1],
    )
    assert_close({name: held_out[name] for name in expected}, expected)


def test_metrics_of_blocks_and_of_sequence_chunks_are_those_of_whole_rows():
    def kept_block(w, x, unit):
        return (
            (y := jnp.tanh(x @ w)),
            (),
            BlockSums(metrics={"peak": Max(y.max()), "energy": PerRow((y**2).sum((1, 2)))}),
        )

    def last(model, x, unit):
        return x.mean(), {"total": PerRow(x.sum((1, 2))), "by_position": PerRow(x[..., 0])}

    loss_fn = Pipeline(
        layers="stack", before=lambda m, unit: unit.batch, block=kept_block, after=last, keeps=lambda *_: ()
    )
    x = normal(1, x=(4, 6, 7))["x"]
    first = np.tanh(x @ MODEL["stack"][0])
    second = np.tanh(first @ MODEL["stack"][1])
    expected = {"peak": max(first.max(), second.max()), "energy": (first**2 + second**2).sum((1, 2))}
    expected |= {"total": second.sum((1, 2)), "by_position": second[..., 0]}
    for config in ([], ["pipeline.stages=2", "pipeline.sequence_chunks=3"]):
        metrics = make(MODEL, loss_fn, SGD, "batch.microbatches=2", *config, devices=2).evaluate(x)
        assert_close({name: metrics[name] for name in expected}, expected)


def test_another_engines_model_stays_sharded_and_is_read_without_compiling(compilations):
    teacher = make(Net(nnx.Rngs(0), dropout=0.0), net_loss, SGD, devices=2)

    def distil(model, batch, key):
        return jnp.mean((batch["x"] @ model["w"] - batch["teacher"](batch["x"])) ** 2)

    student, x = make({"w": np.zeros((6, 3))}, distil, SGD, "optimizer.lr=0", devices=2), net_batch(0)["x"]
    for step in range(3):
        compilations.clear()
        teacher.step(net_batch(step))
        loss = student.step({"x": x, "teacher": Shared(teacher.model)})["loss"]
        compiled = list(compilations)
        assert loss == pytest.approx(float(jnp.mean(teacher.model(x) ** 2)), rel=1e-5)
    assert not compiled
    inputs = student.lower({"x": x, "teacher": Shared(teacher.model)}).compile().input_shardings[0][1]["teacher"]
    assert not inputs.tree.up.kernel.get_raw_value().is_fully_replicated

    with pytest.raises(ConfigError, match=r"cannot be read inside a loss.*zerojax.Shared"):
        make(
            {"w": np.zeros((6, 3))}, lambda model, x, key: distil(model, {"x": x, "teacher": teacher.model}, key)
        ).step(x)


def test_a_shared_tree_may_hold_keys_settings_and_functions():
    net = eqx.nn.Sequential([eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)])

    def loss_fn(model, batch, key):
        return model.sum() * jax.vmap(batch[1])(batch[0]).sum() * jax.random.uniform(batch[2])

    x, key = np.ones((2, 4), np.float32), jax.random.key(3)
    expected = loss_fn(np.ones(1), (x, net, key), None)
    assert make(np.ones(1), loss_fn, devices=2).evaluate((x, Shared(net), key))["loss"] == pytest.approx(
        float(expected)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": np.ones(3)}, "'table' has 3.*wrap what is not rows in zerojax.Shared"),
        ({"beta": 3 * 10**9}, "the integer 3000000000, which is too large"),
        ({"id": list(range(ROWS))}, "'id/0' is a int; convert it with np.asarray"),
        ({"x": np.ones((6, 7)), "id": np.arange(6)}, "2 microbatches x 1 data shards, in groups of 2; try 4 or 8"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        make(MODEL, plain_loss, BASE, "batch.microbatches=2").step(batch_of(0) | change)


def test_a_per_row_metric_needs_its_rows():
    with pytest.raises(ConfigError, match=r"should have the microbatch's 4 rows first, but has shape \(\)"):
        make(np.ones(1), lambda w, x, key: (w.sum(), {"x": PerRow(x.sum())})).step(np.ones(4))


def test_the_average_skips_with_the_step_and_survives_a_checkpoint_in_another_layout(tmp_path):
    engine = make(MODEL, plain_loss, BASE, "precision.compute=bfloat16", "zero.stage=1", devices=2)
    engine.step(batch_of(0))
    before = engine.ema_params
    assert_close(before, {path: DECAY * MODEL[path] + (1 - DECAY) * engine.params[path] for path in MODEL}, 1e-6)
    assert engine.step(batch_of(1) | {"beta": np.nan})["skipped"]
    engine.save(tmp_path)
    engine.wait()
    other = make(MODEL, plain_loss, BASE, "optimizer.name=adamw", "zero.offload_optimizer=true", devices=4)
    other.load(tmp_path)
    assert_same_bits(dict(other.ema_params), dict(before))

    fresh = make(MODEL, plain_loss, BASE)
    fresh.load(tmp_path, weights_only=True)
    assert_same_bits(dict(fresh.ema_params), dict(engine.params))
    with pytest.raises(ConfigError, match=r"keeps no moving average of its weights; set ema.decay"):
        make(MODEL, plain_loss).evaluate(batch_of(0), ema=True)


@pytest.mark.parametrize(
    "config", [["zero.stage=1", "precision.compute=bfloat16"], ["pipeline.stages=2", "zero.offload_params=true"]]
)
def test_set_params_gives_the_engine_that_started_from_those_weights(config):
    new = {
        "stack": jax.device_put(MODEL["stack"][::-1].astype(jnp.bfloat16), jax.devices()[7]),
        "frozen": list(range(7)),
    }
    engine, expected = (
        make(m, IN_PARTS, BASE, *config, devices=4) for m in (MODEL, MODEL | new | {"frozen": np.arange(7.0)})
    )
    before = engine.params
    engine.set_params(new)
    assert_same_bits(engine.state, expected.state)
    assert_same_bits(dict(before), MODEL)
    for values, message in [
        ({"hed": 0}, "nearest is 'head'"),
        ({"frozen": np.zeros(7), "head": 0}, r"real and \(7,\)"),
    ]:
        with pytest.raises(ConfigError, match=message):
            engine.set_params(values)
    assert_same_bits(engine.state, expected.state)


def test_a_part_of_a_checkpoint_loads_into_a_model_that_was_nested_and_gained_a_head(tmp_path, caplog):
    first = make(Net(nnx.Rngs(0)), net_loss, SGD, devices=2)
    first.step(net_batch(0))
    first.save(tmp_path)
    first.wait()
    body = Net(rngs := nnx.Rngs(1))
    body.down = nnx.Linear(14, 5, rngs=rngs)
    engine = make(nnx.Dict(body=body, value=nnx.Linear(3, 1, rngs=rngs)), net_loss, devices=3)
    start, options = dict(engine.params), {"weights_only": True, "strict": False, "rename": {"": "body/"}}
    for change, message in [
        ({"strict": True}, "only in the model: value/bias.*strict=False"),
        ({"weights_only": False}, "pass weights_only=True"),
        ({"rename": {}}, "has none of the model's weights"),
        ({"rename": {"upp/": "body/up/"}}, "rename has 'upp/'.* up/kernel"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            engine.load(tmp_path, **options | change)
    engine.load(tmp_path, **options)
    loaded = {f"body/{path}": value for path, value in first.params.items() if not path.startswith("down/")}
    assert_same_bits(dict(engine.params), start | loaded)
    assert_same_bits(engine.model.body.norm.mean[...], first.model.norm.mean[...])
    assert re.search(r"only in the model: value/bias, value/kernel.*different: body/down/bias", caplog.text, re.S)
