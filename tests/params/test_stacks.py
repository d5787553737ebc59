"""A list of like layers is stored as stacks, and nothing that a user sees shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.common import SGD, assert_close, assert_same_bits, collectives, make, normal
from zerojax import read_manifest
from zerojax.params.trees import by_path

X = normal(99, x=(8, 6))["x"]
STAGES = ["pipeline.stages=2", "batch.microbatches=2"]
OFFLOAD = ["zero.offload_params=true", "zero.offload_optimizer=true"]


def tower(layers, seed=0):
    blocks = [normal(seed + index, up=(6, 10), down=(10, 6), gain=()) for index in range(layers)]
    return jax.tree.map(lambda x: np.float32(0.3) * x, {"h": blocks} | normal(seed + 50, head=(6, 3)))


def loss_fn(model, x, key):
    for layer in model["h"]:
        x = x + layer["gain"] * jnp.tanh(x @ layer["up"]) @ layer["down"]
    return jnp.mean(jnp.sin(x @ model["head"]))


def rules(*each):
    return {"optimizer": {"rules": list(each)}}


@pytest.mark.sampled
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("config", [*(f"zero.stage={stage}" for stage in range(4)), "pipeline.stages=2"])
def test_the_step_does_not_grow_with_the_depth(optimizer, config):
    def operations(layers):
        engine = make(tower(layers), loss_fn, f"optimizer.name={optimizer}", config, "ema.decay=0.9", devices=4)
        return engine.lower(X).as_text().count(" = ")

    assert operations(48) <= 1.1 * operations(12)


@pytest.mark.sampled
@pytest.mark.parametrize(("devices", "config"), [(4, STAGES), (1, []), (3, ["zero.stage=1"]), (2, OFFLOAD)], ids=str)
def test_rules_for_single_layers_give_what_optax_gives(devices, config):
    """Lamb takes a norm of each parameter, which must not become that of its stack."""
    model, x, scales = tower(5), X[:6] if devices == 3 else X, {"h/1/up": 0.0, "h/2/up": 0.5, "h/3/gain": 2.0}
    settings = {"optimizer": {"name": "lamb", "lr": 0.1, "eps": 1e-3, "clip_norm": 0, "weight_decay": 0.1}}
    chosen = rules(*({"match": path, "lr_scale": scale} for path, scale in scales.items()))
    engine = make(model, loss_fn, settings, chosen, config, "report.leaf_grad_norms=true", devices=devices)
    lamb = optax.lamb(0.1, *engine.config.optimizer.betas, eps=1e-3, weight_decay=0.1)
    grads = jax.grad(loss_fn)(model, x, None)
    updates = by_path(lamb.update(grads, lamb.init(model), model)[0])
    metrics = engine.step(x)
    expected = {path: weight + scales.get(path, 1) * updates[path] for path, weight in by_path(model).items()}
    assert_close(engine.params, expected)
    assert_close(by_path(engine.model), expected)
    assert metrics["grad_norm/h/3/down"] == pytest.approx(np.linalg.norm(grads["h"][3]["down"]), rel=1e-5)
    assert engine.update_specs["h/2/up"].lr_scale == 0.5
    assert len(engine.state.params) < len(expected) / 2


def test_a_checkpoint_has_each_layer_by_its_path_and_opens_under_other_rules(tmp_path):
    """Layer 1 is frozen at first, so that its moments start later than those of the stack that it joins."""
    adamw, frozen = ["optimizer.name=adamw", "ema.decay=0.5"], rules({"match": "h/1/*", "lr_scale": 0})
    first = make(tower(4), loss_fn, adamw, frozen, STAGES, devices=4)
    first.step(X)
    first.save(tmp_path)
    first.wait()
    assert read_manifest(tmp_path).arrays["weights"].keys() == by_path(tower(4)).keys()
    stacked, apart = (make(tower(4, 7), loss_fn, adamw, more, devices=2) for more in ([], ["layers.path=null"]))
    for engine in (stacked, apart):
        engine.load(tmp_path)
        assert_same_bits(dict(engine.params), dict(first.params))
        engine.step(X)
    assert (len(stacked.state.params), len(apart.state.params)) == (4, 13)
    assert_close(stacked.params, apart.params)
    assert_close(stacked.ema_params, apart.ema_params)


@pytest.mark.parametrize("config", [STAGES, ["zero.stage=1", "precision.compute=bfloat16"]], ids=str)
def test_some_layers_can_be_loaded_or_set_while_the_others_stay(tmp_path, config):
    small = make(tower(2, 7), loss_fn, SGD)
    small.save(tmp_path)
    small.wait()
    engine = make(tower(3), loss_fn, SGD, config, devices=4)
    engine.load(tmp_path, weights_only=True, strict=False)
    engine.set_params({"h/1/up": np.ones((6, 10)), "h/2/gain": 2.0})
    expected = tower(2, 7)
    expected["h"].append(tower(3)["h"][2] | {"gain": np.float32(2)})
    expected["h"][1]["up"] = np.ones((6, 10), np.float32)
    assert_close(engine.params, by_path(expected), 0)
    assert engine.evaluate(X)["loss"] == pytest.approx(float(loss_fn(expected, X, None)), abs=0.03)


def scanned_loss(model, x, key):
    def trip(x, layer):
        return x + jnp.tanh(x @ layer["up"]) @ layer["down"], None

    return jnp.mean(jnp.sin(jax.lax.scan(trip, x, model["h"])[0]))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_layers_weights_never_leave_their_stages(is_scanned):
    model = tower(4)
    if is_scanned:
        model["h"] = jax.tree.map(lambda *layers: np.stack(layers), *model["h"])
    engine = make(model, scanned_loss if is_scanned else loss_fn, "optimizer.name=adamw", STAGES, devices=2)
    moved = [types for _, types in collectives(engine.lower(X).compile().as_text())]
    assert moved
    assert not [types for types in moved if "10" in types or "5," in types or ",5]" in types]


def test_layers_that_the_tensor_axis_splits_differently_are_stacked_apart():
    def chain(model, x, key):
        for kernel in model:
            x = jnp.tanh(x @ kernel)
        return jnp.mean(x**2)

    model = list(normal(0, a=(6, 6), b=(6, 6), c=(6, 6), d=(6, 6)).values())
    alone, split = (make(model, chain, "optimizer.name=adamw", f"mesh.tensor={n}", devices=n) for n in (1, 2))
    for engine in (alone, split):
        engine.step(X)
    assert sorted(stack.sharding.spec.index("tensor") for stack in split.state.params.values()) == [1, 2]
    assert_close(split.params, alone.params)
