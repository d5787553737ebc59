"""The built-in models under tensor parallelism, against their own gradients on one device."""

import jax
import numpy as np
import pytest

from tests.common import SGD, assert_close, bytes_on_fullest_device, make
from tests.models.test_llama import build
from tests.pipeline.test_llama import batch_of, gradient, layout, model_of, unpipelined
from zerojax import ConfigError, load_config
from zerojax.models import language_model_loss
from zerojax.sharding.mesh import abstract_mesh

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("devices", "config", "tied"),
    [
        (8, ["mesh.tensor=4"], True),  # more shards than key heads, and a vocabulary that does not divide
        pytest.param(2, ["mesh.tensor=2", "zero.stage=0"], False, marks=slow),
        pytest.param(8, ["mesh.tensor=2", layout(2, 2, 2)], False, marks=slow),
    ],
)
def test_the_loss_and_every_gradient_are_those_of_one_device(devices, config, tied):
    loss, grads = unpipelined(2, tied, 4, 8)
    engine = make(model_of(2, tied), language_model_loss, SGD, config, devices=devices)
    metrics, ours = gradient(engine, batch_of(4, 8))
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert_close(ours, grads)


@slow
def test_muon_takes_whole_matrices_and_the_weights_are_split_at_stage_0():
    alone, split = (
        make(model_of(2, False), language_model_loss, "optimizer.lr=0.02", "optimizer.eps=1e-2", *config, devices=count)
        for config, count in (([], 1), (["mesh.tensor=2", "zero.stage=0"], 4))
    )
    for engine in (alone, split):
        engine.step(batch_of(4, 8))
    assert_close(split.params, alone.params, 1e-4)
    assert bytes_on_fullest_device(split.state.params) < 0.6 * bytes_on_fullest_device(alone.state.params)
    assert "dim 2 over tensor" in split.summary()


def test_a_tensor_group_is_neighbouring_devices():
    engine = make({"w": np.ones(2)}, lambda *_: 0.0, "mesh.tensor=2", "mesh.context=2", devices=8)
    assert dict(engine.mesh.shape) == {"replica": 1, "pipeline": 1, "data": 2, "context": 2, "tensor": 2}
    assert list(engine.mesh.devices.flat) == jax.devices()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["mesh.tensor=3"], r"mesh.tensor 3 does not divide the 8 devices; try one of \[1, 2, 4, 8\]"),
        (["mesh.tensor=4", "mesh.context=4"], r"mesh.context 4 .* 2 devices that mesh.tensor 4 leaves of 8.*\[1, 2\]"),
        (["mesh.tensor=4", "mesh.shards=4"], r"mesh.shards 4 x mesh.tensor 4 .* one of \[1, 2\]"),
    ],
)
def test_axes_that_do_not_divide_the_devices_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        abstract_mesh(load_config(*settings).mesh, 8, 1)


def test_heads_that_do_not_divide_stay_whole_and_the_summary_names_a_size_that_does():
    summary = make(lambda: build(), language_model_loss, "mesh.tensor=8", devices=8).summary(batch_of(4, 8))
    assert "mesh.tensor 8 does not divide the heads or the width before layers/attention/out/kernel" in summary
    assert "try mesh.tensor 4" in summary
