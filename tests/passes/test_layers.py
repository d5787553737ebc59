"""Losses that use their layers in unusual ways, and what the rewritten step holds."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import SGD, assert_close, make, normal
from zerojax import ConfigError
from zerojax.params.trees import by_path

LAYERS = 4
MODEL = jax.tree.map(
    lambda x: 0.4 * x, {"lift": normal(9, w=(5, 8)), "h": [normal(i, up=(8, 12), down=(12, 8)) for i in range(LAYERS)]}
)
MODEL["h"][0] |= normal(8, gate=8)
BATCH = normal(10, x=(8, 5))["x"]


def block(layer, x):
    return x + jnp.tanh(x @ layer["up"]) @ layer["down"]


def tower(model, x, key=None, block=lambda index, layer, x: block(layer, x)):
    x = x @ model["lift"]["w"]
    for index, layer in enumerate(model["h"]):
        x = block(index, layer, x)
    return jnp.mean(jnp.sin(x))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scale_gradient(factor, x):
    return x


scale_gradient.defvjp(lambda factor, x: (x, None), lambda factor, _, grad: (factor * grad,))


def with_auxiliary_losses(model, x, key):
    x, total = x @ model["lift"]["w"], 0
    for layer in model["h"]:
        x = block(layer, x)
        total += 0.1 * jnp.mean(x**2)
    return jnp.mean(jnp.sin(x)) + total


def with_normalised_weights(index, layer, x):
    return block(jax.tree.map(lambda w: w / jnp.linalg.norm(w), layer), x)


def with_a_gate_kept_in_the_first_layer(model, x, key):
    gate = jnp.tanh(model["h"][0]["gate"])
    return tower(model, x, block=lambda index, layer, x: x + (block(layer, x) - x) * gate)


def with_complex_products(index, layer, x):
    return block(layer, x) + 0.1 * jnp.fft.irfft(jnp.fft.rfft(x, axis=0) @ layer["up"][:, :8], axis=0)


LOSSES = {  # each with the reason for which stages refuse it
    "penalty": (lambda m, x, key: tower(m, x) + 0.1 * sum(jnp.sum(w**2) for w in jax.tree.leaves(m)), None),
    "auxiliary": (with_auxiliary_losses, None),
    "backward differs": (functools.partial(tower, block=lambda i, w, x: block(w, scale_gradient(1 + i, x))), None),
    "derived weights": (functools.partial(tower, block=with_normalised_weights), None),
    "shared gate": (with_a_gate_kept_in_the_first_layer, None),
    "complex": (functools.partial(tower, block=with_complex_products), None),
    "reversed": (lambda m, x, key: tower(m | {"h": m["h"][::-1]}, x), None),
    "twice": (lambda m, x, key: tower(m, x) * tower(m, -2 * x), "runs h/0, h/1, h/2, h/3 more than once"),
}


def check(loss_fn, *config, devices):
    loss, grads = jax.jit(jax.value_and_grad(loss_fn))(MODEL, BATCH, None)
    engine = make(MODEL, loss_fn, SGD, *config, devices=devices)
    expected = by_path(jax.tree.map(jnp.subtract, MODEL, grads)) | {"loss": loss}
    assert_close({"loss": engine.step(BATCH)["loss"], **engine.params}, expected)
    return engine


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("stages", [1, 2])
def test_the_gradient_is_that_of_the_loss_as_it_is_written(name, stages):
    loss_fn, refusal = LOSSES[name]
    if refusal and stages > 1:
        with pytest.raises(ConfigError, match=refusal):
            check(loss_fn, "pipeline.stages=2", devices=4)
    else:
        assert re.search(r"layers: \d+ from h/\d", check(loss_fn, f"pipeline.stages={stages}", devices=4).summary())


def lowered(*config, loss_fn=tower, devices=1):
    return make(MODEL, loss_fn, SGD, *config, devices=devices).lower(BATCH).as_text()


def test_remat_says_how_many_products_run_again():
    counts = [lowered(f"layers.remat={remat}").count("stablehlo.dot_general") for remat in ("none", "dots", "full")]
    assert counts == [6 + 2, 6 + 2, 7 + 2]  # nothing reads a block's last product again


@pytest.mark.parametrize("devices", [1, 2])
def test_frozen_first_layers_have_no_backward_pass(devices):
    """The frozen and the trained layers are two scans, each with two products forward."""
    rules = {"optimizer.rules": [{"match": "lift/w", "lr_scale": 0}, {"match": "h/[01]/*", "lr_scale": 0}]}
    assert lowered(rules, devices=devices).count("stablehlo.dot_general") == 1 + 2 * 2 + 4


@pytest.mark.parametrize("config", [[], ["zero.stage=1"], ["pipeline.stages=2"]])
def test_offloaded_inputs_are_placed_in_host_memory(config):
    def for_a_gpu(*offload):
        engine = make(MODEL, tower, SGD, *config, *offload, devices=2)
        with jax.set_mesh(engine.mesh):
            traced = engine._program.jit_step().trace(engine._state, BATCH)
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert "pinned_host" not in for_a_gpu()
    assert "pinned_host" in for_a_gpu("layers.offload=true")


def test_no_activation_is_gathered_and_no_weight_is_whole_for_all_layers():
    batch = normal(0, x=(56, 5))["x"]
    text = make(MODEL, tower, SGD, devices=4).lower(batch).compile().as_text()
    gathered = set(re.findall(r"f32\[([\d,]+)\]\S* all-gather", text))
    assert gathered
    assert gathered <= {"5,8", "8,12", "12,8", "1,8,12", "1,12,8"}
    assert not re.search(rf"f32\[{LAYERS},(8,12|12,8)\]", text)


@pytest.mark.parametrize(("layers", "zero"), [(4, 3), (3, 3), (4, 1)])
def test_layers_reach_their_stages_without_being_whole_on_the_way(layers, zero, capfd):
    def loss_fn(kernels, x, key):
        for kernel in kernels:
            x = jnp.tanh(jnp.einsum("bd,dhk->bhk", x, kernel)).reshape(x.shape)
        return jnp.mean(x**2)

    model = [np.ones((32, 4, 8), np.float32) for _ in range(layers)]
    engine = make(model, loss_fn, SGD, "pipeline.stages=2", f"zero.stage={zero}", devices=4)
    text = engine.lower(np.ones((8, 32), np.float32)).compile().as_text()
    assert not re.search(r"f32\[[34],32,4,8\]", text)
    assert "Involuntary" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_pattern_names_layers_that_have_no_numbers():
    model = {"lift": MODEL["lift"], "body": dict(zip(["a", "b", "c", "d"], MODEL["h"], strict=True))}

    def summary(*config):
        engine = make(model, lambda m, x, key: tower(m | {"h": m["body"].values()}, x), *config, devices=2)
        engine.lower(BATCH)
        return engine.summary()

    assert "none found; the loss runs as it is written, since no paths differ only in a number" in summary()
    assert "4 from body/a to body/d; 4 of 4 scanned" in summary("layers.path=body/*")
    with pytest.raises(ConfigError, match="'body' gives no layers that the loss runs one after another"):
        summary("layers.path=body")
    with pytest.warns(UserWarning, match="layers.remat and layers.offload have no effect"):
        summary("layers.remat=full")
    with pytest.raises(ConfigError, match=r"no layers were found in the loss; set layers.path"):
        summary("pipeline.stages=2")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["layers.path=blocks/*"], r"layers.path 'blocks/\*' matches no part of the model.* such as 'h/\*'"),
        (["layers.path=null", "layers.remat=full"], "layers.remat needs the model's layers, and layers.path is null"),
        (["pipeline.sequence_chunks=2"], "pipeline.sequence_chunks 2 needs .*Pipeline"),
        (["pipeline.stages=8"], "pipeline.stages 8 is more than the model's 4 layers"),
    ],
)
def test_settings_that_cannot_work_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        make(MODEL, tower, *config, devices=8).lower(BATCH)


def test_a_layer_with_side_effects_runs_once():
    calls = []

    def counted(index, layer, x):
        jax.experimental.io_callback(lambda: calls.append(index), None)
        return block(layer, x)

    engine = make(MODEL, functools.partial(tower, block=counted), "layers.remat=full")
    with pytest.warns(UserWarning, match="has side effects"):
        np.asarray(engine.step(BATCH)["loss"])
    jax.effects_barrier()
    assert sorted(calls) == list(range(LAYERS))
    with pytest.raises(ConfigError, match="it calls io_callback"):
        lowered("pipeline.stages=2", loss_fn=functools.partial(tower, block=counted), devices=2)
