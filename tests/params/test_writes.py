"""Losses that write to parameters, against Flax's own loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.common import SGD, assert_close, assert_same_bits, make, normal
from zerojax import ConfigError, Loss, Pipeline
from zerojax.analysis.writes import changed
from zerojax.graph.builder import of_type, trace
from zerojax.params.trees import by_path

RATE = 0.1
BATCHES = list(normal(0, a=(12, 8), b=(12, 8), c=(12, 8)).values())
FROZEN = "optimizer.rules=[{match: code, lr_scale: 0}]"
OFFLOAD = ["zero.offload_params=true", "zero.offload_optimizer=true"]


class Writer(nnx.Module):
    """Layers that normalise their own kernels, and a code that follows the activations."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List(nnx.SpectralNorm(nnx.Linear(8, 8, rngs=rngs), rngs=rngs) for _ in range(2))
        self.code = nnx.Param(jnp.zeros(8))


def writer_loss(model, x, key):
    for layer in model.layers:
        x = x + jnp.tanh(layer(x))
    model.code[...] = (0.9 * model.code[...] + 0.1 * jax.lax.stop_gradient(x.mean(0) + 1)).astype(model.code.dtype)
    return jnp.mean((x + jax.lax.stop_gradient(model.code[...])) ** 2)


@functools.cache
def after_plain_loop(microbatches):
    model = Writer()
    optimizer, gradient = nnx.Optimizer(model, optax.sgd(RATE), wrt=nnx.Param), nnx.jit(nnx.grad(writer_loss))
    for x in BATCHES:
        grads = [gradient(model, x[index::microbatches], None) for index in range(microbatches)]
        optimizer.update(model, jax.tree.map(lambda *each: sum(each) / microbatches, *grads))
    return by_path(nnx.state(model, nnx.Param))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("devices", "microbatches", "settings", "tolerance"),
    [
        (3, 2, [*OFFLOAD, FROZEN], 1e-5),
        slow(4, 1, ["zero.stage=3", "layers.remat=full"], 1e-5),
        slow(2, 2, ["zero.stage=1", "precision.compute=bfloat16", "zero.offload_optimizer=true"], 5e-3),
        slow(2, 1, ["zero.stage=2", "precision.compute=float16", "precision.loss_scale.initial=64", FROZEN], 1e-3),
        slow(2, 2, ["zero.stage=0", "mesh.tensor=2"], 1e-5),
    ],
)
@pytest.mark.filterwarnings("ignore:scatter inputs")
def test_a_write_lasts_in_every_layout(devices, microbatches, settings, tolerance):
    config = [SGD, f"optimizer.lr={RATE}", f"batch.microbatches={microbatches}", *settings]
    engine = make(Writer, writer_loss, *config, devices=devices)
    for x in BATCHES:
        engine.step(x)
    assert_close(engine.params, after_plain_loop(microbatches), tolerance)


def test_a_write_is_exact_in_16_bits_is_saved_and_is_undone_with_a_skipped_step(tmp_path):
    def loss_fn(model, x, key):
        return Loss(total=model["w"].sum() * x.mean(), state={"w": model["w"] + 2.0**-12})

    first, second = (
        make({"w": np.ones(2)}, loss_fn, "precision.compute=bfloat16", "zero.stage=1", optimizer=optax.sgd(2.0**-14))
        for _ in range(2)
    )
    for value in (1, np.nan, 1):
        first.step(np.float32([value]))
    first.evaluate(np.float32([1]))
    first.save(tmp_path)
    first.wait()
    second.load(tmp_path)
    assert_same_bits(second.params["w"], np.full(2, 1 + 2 * (2.0**-12 - 2.0**-14), np.float32))


def test_stages_refuse_a_write_unless_it_is_to_a_clone():
    class Normed(nnx.Module):
        def __init__(self):
            self.layers = nnx.List(nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(2))

    def loss_fn(model, x, key):
        for layer in model.layers:
            layer.kernel[...] /= 2
            x = layer(x)
        return x.mean()

    with pytest.raises(ConfigError, match=r"stages 2 cannot cut this loss, since it writes to layers/\*/kernel"):
        make(Normed(), loss_fn, SGD, "pipeline.stages=2", devices=2).lower(BATCHES[0])
    cloning = make(Normed(), lambda model, *rest: loss_fn(nnx.clone(model), *rest), "pipeline.stages=2", devices=2)
    assert "shared out among the stages" in cloning.summary(BATCHES[0])


def test_a_pipeline_refuses_a_write_and_takes_a_transformed_block():
    model = nnx.Dict(
        stack=nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))
    )

    def loss_with(block):
        parts = {"before": lambda model, unit: unit.batch, "after": lambda model, x, unit: x.mean()}
        return Pipeline(layers="stack", block=lambda layer, x, unit: block(layer, x), **parts)(
            model, BATCHES[0], jax.random.key(0)
        )

    def halving(layer, x):
        layer.kernel[...] /= 2
        return layer(x)

    assert jax.eval_shape(lambda: loss_with(nnx.remat(lambda layer, x: layer(x)))).shape == ()
    with pytest.raises(ConfigError, match="a part writes to stack/kernel;"):
        jax.eval_shape(lambda: loss_with(nnx.remat(halving)))


TRANSFORMATIONS = {
    "jit": nnx.jit,
    "remat": nnx.remat,
    "vmap over a later dim": lambda f: nnx.vmap(f, in_axes=1),
    "scan": lambda f: nnx.scan(nnx.remat(f), in_axes=(1,), out_axes=0),
    "carried": lambda f: (
        lambda m: nnx.scan(lambda m: (f(m), m)[1], in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=2)(m)
    ),
    "cond": lambda f: lambda m: nnx.cond(m.read[...].sum() > 0, f, lambda m: 0.0, m),
    "while": lambda f: lambda m: nnx.while_loop(lambda m: m.written[...].sum() < 9, lambda m: (f(m), m)[1], m),
}


def written_paths(function, weights):
    graph = trace(function, jax.tree.map(of_type, weights))
    return list(changed(graph.outputs, *graph.inputs))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_passing_through_a_transformation_is_no_write(name):
    def write(module):
        module.written[...] += module.read[...]
        return module.written[...].sum()

    def weights_after(weights):
        module = nnx.Dict({path: nnx.Param(weight) for path, weight in weights.items()})
        TRANSFORMATIONS[name](write)(module)
        return by_path(nnx.state(module))

    assert written_paths(weights_after, normal(0, read=(3, 3), written=(3, 3))) == ["written"]


def test_a_transposition_and_a_swap_are_writes():
    def moved(weights):
        return {"a": weights["b"], "b": weights["a"], "c": weights["c"].T, "d": weights["d"].T.T}

    assert written_paths(moved, normal(0, a=2, b=2, c=(2, 2), d=(2, 2))) == ["a", "b", "c"]
