"""The public layer in a user's model, against a plain loop over the experts on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from tests import reference
from tests.common import SGD, assert_close, assert_same_bits, collectives, make
from tests.experts.reference import WIDTH, Net, batch_of, build, net_loss, plain_layer, plain_loss, weights_of
from zerojax import ConfigError, Sum, Unit
from zerojax.engine.initialize import prepare
from zerojax.models import MixtureOfExperts
from zerojax.params.trees import by_path

UP = "blocks/0/routed_experts/up/kernel"


def plain_step(weights, batch, **options):
    """The loss, the loads, and the weights after `SGD`."""
    function = jax.jit(jax.value_and_grad(functools.partial(plain_loss, **options), has_aux=True))
    (loss, loads), grads = function(weights, batch)
    after = {path: weights[path] - grads[path] for path in weights}
    for layer, load in enumerate(np.asarray(loads)):
        if (path := f"blocks/{layer}/routing_bias") in weights:
            after[path] = weights[path] + 1e-3 * np.sign(load.mean() - load)
    return float(loss), loads, after


def check_step(model, batch, *config, devices, **options):
    loss, loads, after = plain_step(weights_of(model), batch, **options)
    engine = make(model, net_loss, SGD, *config, devices=devices)
    metrics = engine.step(batch)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_array_equal(metrics["expert_load"], loads)
    assert_close(engine.params, after)
    return metrics


def to_one_expert(model, batch):
    """Expert 1 gets every token."""
    model.first.bias[...] = jnp.full(WIDTH, 1.5)
    model.blocks[0].router.kernel[...] = (model.blocks[0].router.kernel[...] / 20).at[:, 1].set(0.1)
    return model, batch


@pytest.mark.sampled
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("devices", "config", "options"),
    [
        (8, ["mesh={expert: 2, tensor: 2}", "batch.microbatches=2"], {"hidden": 5, "shared": 1, "lora": 2}),
        (8, ["mesh={expert: 2, context: 2}", "pipeline.stages=2", "batch.microbatches=2"], {"layers": 2}),
        (4, ["mesh={expert: 2}", "layers.remat=full", "zero.offload_params=true"], {"layers": 2}),
        (1, ["batch.microbatches=4"], {"renormalize": False}),
        (8, ["mesh={expert: 4, replicas: 2}", "zero.stage=1"], {"kernel": "ragged_dot", "active": 3}),
        (3, ["layers.remat=dots"], {"layers": 2, "experts": 5}),
    ],
)
def test_any_layout_gives_the_loops_loss_gradients_and_bias(devices, config, options):
    plain = {name: options[name] for name in ("active", "renormalize") if name in options}
    check_step(build(routing_bias=True, **options), batch_of(24, 7), *config, devices=devices, **plain)


def test_no_token_is_dropped_when_all_choose_one_expert():
    model, batch = to_one_expert(build(active=1, renormalize=False), batch_of(8, 9))
    metrics = check_step(model, batch, "mesh.expert=4", devices=4, active=1, renormalize=False)
    assert metrics["expert_load"].tolist() == [[0, batch["mask"].sum(), 0, 0]]


@pytest.mark.slow
def test_muon_takes_each_expert_where_it_lies_and_leaves_idle_and_frozen_ones_alone():
    model, batch = to_one_expert(build(), batch_of(8, 9))
    model.blocks[0].router.kernel[...] = model.blocks[0].router.kernel[...].at[:, 3].set(-0.1)
    before = weights_of(model)
    _, loads, after_sgd = plain_step(before, batch)
    assert loads[0, 3] == 0 < loads[0, 0]
    rule = {"match": "*/routed_experts/*", "except_experts": [1, 2, 3], "lr_scale": 0}
    config = {"optimizer": {"lr": 0.1, "clip_norm": 0, "rules": [rule]}, "mesh": {"expert": 4}}
    engine = make(model, net_loss, config, devices=4)
    assert engine.update_specs["blocks/0/router/kernel"].group == "adamw"
    engine.step(batch)
    moved = (before[UP] - engine.params[UP]) / (0.1 * 0.2 * WIDTH**0.5)
    assert_same_bits(engine.params[UP][::3], before[UP][::3])
    for expert in (1, 2):
        np.testing.assert_allclose(
            moved[expert], reference.orthogonalize((before[UP] - after_sgd[UP])[expert]), atol=2e-3
        )
    # No piece of an expert's matrices, of 8 by 6, leaves its device.
    moves = [result for kind, result in collectives(engine.lower(batch).compile().as_text()) if kind != "all-reduce"]
    assert moves
    assert not re.search(r"[\[,]6[,\]]", " ".join(moves))


@pytest.mark.slow
def test_a_linen_model_with_its_own_optimizer_gets_sharded_experts_and_a_bias_that_moves_in_bfloat16():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return nnx.bridge.to_linen(MixtureOfExperts, WIDTH, 6, experts=4, active=2, routing_bias=True, name="moe")(
                x
            )

    def loss_fn(variables, batch, key):
        y, routing = Model().apply(variables, batch["x"])
        return jnp.sum(y**2), {"load": Sum(routing.load)}

    batch = batch_of(8, 600)
    variables = jax.jit(Model().init)(jax.random.key(0), batch["x"])
    config = ["mesh.expert=2", "precision.compute=bfloat16", "batch.microbatches=2"]
    engine = make(variables, loss_fn, *config, devices=4, optimizer=optax.adam(0.1))
    assert "dim 0 over expert" in engine.summary()
    load = np.asarray(engine.step(batch)["load"])
    weights = {path.removeprefix("params/moe/"): x for path, x in by_path(variables).items()}
    np.testing.assert_array_equal(load, plain_layer(weights, batch["x"], np.ones((8, 600)))[3])
    np.testing.assert_allclose(engine.params["moe/routing_bias"], 1e-3 * np.sign(load.mean() - load))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["mesh.expert=3"], "mesh.expert 3 does not divide the data axis"),
        (["mesh.expert=8"], r"does not divide the 4 experts of blocks/0/.*try one of \[1, 2, 4\]"),
        (["precision.accumulate=bfloat16"], "routing bias needs exact counts"),
        (["optimizer.rules=[{match: '*', experts: 1, lr_scale: 0}]"], "picks experts, but .* has none"),
        (["optimizer.rules=[{match: '*/routed_experts/*', experts: 4, lr_scale: 0}]"], "from 0 to 3"),
        (["optimizer.rules=[{match: '*/routed_experts/*', layers: ':1', lr_scale: 0}]"], "first dim .* is its experts"),
        (["mesh.experts=2"], "did you mean 'mesh.expert'"),
        (["model.experts=4"], "experts needs model.architecture mixtral or qwen3_moe"),
        (["model={architecture: mixtral, experts: 1}"], "2 active_experts are more than 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        prepare(lambda: Net(routing_bias=True), net_loss, config)


def test_mesh_expert_needs_experts():
    with pytest.raises(ConfigError, match="needs a model with experts"):
        prepare({"w": np.ones((2, 2))}, net_loss, "mesh.expert=2")


@pytest.mark.parametrize(
    ("options", "shape", "use", "message"),
    [
        ({"active": 2.0}, (2, 3), None, "needs integers.*active=2.0"),
        ({"lora": {"targets": ["query"]}}, (2, 3), None, "one of the targets gate, up and down"),
        ({"lora": {"r": 2}}, (2, 3), None, "unknown key 'model.lora.r'"),
        ({}, (6,), lambda routing: routing.balance_total, "a single token; use routing_bias"),
        ({}, (2, 3), lambda routing: routing.block_sums(Unit(0, 0, 0, past=0, layer=0), 1), "needs earlier"),
    ],
)
def test_mistakes_with_the_layer_are_refused(options, shape, use, message):
    def run():
        layer = MixtureOfExperts(WIDTH, 6, **{"experts": 4, "active": 2, **options}, rngs=nnx.Rngs(0))
        use(layer(jnp.ones((*shape, WIDTH)))[1])

    with pytest.raises(ConfigError, match=message):
        jax.eval_shape(run)
