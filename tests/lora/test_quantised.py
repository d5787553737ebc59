"""Frozen weights in 4 and 8 bits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.common import SGD, assert_close, assert_same_bits, make, normal
from tests.lora.test_any_model import LORA, TOKENS, TOWER, Mixed, X, tower, with_random_b
from tests.test_law import PLAIN_MODELS
from zerojax import ConfigError, load_config
from zerojax.models import Llama, language_model_loss
from zerojax.params.quantised import _LEVELS, Quantised

NF4 = "precision.frozen=nf4"


def in_float64(matrix, code):
    """Of [in, out]: each 64 values of the flattened transpose take the nearest level, times their largest."""
    flat, levels = np.float64(matrix.T).ravel(), np.float64(_LEVELS) if code == "nf4" else np.arange(-127, 128) / 127
    blocks = np.split(flat, range(64, flat.size, 64))
    scaled = (np.abs(block).max() * levels for block in blocks)
    nearest = [each[np.abs(block[:, None] - each).argmin(1)] for block, each in zip(blocks, scaled, strict=True)]
    return np.concatenate(nearest).reshape(matrix.T.shape).T


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_has_the_nearest_levels_on_the_host_and_on_a_device(seed):
    random, code = np.random.default_rng(seed), ["nf4", "int8"][seed % 2]
    stack, ins, outs = (
        tuple(random.choice(sizes, random.integers(low, 3)))
        for sizes, low in (([2, 3], 0), ([3, 8, 64], 1), ([1, 5, 16], 1))
    )
    weight = random.standard_normal((*stack, np.prod(ins), np.prod(outs)), np.float32)
    weight[..., 0] = 0
    expected = np.array([in_float64(x, code) for x in weight.reshape(-1, *weight.shape[-2:])]).reshape(weight.shape)
    first, second = (outs, ins) if seed % 4 > 1 else (ins, outs)
    weight, expected = ((x.mT if seed % 4 > 1 else x).reshape(*stack, *first, *second) for x in (weight, expected))
    sides = tuple(range(len(stack), len(stack + first))), tuple(range(len(stack + first), weight.ndim))
    form = Quantised.of(code, weight.shape, *sides[:: -1 if seed % 4 > 1 else 1])
    stored = form.pack(weight)
    assert (stored.shape, stored.dtype) == (form.stored_shape(weight.shape), np.uint8)
    np.testing.assert_allclose(form.expand(stored), expected, atol=1e-6)
    np.testing.assert_array_equal(jax.jit(form.pack)(weight), stored)
    np.testing.assert_allclose(jax.jit(form.expand)(stored), form.expand(stored), rtol=2e-7)
    region = tuple(tuple(sorted(random.choice(size + 1, 2, replace=False))) for size in stored.shape)
    np.testing.assert_array_equal(form.streamed(weight).read(region), stored[tuple(slice(*x) for x in region)])


@pytest.mark.hub
@pytest.mark.parametrize("shape", [(576, 192), (96, 40), (50, 7)])
def test_nf4_has_the_values_of_bitsandbytes(shape):
    import torch
    from bitsandbytes import functional

    weight, form = normal(0, w=shape)["w"], Quantised("nf4", shape, (0,))
    theirs = functional.dequantize_4bit(
        *functional.quantize_4bit(torch.tensor(weight.T.copy()), blocksize=64, quant_type="nf4")
    )
    np.testing.assert_array_equal(form.expand(form.pack(weight)), theirs.numpy().T)


def check(model, loss_fn, batch, *config, devices=1, code="nf4", both=()):
    """The step is that of one device which holds the expanded values in float32."""
    engine = make(model, loss_fn, SGD, LORA, f"precision.frozen={code}", *both, *config, devices=devices)
    alone = make(model, loss_fn, SGD, LORA, *both)
    summary, _ = with_random_b(engine, batch), alone.summary(batch)
    assert f"frozen, {code}" in summary
    alone.set_params(engine.params)
    assert_close(
        {"loss": engine.step(batch)["loss"], **engine.params}, {"loss": alone.step(batch)["loss"], **alone.params}, 1e-4
    )
    return engine


TOO_THIN = ("gemma", "gemma_one_key_head", "dit", "dense_among_experts", "indexed")  # to have anything quantised
WIDE_MODELS = [(name, case) for name, case in PLAIN_MODELS if name not in TOO_THIN]


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(("name", "case"), WIDE_MODELS, ids=[name for name, _ in WIDE_MODELS])
def test_any_model_trains_as_on_the_expanded_values(name, case):
    check(case.build, case.loss_fn, case.batch(0, 8), devices=2)


def llama(**keys):
    settings = load_config({"model": {"layers": 2, "width": 128, "mlp_width": 96, "heads": 2} | keys}, LORA).model
    return lambda: Llama(settings, nnx.Rngs(0))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("devices", "config", "code"),
    [
        (4, ["mesh.tensor=2", "layers.remat=full"], "nf4"),
        (8, ["pipeline.stages=2", "mesh.tensor=2", "pipeline.sequence_chunks=2"], "nf4"),
        (2, ["zero.offload_params=true", "layers.offload=true"], "int8"),
        (4, ["zero.stage=1", "mesh.context=2"], "int8"),
        (4, ["memory.limit_gib=1"], "nf4"),
        (6, ["pipeline.stages=2", "pipeline.schedule=gpipe", "mesh.tensor=3", "layers.remat=dots"], "nf4"),
    ],
)
def test_no_layout_changes_the_values_or_the_step(devices, config, code):
    model = llama(width=192, heads=3) if devices == 6 else llama()
    engine = check(
        model, language_model_loss, TOKENS, *config, devices=devices, code=code, both=["batch.microbatches=2"]
    )
    alone = make(model, language_model_loss, LORA, f"precision.frozen={code}").params
    assert_same_bits(*({path: each[path] for path in alone if "lora" not in path} for each in (engine.params, alone)))


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "config"), [(1, []), (4, ["mesh.expert=2"])])
def test_experts_are_quantised_and_their_router_is_not(devices, config):
    summary = check(Mixed, Mixed.loss, X, *config, devices=devices).summary()
    assert re.search(r"routed_experts/up/kernel .* frozen, nf4", summary)
    assert not re.search(r"router/kernel .* nf4", summary)


def test_layers_take_four_and_a_half_bits_and_the_rest_sixteen():
    engine = make(llama(mlp_width=256), language_model_loss, LORA, NF4)
    held = {
        name: 8 * x.nbytes / engine.params[name].size for name, x in engine.state.params.items() if "lora" not in name
    }
    assert held == {name: 4.5 if re.fullmatch("layers/.*/kernel", name) else 16 for name in held}
    first = make(llama(mlp_width=256), language_model_loss).params["layers/mlp/down/kernel"]
    np.testing.assert_allclose(engine.params["layers/mlp/down/kernel"][1], in_float64(first[1], "nf4"), atol=1e-7)
    np.testing.assert_allclose(engine.model.layers.mlp.down.kernel[1], in_float64(first[1], "nf4"), atol=1e-7)
    engine.set_params({"layers/mlp/down/kernel": 2 * first})
    np.testing.assert_allclose(engine.params["layers/mlp/down/kernel"][0], in_float64(2 * first[0], "nf4"), atol=1e-7)


@pytest.mark.slow
def test_only_bytes_are_gathered():
    engine = make(llama(mlp_width=256), language_model_loss, LORA, NF4, devices=4)
    gathered = re.findall(r"= (\w+)\[([\d,]+)\]\S* all-gather\(", engine.lower(TOKENS).compile().as_text())
    large = {(dtype, shape) for dtype, shape in gathered if np.prod([*map(int, shape.split(","))]) > 8000}
    assert {dtype for dtype, shape in large if shape not in ("128,256", "256,128")} == {"u8"}  # but for the vocabulary


def test_what_cannot_be_quantised_is_refused_with_the_fix():
    with pytest.raises(
        ConfigError, match="nf4 applies to the frozen matrices in the model's layers, and there are none"
    ):
        make(TOWER, tower, NF4)
    model = {"h": [normal(i, w=(20, 20), table=(20, 20)) for i in range(2)]}

    def loss_fn(model, x, key):
        return sum(jnp.mean(x @ layer["w"] * jnp.exp(layer["table"]).sum(0)) for layer in model["h"])

    x = np.ones((2, 20), np.float32)
    with pytest.raises(ConfigError, match=r"quantised h/0/table.* add patterns for them to precision.unquantised"):
        make(model, loss_fn, LORA, NF4).step(x)
    assert "h/0/table/lora" not in make(model, loss_fn, LORA, NF4, "precision.unquantised=table").summary(x)
