import signal
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import (
    ONES,
    SGD,
    Net,
    assert_close,
    assert_same_bits,
    make,
    net_batch,
    net_loss,
    normal,
    snapshot,
    with_gradients,
)
from zerojax import ConfigError, DivergedError, Loss


def test_steps_with_a_schedule_any_kind_of_batch_and_a_skip_compile_once(compilations):
    config = {
        "schedule": {"name": "cosine", "warmup_steps": 2, "total_steps": 10},
        "batch": {"microbatches": 2},
    }
    engine = make(lambda: Net(nnx.Rngs(0)), net_loss, config, "zero.stage=1", "precision.compute=bfloat16", devices=3)
    forms = [
        lambda x: x,
        jnp.asarray,
        np.float64,
        lambda x: jax.device_put(x, jax.devices()[5]),
        lambda x: x * np.nan,
    ]
    metrics = [engine.step(jax.tree.map(forms[step % 5], net_batch(step))) for step in range(10)]
    assert compilations.count("jit(step)") == 1
    assert [int(m["step"]) for m in metrics] == list(range(1, 11))
    assert [bool(m["skipped"]) for m in metrics] == ([False] * 4 + [True]) * 2
    assert metrics[3]["lr"] > metrics[4]["lr"] == metrics[5]["lr"]  # a skip does not advance the schedule


@pytest.mark.parametrize("fault", ["nan", "nothing counted"])
def test_a_skipped_step_changes_nothing_but_the_step_count(caplog, fault):
    def loss_fn(model, batch, key):
        return Loss(total=net_loss(model, batch, key), count=batch["count"].sum())

    engine = make(Net(nnx.Rngs(0)), loss_fn, "optimizer.weight_decay=0.1", "batch.microbatches=2", devices=4)
    good = net_batch(0) | {"count": np.ones(24)}
    engine.step(good)
    before = snapshot(engine.state)
    bad = good | (
        {"count": np.zeros(24)} if fault != "nan" else {"y": np.where(np.arange(24)[:, None] == 7, np.nan, good["y"])}
    )
    assert engine.step(bad)["skipped"]
    assert_same_bits(engine.state, before._replace(step=np.int32(2), skipped_in_a_row=np.int32(1)))
    assert not engine.step(good)["skipped"]
    assert caplog.text.count("step 2 was skipped") == 1


def test_a_run_that_only_skips_stops_and_names_the_bad_leaf(caplog):
    grads = {"fine": np.ones(3, np.float32), "spoiled": np.float32([1, np.nan])}
    engine = make(normal(0, fine=3, spoiled=2), with_gradients(grads))
    for _ in range(20):
        engine.step(ONES)
    with pytest.raises(DivergedError, match=r"20 steps in a row.*the gradient of spoiled is not finite"):
        engine.step(ONES)
    assert (caplog.text.count("was skipped"), engine.state.step) == (20, 20)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    "form",
    [np.array, jnp.array, lambda x: (lambda y: lambda: y)(jnp.array(x))],
    ids=["numpy", "jax", "builder"],
)
def test_the_callers_arrays_and_earlier_copies_outlive_donation(devices, form):
    start = normal(0, w=(64, 64))["w"]
    given, batch = form(start), jnp.ones(2)
    engine = make(given, with_gradients([np.ones((64, 64))]), SGD, devices=devices)
    lazy, taken, model = engine.params, dict(engine.params), engine.model
    first = engine.step(batch)
    engine.step(batch)
    for kept in (given() if callable(given) else given, lazy[""], taken[""], model):
        np.testing.assert_array_equal(kept, start)
    assert (first["step"], batch.sum()) == (1, 2)
    assert_close(engine.params, {"": start - 2})


def test_a_loader_may_reuse_its_buffer_once_step_returns():
    engine = make({"w": np.zeros((512, 512))}, lambda m, x, key: jnp.sum(x @ m["w"] @ m["w"]) + x.mean(), SGD)
    buffer, losses = np.zeros((512, 512), np.float32), []
    for value in range(4):
        buffer[:] = value
        losses.append(engine.step(buffer)["loss"])
    assert np.array(losses).tolist() == [0, 1, 2, 3]


def test_leaf_norms_make_up_the_gradient_norm():
    grads = normal(0, a=(7, 13), b=5)
    metrics = make(
        grads,
        with_gradients(grads),
        "report.leaf_grad_norms=true",
        "optimizer.norm_backend=pallas",
        devices=3,
    ).step(ONES)
    assert_close(
        {name: metrics[f"grad_norm/{name}"] for name in grads},
        {n: np.linalg.norm(g) for n, g in grads.items()},
    )
    assert metrics["grad_norm"] == pytest.approx(np.hypot(metrics["grad_norm/a"], metrics["grad_norm/b"]))


def test_the_summary_has_a_row_for_each_leaf():
    config = "optimizer.rules=[{match: norm/*, lr_scale: 0}, {match: down/kernel, lr_scale: 2}]"
    summary = make(Net(nnx.Rngs(0)), net_loss, config, "zero.min_shard_size=50", devices=5).summary()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in summary.splitlines()}
    assert rows["up/kernel"] == "(6, 14) muon 0.0003 dim 1 over data, padded to 15 144 B"
    assert rows["down/kernel"] == "(14, 3) muon 0.0006 replicated 336 B"
    assert rows["norm/bias"] == "(14,) frozen 0 replicated 56 B"


