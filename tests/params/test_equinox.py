"""Equinox models, against a loop written with Equinox's own filters."""

import equinox as eqx
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.common import SGD, assert_close, make
from tests.fixtures.version_1_equinox import BATCH, FOLDER, build, loss_fn
from zerojax import ConfigError, Loss
from zerojax.params.spec import Matrix
from zerojax.params.trees import by_path


def returning_the_state_alone(pair, x, key):
    loss = loss_fn(pair, x, key)
    return Loss(total=loss.total, count=loss.count, state=loss.state[1])


@pytest.mark.parametrize(
    ("model", "loss"), [(build(dropout=0.0), loss_fn), (lambda: build(dropout=0.0), returning_the_state_alone)]
)
def test_the_weights_and_the_statistics_are_those_of_a_plain_loop(model, loss):
    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(net, state):
        result = loss_fn((net, state), BATCH, jax.random.key(0))
        return result.total / result.count, result.state[1]

    engine, (net, state) = make(model, loss, SGD, devices=2), build(dropout=0.0)
    for _ in range(2):
        engine.step(BATCH)
        grads, state = gradient(net, state)
        net = eqx.apply_updates(net, jax.tree.map(np.negative, grads))
    assert_close(*(by_path(eqx.filter(pair, eqx.is_array)) for pair in (engine.model, (net, state))))

    at_rest = loss_fn((eqx.nn.inference_mode(net), state), BATCH[:3], jax.random.key(0))
    assert engine.evaluate(BATCH[:3])["loss"] == pytest.approx(float(at_rest.total) / 3, rel=1e-4)


def test_settings_are_not_trained_and_a_linear_layer_is_out_by_in():
    engine = make(build, loss_fn, "optimizer.weight_decay=0.5")
    assert set(engine.params) == {"0/linear/weight", "0/norm/weight", "0/norm/bias"}
    assert engine.model[0].dropout.p == 0.1
    assert engine.update_specs["0/linear/weight"].matrix == Matrix((1,), (0,))


def test_a_rule_for_a_setting_is_refused():
    with pytest.raises(ConfigError, match=r"the pattern '\*/p' matches no parameter"):
        make(build, loss_fn, {"optimizer": {"rules": [{"match": "*/p", "lr_scale": 0}]}})


def test_statistics_that_are_dropped_in_training_mode_are_refused():
    def dropping(*arguments):
        return loss_fn(*arguments).total

    with pytest.raises(ConfigError, match="the loss drops its new values of 1/"):
        make(build, dropping).step(BATCH)
    assert "layers" in make(lambda: eqx.nn.inference_mode(build()), dropping).summary(BATCH)


def test_a_checkpoint_of_the_release_that_trained_the_settings_and_statistics_opens(caplog):
    weights, state = (ocp.StandardCheckpointer().restore(FOLDER / "1" / item) for item in ("weights", "state"))
    engine = make(build(seed=1), loss_fn, "optimizer.name=adamw", devices=2)
    assert engine.load(FOLDER) == 1
    loaded = by_path(engine.model)
    assert weights.pop("0/dropout/p") < loaded["0/dropout/p"] == 0.1
    assert len(weights) == 5
    assert_close({path: loaded[path] for path in weights}, weights, 0)
    moments = by_path(engine.state.optimizer)
    saved = [value for name, value in state.items() if name.startswith("optimizer/0/linear/weight/") and value.ndim]
    assert_close(dict(enumerate(x for path, x in moments.items() if "linear" in path)), dict(enumerate(saved)), 0)
    assert "keep the model's own values: 0/dropout/p" in caplog.text
