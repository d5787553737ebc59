import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.extend.random import threefry_2x32

from tests.common import SGD, assert_close, make, normal
from tests.fusion import spellings
from tests.fusion.spellings import (
    ATTENTION,
    HEAD_WIDTH,
    HEADS,
    KEY_HEADS,
    LENGTH,
    LOSSES,
    NO_SINGLE_SUM,
    ROWS,
    VOCABULARY,
    WIDTH,
    causal,
    distance,
    of_keys,
    repeated,
    same_segment,
)
from tests.kernels import cudnn_model
from tests.test_law import BFLOAT16, update_errors
from zerojax import Shared
from zerojax.fusion import calls, regions
from zerojax.fusion.random_bits import bits_at
from zerojax.graph.builder import of_type, trace
from zerojax.kernels import attention_bias
from zerojax.params.trees import by_path
from zerojax.plan import plan

SHAPES = {"q": (WIDTH, HEADS, HEAD_WIDTH), "k": (WIDTH, KEY_HEADS, HEAD_WIDTH), "v": (WIDTH, KEY_HEADS, HEAD_WIDTH)}
SHAPES |= {"out": (HEADS, HEAD_WIDTH, WIDTH), "table": (8, HEADS)}
OUTER = normal(0, embedding=(VOCABULARY, WIDTH), head=(WIDTH, VOCABULARY), bias=(VOCABULARY,))


def model_of(layers):
    return jax.tree.map(lambda x: 0.3 * x, OUTER | {"h": [normal(1 + index, **SHAPES) for index in range(layers)]})


def batch_of(rows):
    random, positions = np.random.default_rng(0), np.arange(LENGTH)
    lengths = random.integers(3, LENGTH, (rows, 1))
    return {
        "tokens": random.integers(0, 130, (rows, LENGTH), np.int32),
        "segments": np.cumsum(random.random((rows, LENGTH)) < 0.1, 1, np.int32),
        "right": positions < lengths,
        "left": positions >= LENGTH - lengths,
    }


def loss_of(attend, finish):
    def loss_fn(model, batch, key):
        x = 3 * model["embedding"][batch["tokens"]]
        for layer in model["h"]:
            q, k, v = (jnp.einsum("btd,dhw->bthw", x, layer[name]) for name in "qkv")
            x += jnp.einsum("bthw,hwd->btd", attend(q, k, v, batch | {"weights": layer}), layer["out"])
        return finish(x, model, batch)

    return loss_fn


@pytest.fixture
def small_is_large(monkeypatch):
    for module in (calls, regions):
        monkeypatch.setattr(module, "LEAST_SIZE", 2**12)


def check(loss_fn, *config, layers=1, rows=ROWS, devices=1, tolerance=3e-5):
    """Compares a step with plain JAX on the code as it is written, and returns the summary's lines on fusion."""
    model, batch, key = model_of(layers), batch_of(rows), jax.random.key(5)

    def with_metrics(model):
        result = loss_fn(model, batch | {"key": key}, None)
        return result if isinstance(result, tuple) else (result, {})

    (loss, metrics), grads = jax.jit(jax.value_and_grad(with_metrics, has_aux=True))(model)
    engine = make(model, loss_fn, SGD, *config, devices=devices)
    found = engine.step(batch | {"key": Shared(key)})
    assert_close({name: found[name] for name in (*metrics, "loss")}, metrics | {"loss": loss}, tolerance)
    assert_close(engine.params, by_path(jax.tree.map(jnp.subtract, model, grads)), tolerance)
    return "\n".join(line for line in engine.summary().splitlines() if line.startswith(("scores", "logits")))


def squares(x, model, batch):
    return jnp.mean(x**2)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_and_its_look_alikes_keep_their_values_and_gradients(name, small_is_large):
    attend, verdict = ATTENTION[name]
    lines = check(
        loss_of(attend, squares), tolerance=2e-3 if name in ("added left padding", "numbers as flags") else 3e-5
    )
    assert verdict in lines


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOSSES)
def test_logits_run_in_tiles_with_the_same_values_and_gradients(name, small_is_large):
    lines = check(loss_of(None, LOSSES[name]), layers=0)
    assert f"in 4 tiles, each computed {'twice' if name in NO_SINGLE_SUM else 'once'}" in lines
    assert "left" not in lines


@pytest.mark.parametrize(("devices", "config"), [(1, []), (4, ["mesh.tensor=2", "precision.compute=bfloat16"])])
def test_the_logits_of_a_summed_loss_are_computed_once(devices, config, small_is_large):
    """The two gradients take the other two products."""
    engine = make(model_of(0), loss_of(None, LOSSES["smoothed"]), SGD, *config, devices=devices)
    assert engine.lower(batch_of(ROWS)).as_text().count("dot_general") == 3