def test_an_engine_works_under_the_callers_own_mesh():
    constant = jnp.arange(3.0)
    with jax.set_mesh(jax.make_mesh((8,), ("mine",))):
        engine = make({"w": np.ones(3)}, lambda m, x, key: jnp.sum(m["w"] * constant) * x.mean(), SGD, devices=2)
        engine.step(ONES)
        assert_close(engine.params, {"w": [1, 0, -1]})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (net_batch(0, 30), "size 30 does not divide into 4 microbatches x 2 data shards; try 24 or 32"),
        (net_batch(0, 4), "try 8$"),
        (net_batch(0, 0), "the batch has no rows"),
        ({}, "the batch has no rows"),
        (net_batch(0, 8) | {"y": np.ones(16)}, "'x' has 8, 'y' has 16"),
        (net_batch(0, 8) | {"split": "train"}, "'split' is a str"),
        (net_batch(0, 8) | {"name": np.array(["a"] * 8)}, "'name' has shape .* dtype <U1"),
    ],
)
def test_a_bad_batch_is_refused_before_the_step_compiles(compilations, batch, message):
    engine = make({"w": np.ones(2)}, net_loss, "batch.microbatches=4", devices=2)
    with pytest.raises(ConfigError, match=message):
        engine.step(batch)
    assert "jit(step)" not in compilations


def test_a_batch_must_have_the_configured_size():
    with pytest.raises(ConfigError, match=r"has 120 rows but batch.size is 16"):
        make({"w": np.ones(2)}, net_loss, "batch.size=16").step(ONES)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: w, r"the loss should be a scalar, but has shape \(2,\); reduce it with .mean\(\)"),
        (lambda w: None, "should be a scalar, but is a NoneType"),
        (lambda w: Loss(total=w.sum(), count=w), r"Loss.count should be a scalar"),
        (lambda w: (w.sum(), w), "metrics should be a dict"),
        (lambda w: (w.sum(), {"lr": 1.0}), "metric named 'lr'"),
        (lambda w: (w.sum(), {"name": "a"}), "metric 'name' should be a number"),
    ],
)
def test_a_bad_loss_is_refused_and_leaves_the_engine_whole(result, message):
    engine = make({"w": np.ones(2)}, lambda model, batch, key: result(model["w"]))
    with pytest.raises(ConfigError, match=message):
        engine.step(ONES)
    assert engine.params["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": lambda model, batch: 0}, r"called as loss_fn\(model, batch, key\)"),
        ({"optimizer": "adamw"}, "should be an Optax transformation"),
        ({"devices": 2}, "devices should be a list"),
        (
            {"config": "batch.size=30"},
            "batch.size 30 does not divide into 1 microbatches x 8 data shards; try 24 or 32",
        ),
        ({"config": "pipeline.sequence_chunks=2"}, "pipeline.sequence_chunks 2 needs the loss in parts"),
    ],
)
def test_bad_arguments_are_refused_before_anything_compiles(compilations, options, message):
    with pytest.raises(ConfigError, match=message):
        zerojax.initialize(**{"model": {"w": np.ones(2)}, "loss_fn": net_loss} | options)
    assert not compilations


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:zerojax")
def test_a_gpu_trains_as_a_cpu_does():
    grads = normal(0, square=(512, 512), wide=(256, 1024), bias=7)
    gpu, cpu = (
        zerojax.initialize(jax.tree.map(np.zeros_like, grads), with_gradients(grads), devices=jax.devices(platform)[:1])
        for platform in ("gpu", "cpu")
    )
    assert float(gpu.step(ONES)["grad_norm"]) == pytest.approx(float(cpu.step(ONES)["grad_norm"]), rel=0.01)
    for path, expected in cpu.params.items():
        assert np.linalg.norm(gpu.params[path] - expected) < 0.05 * np.linalg.norm(expected)


def test_an_interrupt_inside_a_step_leaves_a_whole_engine():
    engine = make({"w": np.zeros(4, np.float32)}, with_gradients({"w": np.ones(4)}), SGD, devices=2)
    step = engine._program.step
    engine._program.step = lambda *arguments: (step(*arguments), signal.raise_signal(signal.SIGINT))[0]
    with pytest.raises(KeyboardInterrupt):
        engine.step(ONES)
    engine._program.step = step
    assert (engine.step(ONES)["step"], engine.rows_seen, engine.params["w"].tolist()) == (2, 240, [-2] * 4)


def test_in_a_notebook_the_summary_is_a_table_whose_names_stay_text():
    weights = {"<script>&": np.zeros(4, np.float32)}
    page = ElementTree.fromstring(make(weights, with_gradients(weights)).summary()._repr_html_())
    assert [cell.text for cell in page.find("table/tbody/tr")][:3] == ["<script>&", "(4,)", "adamw"]
