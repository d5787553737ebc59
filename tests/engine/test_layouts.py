"""Layout never changes the result."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests import reference
from tests.common import SGD, Net, assert_close, assert_same_bits, make, net_loss, normal
from zerojax import Loss

START = {name: value / 6 for name, value in normal(0, a=(64, 48), b=(63, 17), c=(5, 3), bias=3).items()}


def row_losses(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["a"])
    hidden = jnp.tanh(jnp.concatenate([hidden, batch["x"][:, :15]], axis=1) @ params["b"])
    return jnp.sum(
        (hidden[:, :15].reshape(-1, 3, 5) @ params["c"] + params["bias"] - hidden[:, -1:, None]) ** 2, (1, 2)
    )


def mean_loss(params, batch):
    return jnp.sum(row_losses(params, batch) * batch["weight"]) / jnp.sum(batch["weight"])


def counted_loss(params, batch, key):
    return Loss(total=jnp.sum(row_losses(params, batch) * batch["weight"]), count=jnp.sum(batch["weight"]))


def batch(seed):
    weight = np.random.default_rng(seed).integers(0, 100, size=480) * (
        np.arange(480) % 4
    )  # one microbatch counts nothing
    return normal(seed, x=(480, 64)) | {"weight": weight}


BATCHES = [batch(seed) for seed in range(3)]


@functools.cache
def expected():
    return reference.train(START, mean_loss, BATCHES, lr=0.02, muon="ab", weight_decay=0.1, clip=0.5)


def check_against_the_reference(*config, devices):
    settings = {"optimizer": {"lr": 0.02, "weight_decay": 0.1, "clip_norm": 0.5}}
    engine = make(START, counted_loss, settings, *config, devices=devices)
    logs = [(metrics["loss"], metrics["grad_norm"]) for metrics in map(engine.step, BATCHES)]
    np.testing.assert_allclose(logs, expected()[1], rtol=2e-5)  # the norm shows a wrong scale, which Muon hides
    assert_close(engine.params, expected()[0], 2e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("stage", "devices", "microbatches"),
    [*itertools.product(range(4), (1, 2, 3, 5, 8), (1, 4))],
)
def test_muon_and_adamw_give_the_one_device_result(stage, devices, microbatches):
    check_against_the_reference(f"zero.stage={stage}", f"batch.microbatches={microbatches}", devices=devices)


@pytest.mark.sampled
@pytest.mark.parametrize(("stage", "devices", "replicas"), [(3, 6, 2), (1, 8, 4), (2, 3, 3)])
def test_replicas_give_the_one_device_result(stage, devices, replicas):
    check_against_the_reference(
        f"zero.stage={stage}", f"mesh.replicas={replicas}", "batch.microbatches=2", devices=devices
    )


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(6))
def test_a_random_layout_gives_the_raw_gradient_of_a_random_model(seed):
    random = np.random.default_rng(seed)
    widths = random.integers(1, 40, size=4)
    start = normal(seed, **{f"w{i}": widths[i : i + 2] for i in range(3)}, unused=(16, 0), gain=())
    devices, microbatches = int(random.integers(2, 9)), int(random.integers(1, 4))
    x = normal(seed, x=(devices * microbatches * 2, widths[0]))["x"]

    def loss_fn(params, x, key=None):
        return params["gain"] * jnp.mean(jnp.tanh(jnp.tanh(x @ params["w0"]) @ params["w1"]) @ params["w2"])

    zero = {"stage": seed % 4, "min_shard_size": int(random.integers(200))}
    engine = make(start, loss_fn, SGD, {"zero": zero, "batch": {"microbatches": microbatches}}, devices=devices)
    engine.step(x)
    assert_close(
        {path: start[path] - after for path, after in engine.params.items()},
        jax.jit(jax.grad(loss_fn))(start, x),
    )


@pytest.mark.parametrize(("devices", "microbatches"), [(2, 1), (1, 2)])
def test_rows_of_10_and_100_tokens_give_the_total_over_110(devices, microbatches):
    def loss_fn(params, batch, key):
        total, count = jnp.sum(params["w"] * batch["value"] * batch["tokens"]), batch["tokens"].sum()
        return Loss(total=total, count=count, metrics={"mean": total / count})

    engine = make({"w": np.ones(())}, loss_fn, SGD, f"batch.microbatches={microbatches}", devices=devices)
    metrics = engine.step({"tokens": np.array([10, 100]), "value": np.array([1.0, 2.0])})
    assert [metrics["loss"], metrics["mean"], 1 - engine.params["w"]] == pytest.approx([210 / 110] * 3)


def test_one_seed_gives_the_same_initial_weights_on_any_layout():
    first, *others = (
        dict(make(lambda: Net(nnx.Rngs(3)), net_loss, f"zero.stage={stage}", devices=devices).params)
        for stage, devices in [(0, 1), (3, 8), (3, 5), (1, 3)]
    )
    for other in others:
        assert_same_bits(other, first)
    np.testing.assert_allclose(first["up/kernel"], Net(nnx.Rngs(3)).up.kernel[...], atol=1e-7)


@pytest.mark.parametrize("stage", range(4))
def test_bfloat16_compute_keeps_float32_master_weights(stage):
    def loss_fn(params, x, key):
        assert params["w"].dtype == jnp.bfloat16
        return jnp.sum(params["w"].astype(jnp.float32)) * x.mean()

    config = [SGD, "optimizer.lr=1e-3", "precision.compute=bfloat16", f"zero.stage={stage}"]
    engine = make({"w": np.ones((7, 5))}, loss_fn, *config, devices=2)
    losses = [float(engine.step(np.ones(2))["loss"]) for _ in range(5)]
    # Each update is too small for bfloat16 to hold, but they add up, and the loss then sees them.
    assert losses == [35 * float(jnp.bfloat16(1 - 1e-3 * step)) for step in range(5)]
    assert_close(engine.params, {"w": np.full((7, 5), 0.995)}, 1e-6)
