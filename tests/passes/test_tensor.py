"""A user's own models under tensor and context parallelism, against `jax.grad` and an engine on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.common import SGD, assert_close, bytes_on_fullest_device, collectives, make
from tests.passes.tensor_models import IN_PARTS, Decoder, stacked_weights, texts
from zerojax.params.trees import by_path
from zerojax.plan import plan

slow = pytest.mark.slow
TENSOR, STAGES = "mesh.tensor=2", ["pipeline.stages=2", "batch.microbatches=2"]


def whole_loss(weights, batch, key):
    """`IN_PARTS` as one function, with its layers in a Python loop."""
    x = weights["embed"][batch["tokens"]]
    for index in range(2):
        x = IN_PARTS.block(jax.tree.map(lambda stack: stack[index], weights["stack"]), x, None)  # noqa: B023
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights["head"], batch["targets"]).mean()


@functools.cache
def case(name):
    """The model, its loss function, and by plain JAX its loss and its weights less their gradients."""
    if name == "decoder":
        model, loss_fn, reference = nnx.jit(lambda: Decoder())(), Decoder.loss, Decoder.loss
    else:
        model, loss_fn, reference = stacked_weights(), IN_PARTS if name == "parts" else whole_loss, whole_loss
    loss, grads = jax.jit(jax.value_and_grad(reference))(model, texts(), None)
    weights, grads = (by_path(nnx.state(x) if name == "decoder" else x) for x in (model, grads))
    return (
        model,
        loss_fn,
        {path: np.asarray(x) - np.asarray(grads[path]) for path, x in weights.items()} | {"loss": loss},
    )


@pytest.mark.parametrize(
    ("name", "devices", "config"),
    [
        ("whole", 2, [TENSOR, "zero.stage=0"]),
        pytest.param("decoder", 8, [TENSOR, "mesh.context=2", "layers.remat=full"], marks=slow),
        pytest.param("decoder", 8, [TENSOR, *STAGES], marks=slow),
        pytest.param("parts", 8, [TENSOR, *STAGES], marks=slow),
    ],
)
def test_the_loss_and_every_gradient_are_those_of_one_device(name, devices, config, caplog):
    model, loss_fn, expected = case(name)
    engine = make(model, loss_fn, SGD, config, devices=devices)
    loss = engine.step(texts())["loss"]
    assert_close({**engine.params, "loss": loss}, expected)
    assert "lock-step" not in caplog.text
    assert bytes_on_fullest_device(engine.state.params) < 0.6 * sum(x.nbytes for x in expected.values())


def test_the_state_moves_at_the_first_step_with_whatever_was_loaded_or_set_before(tmp_path):
    def loss_fn(model, x, key):
        return jnp.mean((x + jnp.tanh(x @ model["up"]) @ model["down"]) ** 2)

    random = np.random.default_rng(0)
    x, up, down, new = (random.standard_normal((8, 8), np.float32) / 3 for _ in range(4))
    config = ["optimizer.name=adamw", "optimizer.lr=0.1", "ema.decay=0.5", "zero.stage=0"]
    alone, split = (make({"up": up, "down": down}, loss_fn, config, *x, devices=n) for x, n in (([], 1), ([TENSOR], 2)))
    alone.step(x)
    alone.save(tmp_path)
    alone.wait()
    assert "until then, the table has guesses" in split.summary()
    assert split.state.params["down"].sharding.spec == jax.P(None, "tensor")
    split.load(tmp_path)
    for engine in (alone, split):
        engine.set_params({"down": new})
    assert split.evaluate(x)["loss"] == pytest.approx(np.mean((x + np.tanh(x @ alone.params["up"]) @ new) ** 2), 1e-5)
    before = split.params
    for engine in (alone, split):
        engine.step(x)
    assert split.state.params["down"].sharding.spec == jax.P("tensor")
    np.testing.assert_array_equal(before["down"], new)
    assert_close(split.params, alone.params)
    assert_close(split.ema_params, alone.ema_params)


@slow
def test_muon_takes_whole_matrices_also_from_host_memory():
    matrices = {"optimizer": {"lr": 0.02, "eps": 1e-2, "rules": [{"match": "stack/*", "matrix": {"in": 1, "out": 2}}]}}
    alone, split = (
        make(stacked_weights(), IN_PARTS, matrices, config, devices=devices)
        for config, devices in (([], 1), ([TENSOR, "zero.offload_params=true", "zero.offload_optimizer=true"], 4))
    )
    for engine in (alone, split):
        engine.step(texts())
    assert_close(split.params, alone.params)


@pytest.mark.gpu_compiler
def test_on_h100s_only_tokens_are_gathered_and_reduced_and_cudnn_gets_a_part_of_the_heads():
    def loss_fn(model, batch, key):
        x = model["embed"][batch["tokens"]]
        q, k, v = (y.reshape(2, 512, 4, 64) for y in jnp.split(x @ model["qkv"], 3, axis=-1))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn").reshape(x.shape) @ model["o"]
        x += jax.nn.gelu(x @ model["up"]) @ model["down"]
        return optax.softmax_cross_entropy_with_integer_labels(x @ model["embed"].T, batch["targets"]).mean()

    shapes = {"embed": (1000, 256), "qkv": (256, 768), "o": (256, 256), "up": (256, 640), "down": (640, 256)}
    config = ["mesh.tensor=2", "zero.stage=0", "optimizer.name=sgd", "optimizer.norm_backend=xla"]
    batch = dict.fromkeys(["tokens", "targets"], np.zeros((2, 512), np.int32))
    result = plan(lambda: {k: jnp.ones(x) for k, x in shapes.items()}, loss_fn, config, batch=batch, target="h100-2")
    assert "tensor: by the traced loss, down dim 0, embed dim 0, o dim 0, qkv dim 1, up dim 1" in str(result)
    widths = {(kind, int(x)) for kind, types in collectives(result.hlo) for x in re.findall(r"\[2,\d+,(\d+)\]", types)}
    assert {each for each in widths if each[0] != "all-to-all"} == {("all-gather", 256), ("reduce-scatter", 256)}
    assert not re.search(r"\[2,512,(1000|768|640|4,64)\]", result.hlo)  # no logits, QKV, MLP or heads are ever whole
    assert "__cudnn$fmha" in result.hlo
