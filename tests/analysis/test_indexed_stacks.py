"""A stack that a Python loop indexes holds layers only if each index multiplies what came of the one before."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import SGD, assert_close, make, normal
from zerojax.params.trees import by_path

X = normal(9, x=(8, 6))["x"]
STACK = jax.tree.map(lambda x: 0.3 * x, normal(0, up=(4, 6, 10), down=(4, 10, 6), bias=(4, 10)))
WAYS = {
    "an index": lambda stack: [stack[i] for i in range(4)],
    "backwards": lambda stack: [stack[-i] for i in range(1, 5)],
    "iteration": list,
    "unstack": jnp.unstack,
    "a cast": lambda stack: list(stack.astype(jnp.float16).astype(jnp.float32)),
    "a part": lambda stack: [stack[i, :10] if stack.ndim == 2 else stack[i, :, :] for i in range(4)],
    "a range": lambda stack: [stack[i : i + 1].sum(0) for i in range(4)],
    "take": lambda stack: [jnp.take(stack, i, axis=0) for i in range(4)],
    "traced indices": lambda stack: [stack[i] for i in jnp.arange(4)],
}


def looping(take):
    def loss_fn(model, x, key):
        for up, bias, down in zip(*(take(model["h"][name]) for name in ("up", "bias", "down")), strict=True):
            x = x + jnp.tanh(x @ up + bias) @ down
        return jnp.mean(jnp.sin(x))

    return loss_fn


def layers(model, loss_fn, *config):
    return next(line for line in make(model, loss_fn, SGD, *config).summary(X).splitlines() if line[:7] == "layers:")


@pytest.mark.sampled
@pytest.mark.parametrize("way", WAYS)
def test_the_layers_are_found_however_they_are_taken(way):
    ends = "h[3] to h[0]" if way == "backwards" else "h[0] to h[3]"
    assert f"4 from {ends}" in layers({"h": STACK}, looping(WAYS[way]))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["backwards", "a range", "take", "traced indices"])
def test_the_gradient_in_stages_is_that_of_the_loop(way):
    model, loss_fn = {"h": STACK}, looping(WAYS[way])
    engine = make(model, loss_fn, SGD, "pipeline.stages=2", devices=2)
    engine.step(X)
    assert_close(engine.params, by_path(jax.tree.map(np.subtract, model, jax.jit(jax.grad(loss_fn))(model, X, None))))


@pytest.mark.slow
def test_a_layer_may_take_parts_of_its_slice():
    def loss_fn(model, x, key):
        for i in range(4):
            x = x + jnp.tanh(x @ model["up"][i, :, :5]) * (x @ model["up"][i, :, 5:]) @ model["down"][i, ::2]
        return jnp.mean(jnp.sin(x))

    engine = make(STACK, loss_fn, SGD, "layers.remat=full", devices=2)
    engine.step(X)
    assert "4 of 4 scanned" in engine.summary()
    assert_close(engine.params, jax.tree.map(np.subtract, STACK, jax.jit(jax.grad(loss_fn))(STACK, X, None)))


@pytest.mark.slow
@pytest.mark.parametrize("static", [(2,), ()], ids=str)
def test_a_layer_may_index_the_stacks_within_its_own_checkpoint(static):
    def block(model, x, i):
        return x + jnp.tanh(x @ model["up"][i] + model["bias"][i]) @ model["down"][i]

    def loss_fn(model, x, key):
        for i in range(4):
            x = jax.checkpoint(block, static_argnums=static)(model, x, i)
        return jnp.mean(jnp.sin(x))

    engine = make(STACK, loss_fn, SGD, "pipeline.stages=2", devices=2)
    engine.step(X)
    assert engine.state.params["up"].sharding.spec[0] == "pipeline"
    assert_close(engine.params, jax.tree.map(np.subtract, STACK, jax.jit(jax.grad(loss_fn))(STACK, X, None)))
    assert "4 of 4 scanned" in layers(STACK, loss_fn)


def test_the_stack_is_stored_on_the_stages():
    engine = make({"h": STACK}, looping(WAYS["an index"]), SGD, "pipeline.stages=2", devices=2)
    engine.lower(X)
    assert [stack.sharding.spec[0] for stack in engine.state.params.values()] == ["pipeline"] * 3


def test_two_stacks_of_one_length_are_two_runs():
    def loss_fn(model, x, key):
        for name in ("encoder", "decoder"):
            for i in range(4):
                x = x + jnp.tanh(x @ model[name]["up"][i]) @ model[name]["down"][i]
        return jnp.mean(x)

    half = {name: STACK[name] for name in ("up", "down")}
    found = layers({"encoder": half, "decoder": half}, loss_fn)
    assert "4 from encoder[0] to encoder[3], 4 from decoder[0] to decoder[3]" in found


def test_experts_are_not_layers():
    def loss_fn(model, x, key):
        return jnp.mean(sum(jnp.tanh(x @ model["up"][i]) @ model["down"][i] for i in range(4)))

    assert "none found" in layers(STACK, loss_fn)


def test_numbered_layers_keep_the_stacks_that_they_index():
    def loss_fn(model, x, key):
        for i, layer in enumerate(model["h"]):
            x = x + jnp.tanh(x @ layer["w"][0] + x @ model["a"][i] @ model["b"][i]) @ layer["w"][1]
        return jnp.mean(x)

    model = {"h": [normal(i, w=(2, 6, 6)) for i in range(4)]} | normal(0, a=(4, 6, 1), b=(4, 1, 6))
    assert "4 from h/0 to h/3" in layers(model, loss_fn)