def test_a_complex_input_of_summed_tiles_gets_its_gradient(small_is_large):
    def finish(x, model, batch):
        losses = spellings.cross_entropy(x @ model["head"], batch["tokens"])
        return jnp.abs(losses.astype(jnp.complex64) + jnp.exp(1j * x[..., 0])).mean()

    assert "each computed once" in check(loss_of(None, finish), layers=0)


LAYOUTS = [
    ("flax", "shifted", 4, ["mesh.context=2", "mesh.tensor=2"]),
    ("dropout", "smoothed", 4, ["mesh.context=2", "zero.stage=3"]),
    ("jax", "optax", 4, ["pipeline.stages=2", "batch.microbatches=2", "zero.stage=3"]),
    ("added padding", "preference", 4, ["pipeline.stages=2", "batch.microbatches=2", "mesh.tensor=2"]),
    ("relative bias", "distilled", 4, ["mesh.tensor=2", "layers.remat=full"]),
    ("left padding", "flattened", 2, ["layers.remat=dots", "zero.offload_params=true"]),
    ("capped mask", "one sum", 8, ["pipeline.stages=2", "batch.microbatches=2", "mesh.context=2"]),
]


@pytest.mark.sampled
@pytest.mark.parametrize(("attention", "loss", "devices", "config"), LAYOUTS)
def test_it_holds_in_every_layout(attention, loss, devices, config, small_is_large):
    attend, verdict = ATTENTION[attention]
    lines = check(loss_of(attend, LOSSES[loss]), *config, layers=2, rows=8, devices=devices)
    assert verdict in lines
    assert "(2 times)" in lines
    assert "left whole" not in lines


def drawn_attention(random):
    """A random spelling, and whether the kernel computes the same function."""
    order, window = "".join(random.permutation([*"bhqk"])), int(random.integers(2, LENGTH))
    masks = [
        lambda batch: causal()[None, None],
        lambda batch: (abs(distance()) < window)[None, None],
        same_segment,
        lambda batch: of_keys(batch["left"]),
        lambda batch: batch["right"][:, None, :, None],
    ]
    chosen = [mask for mask in masks if random.random() < 0.4]
    scale, fill = random.choice([-0.5, 0.3, 1]), random.choice([-1e9, np.finfo(np.float32).min, -2], p=[0.5, 0.4, 0.1])
    over, is_capped, at_once = random.choice([*"khq"], p=[0.8, 0.1, 0.1]), random.random() < 0.1, random.random() < 0.5

    def attend(q, k, v, batch):
        k, v = repeated(k, v)
        scores = jnp.einsum(f"bqhd,bkhd->{order}", q, k) * scale
        scores = jnp.tanh(scores) if is_capped else scores
        visible = [jnp.einsum(f"bhqk->{order}", mask(batch)) for mask in chosen]
        for each in [functools.reduce(jnp.logical_and, visible)] if visible and at_once else visible:
            scores = jnp.where(each, scores, fill)
        return jnp.einsum(f"{order},bkhd->bqhd", jax.nn.softmax(scores, order.index(over)), v)

    hides_only_keys = masks[3] in chosen
    return attend, over == "k" and not (is_capped and hides_only_keys) and (fill < -2 or not chosen)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(int(os.environ.get("ZEROJAX_CASES", "9"))))
def test_random_spellings_are_fused_exactly_when_they_are_attention(seed, small_is_large):
    attend, is_attention = drawn_attention(np.random.default_rng(seed))
    assert ("fused attention" in check(loss_of(attend, squares))) == is_attention


def test_only_large_arrays_are_rewritten_and_a_setting_turns_that_off():
    def summary(length, *config):
        def loss_fn(model, x, key):
            heads = (x @ model)[:, :, None]
            return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).mean()

        return make(np.ones((8, 8)), loss_fn, SGD, *config).summary(np.ones((1, length, 8), np.float32))

    line = test_only_large_arrays_are_rewritten_and_a_setting_turns_that_off.__code__.co_firstlineno + 4
    assert f"test_fuse.py, line {line}: fused attention (causal)" in summary(4096)
    assert "fused" not in summary(4094) + summary(4096, "compiler.fuse=false")


