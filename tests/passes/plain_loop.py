"""Checks an engine's step on one of the test models against a plain loop on one device."""

import functools

import jax
import numpy as np
from flax import nnx

import zerojax
from tests.backends.models import UNEVEN_CASES
from tests.common import assert_close, make
from tests.passes.models import CASES
from zerojax.params.trees import by_path

ROWS, MICROBATCHES, RATE = 8, 2, 0.1
BASE = {"optimizer": {"name": "sgd", "lr": RATE, "clip_norm": 0}, "batch": {"microbatches": MICROBATCHES}}


def arrays_of(model):
    """Weights, batch statistics and the counts of random streams."""
    tree = nnx.state(model, nnx.Not(nnx.RngKey)) if isinstance(model, nnx.Module) else model
    return {path: leaf for path, leaf in by_path(tree).items() if isinstance(leaf, jax.Array | np.ndarray)}


@functools.cache
def plain_loop(name):
    """The loss and the model after one step of SGD, with the keys that an engine hands out."""
    case, keys = (CASES | UNEVEN_CASES)[name], []

    def record(model, batch, key):
        jax.debug.callback(keys.append, jax.random.key_data(key), ordered=True)
        return model["w"].sum()

    jax.block_until_ready(make({"w": np.ones(1)}, record, BASE).step(np.ones(ROWS)))
    jax.effects_barrier()
    model = jax.jit(case.build)() if name in ("vit", "resnet", "scanned", "linen_dit") else case.build()
    if isinstance(model, nnx.Module):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        join = functools.partial(nnx.merge, graph, copy=True)
    elif name == "equinox":
        import equinox

        (params, static), rest = equinox.partition(model, equinox.is_array), {}
        join = lambda params, rest: equinox.combine(params, static)  # noqa: E731
    else:
        rest = {key: model[key] for key in model if key == "batch_stats"}
        params, join = {key: model[key] for key in model if key not in rest}, lambda params, rest: params | rest

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def gradient(params, rest, microbatch, key):
        model = join(params, rest)
        result = case.loss_fn(model, microbatch, jax.random.wrap_key_data(key))
        if isinstance(result, zerojax.Loss):
            return result.total / result.count, result.state
        rest = nnx.split(model, nnx.Param, ...)[2] if isinstance(model, nnx.Module) else rest
        return (result[0] if isinstance(result, tuple) else result), rest

    total, after = 0, params
    for first, key in enumerate(keys):
        microbatch = jax.tree.map(lambda x, first=first: x[first::MICROBATCHES], case.batch(0, ROWS))
        (loss, rest), grads = gradient(params, rest, microbatch, key)
        total += float(loss) / MICROBATCHES
        after = jax.tree.map(lambda w, g: np.asarray(w) - RATE / MICROBATCHES * np.asarray(g), after, grads)
    return total, arrays_of(join(after, rest))


def check(name, *config, devices):
    case = (CASES | UNEVEN_CASES)[name]
    engine = make(case.build, case.loss_fn, BASE, *config, devices=devices)
    loss, (expected_loss, expected) = engine.step(case.batch(0, ROWS))["loss"], plain_loop(name)
    assert_close(arrays_of(engine.model) | {"loss": loss}, expected | {"loss": expected_loss}, 2e-5)
    return engine
