"""Models with their own spellings and sharding code, in every kind of layout, against plain JAX on one device."""

import functools

import jax
import numpy as np
import pytest
from flax import linen, nnx

import zerojax
from tests.common import SGD, assert_close, make
from tests.passes.spelled_models import OWN_MESHES, SPELLED_CASES
from zerojax.params.trees import by_path
from zerojax.plan import plan

slow = pytest.mark.slow
ROWS, TENSOR, STAGES = 8, "mesh.tensor=2", ["pipeline.stages=2", "batch.microbatches=2"]


@functools.cache
def plainly(name):
    """The model, and its loss and its weights less their gradients, on its own mesh and under its own `pmap` axis."""
    case = SPELLED_CASES[name]

    def loss(model):
        result = case.loss_fn(model, case.batch(0, ROWS), None)
        return result.total / result.count if isinstance(result, zerojax.Loss) else result

    def on_one_device(model):
        return jax.vmap(lambda: loss(model), axis_name="batch", axis_size=1)()[0] if name == "for_pmap" else loss(model)

    with jax.set_mesh(OWN_MESHES[name]() if name in OWN_MESHES else None):
        model = nnx.jit(lambda: case.build())()
        value, grads = jax.jit(jax.value_and_grad(on_one_device))(model)
    is_nnx = isinstance(model, nnx.Module)
    weights, grads = (by_path(nnx.state(x) if is_nnx else linen.unbox(x)["params"]) for x in (model, grads))
    return model, {path: np.asarray(x) - np.asarray(grads[path]) for path, x in weights.items()} | {"loss": value}


@slow
@pytest.mark.parametrize(
    ("name", "devices", "config"),
    [
        ("gemma", 2, [TENSOR]),
        ("gemma", 8, ["mesh.tensor=4", *STAGES]),
        ("gemma", 4, ["mesh.tensor=4", "layers.remat=full"]),
        ("gemma_one_key_head", 4, [TENSOR]),
        ("mamba", 4, [TENSOR]),
        ("mamba", 8, [TENSOR, *STAGES]),
        ("mamba_associative", 8, ["mesh.tensor=4", "mesh.context=2"]),
        ("lm1b", 2, []),
        ("lm1b", 8, [TENSOR, *STAGES]),
        ("sharded", 1, []),
        ("sharded", 8, [TENSOR, "mesh.replicas=2"]),
        ("sharded", 8, [TENSOR, *STAGES]),
        ("explicit", 8, [TENSOR, *STAGES]),
        ("for_pmap", 4, []),
    ],
)
def test_the_loss_and_every_gradient_are_those_of_one_device(name, devices, config, caplog):
    case, (_, expected) = SPELLED_CASES[name], plainly(name)
    engine = make(case.build, case.loss_fn, SGD, config, devices=devices)
    loss = engine.step(case.batch(0, ROWS))["loss"]
    assert_close({**engine.params, "loss": loss}, expected)
    assert "lock-step" not in caplog.text


@slow
@pytest.mark.parametrize("name", OWN_MESHES)
def test_a_model_that_lives_on_its_own_mesh_is_evaluated_and_trained_while_that_mesh_is_set(name):
    case, (model, expected) = SPELLED_CASES[name], plainly(name)
    with jax.set_mesh(OWN_MESHES[name]()):
        batch = jax.device_put(case.batch(0, ROWS), jax.P())
        engine = make(model, case.loss_fn, SGD, TENSOR, devices=4)
        assert engine.evaluate(batch)["loss"] == pytest.approx(float(expected["loss"]), 1e-5)
        loss = engine.step(batch)["loss"]
        assert_close({**engine.params, "loss": loss}, expected)


@slow
@pytest.mark.parametrize("name", ["sharded", "explicit", "lm1b", "for_pmap"])
def test_a_plan_takes_them_too(name, no_gpu_compiler):
    case = SPELLED_CASES[name]
    result = plan(case.build, case.loss_fn, [SGD, TENSOR], batch=case.batch(0, ROWS), target="h100-4")
    assert "tensor 2" in str(result)