@pytest.mark.parametrize("cut", [lambda x: jnp.split(x, 3, -1), lambda x: (x[..., :64], x[..., 64:128], x[..., 128:])])
def test_a_fused_projection_is_not_taken_for_logits(cut, small_is_large):
    def loss_fn(model, x, key):
        queries, keys, values = cut(x @ model)
        return jnp.mean(jax.nn.softmax(queries @ keys.mT) @ values)

    summary = make(np.ones((64, 192)), loss_fn, SGD).summary(np.ones((1, 128, 64), np.float32))
    assert "fused attention" in summary
    assert "logits" not in summary


def test_an_index_beyond_32_bits_draws_the_same_random_number():
    shape, key = (3, 70_001, 70_003), jax.random.key(1)
    (draw,) = (
        op for op in trace(lambda key: jax.random.bits(key, shape), of_type(key)).ops if op.name == "random_bits"
    )
    places = np.array([[0, 0, 5], [0, 61_354, 17], [2, 70_000, 70_002]])
    found = bits_at(draw, key, lambda dim: jnp.asarray(places[:, dim]))
    high, low = np.divmod(np.ravel_multi_index(places.T, shape), 2**32)
    halves = threefry_2x32(jax.random.key_data(key), np.uint32([*high, *low]))
    assert found.tolist() == (halves[:3] ^ halves[3:]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jax's window", "flax", "left padding", "soft cap"])
def test_the_tpus_kernel_gets_the_masks(name, monkeypatch):
    monkeypatch.setattr(spellings, "LENGTH", 1024)
    monkeypatch.setitem(globals(), "LENGTH", 1024)
    lines = check(loss_of(ATTENTION[name][0], squares), "compiler.kernels=interpret", tolerance=1e-4)
    assert "fused attention" in lines


@pytest.mark.slow
def test_in_16_bits_the_result_is_that_of_the_code_as_written(small_is_large):
    loss_fn, model, batch = loss_of(ATTENTION["flax"][0], LOSSES["smoothed"]), model_of(2), batch_of(ROWS)
    fused, written = (
        make(model, loss_fn, SGD, "precision.compute=bfloat16", f"compiler.fuse={x}") for x in ("true", "false")
    )
    assert float(fused.step(batch)["loss"]) == pytest.approx(float(written.step(batch)["loss"]), rel=5e-3)
    assert max(update_errors(by_path(model), dict(fused.params), dict(written.params)).values()) < BFLOAT16.updates


def like_t5(q, k, v, batch):
    """The padding is added to the bias, and that to the scores."""
    bias = jnp.take(batch["weights"]["table"], jnp.clip(distance(), -3, 4) + 3, axis=0).transpose(2, 0, 1)[None]
    hidden = jnp.where(of_keys(batch["right"]), 0, -1e9).astype(bias.dtype)
    return jax.nn.dot_product_attention(q, k, v, bias=bias + hidden, is_causal=True)


@pytest.mark.sampled
@pytest.mark.parametrize(("attend", "devices"), [(like_t5, 1), (ATTENTION["relative bias"][0], 4)])
def test_cudnn_gets_a_bias_that_the_rows_share(attend, devices, small_is_large, monkeypatch):
    work = cudnn_model.install(monkeypatch)
    monkeypatch.setattr(attention_bias, "lack_on_gpus", lambda *_: None)
    lines = check(loss_of(attend, squares), f"mesh.tensor={min(devices, 2)}", devices=devices, tolerance=1e-4)
    assert "a bias)" in lines
    assert work["calls with a bias"]


@pytest.mark.gpu_compiler
def test_a_bias_padding_and_dropout_compile_for_gpus_in_little_memory():
    rows, length, heads = 16, 2048, 8

    def loss_fn(model, batch, key):
        x, places = model["embed"][batch["tokens"]], jnp.arange(length)
        bias = model["table"][jnp.clip(places[:, None] - places, -3, 4) + 3].transpose(2, 0, 1)[None]
        dropout = {"dropout_rate": 0.1, "dropout_rng": key, "broadcast_dropout": False}
        for attend in (
            functools.partial(jax.nn.dot_product_attention, bias=bias),
            functools.partial(jax.nn.dot_product_attention, mask=of_keys(batch["tokens"] > 0), is_causal=True),
            functools.partial(linen.dot_product_attention, **dropout),
        ):
            x += attend(*[x.reshape(rows, length, heads, -1)] * 3).reshape(x.shape)
        return jnp.mean(x**2)

    model, batch = normal(0, embed=(64, 512), table=(8, heads)), {"tokens": np.zeros((rows, length), np.int32)}
    result = plan(model, loss_fn, batch=batch, target="h100-1")
    for verdict in ("fused attention (a bias)", "fused attention (causal, padding)", "tiles and not fused"):
        assert verdict in str(result)
    assert result.bytes_per_device < 4 * rows * heads * length**2  # which is one layer's scores in float32
