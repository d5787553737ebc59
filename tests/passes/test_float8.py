"""Steps with `precision.float8`, against the same model written with its own rounding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import zerojax
from tests.common import SGD, assert_same_bits, make, normal
from zerojax.engine.precision import check_float8
from zerojax.errors import ConfigError
from zerojax.models import Llama, language_model_loss
from zerojax.params.trees import by_path
from zerojax.plan import plan

FLOAT8 = "precision.float8=true"
STAGES = ["pipeline.stages=2", "batch.microbatches=2"]
OFFLOAD = ["zero.offload_params=true", "zero.offload_optimizer=true", "layers.offload=true", "layers.remat=full"]
WIDTH, LAYERS = 64, 2
BATCH = normal(0, x=(8, 4, WIDTH), y=(8, 4, WIDTH))
TEXT = np.random.default_rng(0).integers(256, size=(4, 9), dtype=np.int32)
TOKENS = {"tokens": TEXT[:, :-1], "targets": TEXT[:, 1:]}


def rounded(array, bits):
    return jax.lax.reduce_precision(array, 8, bits - 1)


@jax.custom_vjp
def rounded_dot(x, w):
    return rounded(x, 4) @ rounded(w, 4)


def rounded_backward(inputs, grad):
    x, w, grad = rounded(inputs[0], 4), rounded(inputs[1], 4), rounded(grad, 3)
    return grad @ w.T, jnp.einsum("bti,bto->io", x, grad)


rounded_dot.defvjp(lambda x, w: (rounded_dot(x, w), (x, w)), rounded_backward)


def build(stacked):
    """Every matrix but `thin` is large enough for float8."""
    square = (WIDTH, WIDTH)
    shapes = {"up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH), "router": square, "thin": (WIDTH, 1)}
    layers = [normal(1 + index, **shapes) for index in range(LAYERS)]
    layers = jax.tree.map(lambda *each: np.stack(each), *layers) if stacked else layers
    return jax.tree.map(lambda leaf: leaf / 8, normal(9, embed=square, head=square) | {"layers": layers})


def block(layer, x, dot=jnp.matmul):
    gate = jax.lax.top_k(x @ layer["router"], 2)[0].mean(-1, keepdims=True)
    return x + jnp.tanh(gate + x @ layer["thin"]) * dot(jnp.tanh(dot(x, layer["up"])), layer["down"])


def error(model, x, batch):
    return jnp.mean((x @ model["head"] - batch["y"]) ** 2)


def plain_loss(model, batch, key, dot=jnp.matmul):
    x, layers = batch["x"] @ model["embed"], model["layers"]
    if isinstance(layers, dict):
        return error(model, jax.lax.scan(lambda x, layer: (block(layer, x, dot), None), x, layers)[0], batch)
    for layer in layers:
        x = block(layer, x, dot)
    return error(model, x, batch)


PIPELINE = zerojax.Pipeline(
    layers="layers",
    before=lambda model, unit: unit.batch["x"] @ model["embed"],
    block=lambda layer, x, unit: block(layer, x),
    after=lambda model, x, unit: error(model, x, unit.batch),
)
KINDS = {"list": (False, plain_loss), "scan": (True, plain_loss), "pipeline": (True, PIPELINE)}


@functools.cache
def expected(stacked, dot):
    loss, grads = jax.jit(jax.value_and_grad(functools.partial(plain_loss, dot=dot)))(build(stacked), BATCH, None)
    return float(loss), by_path(grads)


def distance(actual, expected):
    """The largest relative error of an array."""
    return max(np.linalg.norm(np.subtract(actual[path], x)) / np.linalg.norm(x) for path, x in expected.items())


def gradients(engine, batch):
    before = {path: np.array(weight) for path, weight in engine.params.items()}
    loss = float(engine.step(batch)["loss"])
    return loss, {path: weight - np.asarray(engine.params[path]) for path, weight in before.items()}


def float8_line(engine):
    (line,) = (line for line in engine.summary().splitlines() if line.startswith("float8"))
    return line


def float8_products(engine, batch):
    """The formats of each product in the step that has a float8 operand."""
    found = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", engine.lower(batch).as_text())
    return [formats for formats in found if "f8" in str(formats)]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "devices", "settings"),
    [
        ("list", 1, []),
        ("pipeline", 2, ["zero.stage=3"]),
        slow("scan", 4, ["zero.stage=3", "layers.remat=dots", "batch.microbatches=2"]),
        slow("list", 2, OFFLOAD),
        slow("list", 4, STAGES),
        slow("list", 4, ["mesh.tensor=2", "mesh.context=2"]),
        slow("pipeline", 4, [*STAGES, "mesh.tensor=2"]),
    ],
    ids=str,
)
def test_only_the_layers_large_products_are_rounded_in_any_layout(kind, devices, settings):
    stacked, loss_fn = KINDS[kind]
    engine = make(build(stacked), loss_fn, SGD, FLOAT8, *settings, devices=devices)
    assert "the first step reads the loss" in float8_line(engine)
    (loss, grads), (rounded_loss, rounded_grads) = gradients(engine, BATCH), expected(stacked, rounded_dot)
    assert loss == pytest.approx(rounded_loss, rel=1e-5)
    assert distance(grads, rounded_grads) < 1e-3
    assert distance(grads, expected(stacked, jnp.matmul)[1]) > 3e-2
    layer = "layers" if stacked else "layers/*"
    assert float8_line(engine).endswith(f"products with {layer}/down, {layer}/up; 66.5% of the parameters")


@pytest.mark.slow
def test_a_checkpoint_holds_nothing_of_float8_and_evaluation_uses_it(tmp_path):
    first, second, without = (make(build(False), plain_loss, SGD, *on) for on in ([FLOAT8], [FLOAT8], []))
    assert first.evaluate(BATCH)["loss"] == pytest.approx(expected(False, rounded_dot)[0], rel=1e-5)
    first.step(BATCH)
    first.save(tmp_path)
    first.wait()
    for engine in (second, without):
        engine.load(tmp_path)
        assert_same_bits(dict(engine.params), dict(first.params))
    assert_same_bits(second.step(BATCH), first.step(BATCH))
    assert_same_bits(dict(second.params), dict(first.params))


def test_a_numbered_embedding_and_head_and_a_product_that_asks_for_precision_stay_out():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(WIDTH)(x)
            for precision in (None, None, "highest"):
                x = x + jnp.tanh(nn.Dense(WIDTH, precision=precision)(x))
            return nn.Dense(100)(x)

    def loss_fn(variables, x, key):
        return Stack().apply(variables, x).var()

    x = np.ones((2, 80), np.float32)
    engine = make(Stack().init(jax.random.key(0), x), loss_fn, SGD, FLOAT8)
    assert float8_products(engine, x)
    assert re.findall(r"Dense_\d", float8_line(engine)) == ["Dense_1", "Dense_2"]


@pytest.mark.parametrize(
    ("model", "reason"), [({"w": np.eye(WIDTH)}, "none were found"), ([{"w": np.eye(8)}] * 2, "at least 64 x 64")]
)
def test_a_loss_with_nothing_for_float8_is_told_why(model, reason):
    def loss_fn(model, x, key):
        return functools.reduce(jnp.matmul, jax.tree.leaves(model), x).sum()

    engine = make(jax.tree.map(np.float32, model), loss_fn, SGD, FLOAT8)
    with pytest.warns(UserWarning, match=f"precision.float8 has no effect.*{reason}"):
        assert not float8_products(engine, np.ones((2, len(jax.tree.leaves(model)[0])), np.float32))


def llama(*settings, devices=1):
    size = {"model": {"layers": 2, "width": WIDTH, "heads": 2, "mlp_width": WIDTH}}
    config = zerojax.load_config(size, SGD, FLOAT8, *settings)
    return make(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, devices=devices)


def projections(engine):
    return set(re.findall(r"layers/\w+/(\S+)/kernel", float8_line(engine)))


ATTENTION, MLP = {"query", "key", "value", "out"}, {"gate", "up", "down"}
EXPERTS = ["model.architecture=mixtral", "model.experts=64", "model.shared_experts=1"]


@pytest.mark.slow
def test_the_built_in_model_with_experts_takes_the_same_step_on_four_devices():
    one, four = llama(*EXPERTS), llama(*EXPERTS, "mesh.expert=2", "mesh.tensor=2", devices=4)
    (loss, grads), (sharded_loss, sharded_grads) = gradients(one, TOKENS), gradients(four, TOKENS)
    assert projections(one) == projections(four) == ATTENTION | {f"shared_experts/{name}" for name in MLP}
    assert float8_line(four).endswith("also the routed experts' products")
    assert sharded_loss == pytest.approx(loss, rel=1e-5)
    assert distance(sharded_grads, {path: grad for path, grad in grads.items() if grad.any()}) < 1e-3


@pytest.mark.slow
def test_tiled_mlps_and_frozen_weights_are_in_float8_and_adapters_are_not():
    engine = llama("precision.compute=float16", "model.lora=4")
    batch = dict.fromkeys(TOKENS, np.zeros((1, 32769), np.int32))  # the shortest row in tiles, which is only lowered
    assert {"f8E4M3FN", "f8E5M2"} == {format for pair in float8_products(engine, batch) for format in pair}
    assert f"{32769 // 3}x{WIDTH}xf8E4M3FN" in engine.lower(batch).as_text()
    assert projections(engine) == ATTENTION | MLP


@pytest.mark.parametrize("target", ["t4-1", "a100-8", "v5e-4", "v6e-16"])
def test_a_plan_for_hardware_without_float8_is_refused(target):
    with pytest.raises(ConfigError, match=rf"precision.float8 needs .* {target.split('-')[0]} has none"):
        plan(build(False), plain_loss, FLOAT8, batch=BATCH, target=target)


def test_devices_are_judged_by_their_kind_and_capability():
    config = zerojax.load_config(FLOAT8).precision
    for kind, capability in {"NVIDIA L4": 8.9, "NVIDIA B200": 10.0, "TPU7x": 0, "cpu": 0}.items():
        check_float8(config, kind, capability)
    for kind, capability in {"NVIDIA A10G": 8.6, "TPU v6 lite": 0, "AMD Instinct MI250X": 0}.items():
        with pytest.raises(ConfigError, match=f"{kind} has none"):
            check_float8(config, kind, capability)
