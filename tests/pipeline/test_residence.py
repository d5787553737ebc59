"""Layers that stay in running order between steps, against the same run on one device."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import assert_close, make, normal
from zerojax.plan.traffic import traffic

MODEL = {"h": [normal(seed, up=(8, 12), down=(12, 8)) for seed in range(7)], "head": normal(9, x=(8, 72))["x"]}
INTERLEAVED = ["pipeline.stages=2", "pipeline.schedule=interleaved"]
CONFIG = {
    "batch.microbatches": 2,
    "ema.decay": 0.5,
    "report.leaf_grad_norms": True,
    "optimizer": {"name": "adamw", "lr": 0.02, "eps": 1e-2, "rules": [{"match": "h/2/*", "lr_scale": 0.25}]},
}


def plain(model, x, key):
    for layer in model["h"]:
        x = x + jnp.tanh(x @ layer["up"] / 3) @ layer["down"] / 3
    return jnp.mean((x @ model["head"]) ** 2) / 9


def with_a_penalty(model, x, key):
    """It reads the stacks outside the stages."""
    return jnp.log(plain(model, x, key)) + sum(i * (layer["up"] ** 2).mean() for i, layer in enumerate(model["h"]))


def batch(seed):
    return normal(seed, x=(8, 8))["x"]


@pytest.mark.parametrize(
    ("loss_fn", "devices", "layout", "shares"),
    [
        (plain, 4, ["pipeline.stages=2"], "layers 5+2"),
        pytest.param(with_a_penalty, 2, INTERLEAVED, " then ", marks=pytest.mark.slow),
        pytest.param(plain, 6, ["pipeline.stages=3", "zero.stage=1"], "layers 3+3+1", marks=pytest.mark.slow),
    ],
)
def test_training_reading_setting_and_resuming_are_those_of_one_device(tmp_path, loss_fn, devices, layout, shares):
    staged, alone = make(MODEL, loss_fn, CONFIG, *layout, devices=devices), make(MODEL, loss_fn, CONFIG)
    assert shares in staged.summary(batch(0))
    for seed in range(2):
        assert_close(staged.step(batch(seed)), alone.step(batch(seed)))
    before = staged.params
    for engine in staged, alone:
        engine.step(batch(2))
        engine.set_params({"h/5/up": MODEL["h"][0]["up"]})
        engine.step(batch(3))
    assert not np.allclose(before["h/4/up"], staged.params["h/4/up"])
    assert_close(staged.ema_params, alone.ema_params)
    staged.step(batch(4))
    staged.save(tmp_path)
    staged.wait()
    alone.load(tmp_path)
    assert_close(staged.step(batch(5)), alone.step(batch(5)))
    assert_close(staged.evaluate(batch(6)), alone.evaluate(batch(6)))
    assert_close(staged.params, alone.params)


def test_with_virtual_stages_only_activations_pass_between_the_stages():
    engine = make(MODEL, plain, CONFIG, *INTERLEAVED, devices=2)
    sent = traffic(engine.lower(batch(0)).compile().as_text(), 2)["collective-permute"]
    assert sent.bytes == 2 * engine.schedule.ticks * batch(0).nbytes / 2
