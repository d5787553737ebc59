"""Stages share out the main run of layers, however its layers differ, and give the result of the plain loss."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.backends.models import T5, Adapted
from tests.common import SGD, assert_close, collectives, make, normal
from tests.passes.models import next_token_loss, texts, translation_loss, translations
from tests.passes.plain_loop import BASE, check
from zerojax import ConfigError
from zerojax.params.trees import by_path

X = normal(99, x=(8, 3, 6))["x"]
STAGES = ["pipeline.stages=2", "batch.microbatches=2"]
INTERLEAVED = "pipeline.schedule=interleaved"


def weights(seed, **shapes):
    return {name: np.float32(0.3) * array for name, array in normal(seed, **shapes).items()}


def blocks(count, hidden=10, seed=0):
    return [weights(seed + index, up=(6, hidden), down=(hidden, 6)) for index in range(count)]


def block(layer, x):
    hidden = x @ layer["up"] + (x @ layer["a"] @ layer["b"] if "a" in layer else 0)
    return x + jnp.tanh(hidden) @ layer["down"]


def through(layers, x):
    return functools.reduce(lambda x, layer: block(layer, x), layers, x)


def tower(model, x, key):
    x = through(model["h"], x)
    return jnp.mean(jnp.sin(x @ model["head"] if "head" in model else x))


def adapted(*indices, layers=4):
    return {"h": [x | (weights(i, a=(6, 2), b=(2, 10)) if i in indices else {}) for i, x in enumerate(blocks(layers))]}


def summary(model, loss_fn, *config, devices=2):
    """The loss is read, and nothing is compiled."""
    return make(model, loss_fn, SGD, STAGES, *config, devices=devices).summary(X)


def check_step(model, loss_fn, *config, devices=4, frozen=()):
    loss, grads = jax.jit(jax.value_and_grad(loss_fn))(model, X, None)
    rules = {"optimizer.rules": [{"match": f"{prefix}*", "lr_scale": 0} for prefix in frozen]}
    engine = make(model, loss_fn, SGD, STAGES, rules, *config, devices=devices)
    expected = {x: w - (0 if x.startswith(frozen) else by_path(grads)[x]) for x, w in by_path(model).items()}
    assert_close({"loss": engine.step(X)["loss"], **engine.params}, expected | {"loss": loss})
    return engine


def encoder_decoder(model, x, key):
    memory = through(model["encoder"], x[:, :2]) * model["norm"]
    x = jnp.tanh(x @ model["lift"])
    for layer in model["decoder"]:
        x = block(layer, x) + memory.mean(1, keepdims=True) @ layer["cross"]
    return jnp.mean(jnp.sin(x)) + jnp.mean(memory**2)


def two_towers(model, x, key):
    return jnp.mean(jnp.sin(through(model["encoder"], x) * through(model["decoder"], x[:, :1])))


def with_a_teacher(model, x, key):
    """The teacher's layers have no derivative."""
    target = x
    for layer in model["encoder"]:
        step = functools.partial(lambda layer, state: (state[0] + 1, block(layer, state[1])), layer)
        target = jax.lax.while_loop(lambda state: state[0] < 2, step, (0, target))[1]
    return jnp.mean((through(model["decoder"], x) - jax.lax.stop_gradient(target)) ** 2)


def with_gains_and_adapters_elsewhere(model, x, key):
    for index, layer in enumerate(model["h"]):
        x = block(layer, x) * model["gains"][index]
        if index >= 3:
            x = x + x @ model["adapters"][index - 3]["a"] @ model["adapters"][index - 3]["b"]
    return jnp.mean(jnp.sin(x))


def with_small_terms_kept_to_the_end(model, x, key):
    terms = []
    for layer in model["h"]:
        x = block(layer, x)
        terms.append(x[..., 0] @ layer["down"][:3, :2])
    return jnp.mean(jnp.sin(x)) + jnp.mean(jnp.stack(terms).prod(0))


def with_integers_and_complex_numbers(model, x, key):
    """The encoder gives ids, which the decoder reads and predicts."""
    encoded = through(model["encoder"], x)
    ids, is_kept, turn = encoded.argmax(-1) - 100_003, encoded > 0, jnp.exp(1j * encoded)
    x = model["lift"][ids + 100_003]
    for layer in model["decoder"]:
        x = jnp.where(is_kept, block(layer, x), (x * turn).real)
    return -jnp.mean(jnp.take_along_axis(jax.nn.log_softmax(x), ids[..., None] + 100_003, -1))


def with_a_lesser_run_twice(model, x, key):
    return jnp.mean(through(model["encoder"], through(model["decoder"], x) * through(model["decoder"], -x)) ** 2)


def narrowing(model, x, key):
    x = through(model["h"][:2], x) @ model["merge"]
    return jnp.mean(jnp.sin(through(model["h"][2:], x)))


HALVES = {
    "encoder": blocks(3),
    "decoder": [layer | weights(i, cross=(6, 6)) for i, layer in enumerate(blocks(2, seed=5))],
} | weights(9, norm=6, lift=(6, 6))
ELSEWHERE = {"h": blocks(5), "adapters": [weights(i, a=(6, 1), b=(1, 6)) for i in range(2)], "gains": np.ones(5, "f")}
NARROWING = {"h": blocks(2) + [weights(i, up=(4, 9), down=(9, 4)) for i in range(2)]} | weights(0, merge=(6, 4))
LOSSES = {
    "encoder and decoder": (HALVES, encoder_decoder, [], ()),
    "in virtual stages": (HALVES, encoder_decoder, [INTERLEAVED, "zero.stage=1"], ()),
    "frozen encoder": (HALVES, encoder_decoder, ["zero.stage=2"], ("encoder",)),
    "adapters in turn": (adapted(1, 3), tower, ["pipeline.stages=4"], ()),
    "adapters alone": (adapted(2, 3), tower, [INTERLEAVED], tuple(f"h/{i}/{x}" for i in range(4) for x in "ud")),
    "frozen first layers": (adapted(layers=6), tower, ["zero.stage=0"], ("h/0", "h/1", "h/2", "h/3")),
    "two towers": (HALVES, two_towers, [], ()),
    "teacher": (HALVES, with_a_teacher, [], ()),
    "not only floats": (HALVES, with_integers_and_complex_numbers, [], ()),
    "a lesser run twice": (HALVES, with_a_lesser_run_twice, [], ()),
    "elsewhere": (ELSEWHERE, with_gains_and_adapters_elsewhere, [], ()),
    "small skips": (adapted(), with_small_terms_kept_to_the_end, [], ()),
    "narrowing": (NARROWING, narrowing, ["layers.offload=true"], ()),
    "a narrow first layer": ({"h": blocks(1, 2) + blocks(4)}, tower, ["mesh.tensor=2"], ()),
}


def test_an_encoder_and_a_decoder_are_both_shared_out():
    found = "3 from encoder/0 to encoder/2, 2 from decoder/0 to decoder/1, shared out"
    assert found in check_step(HALVES, encoder_decoder, devices=2).summary()


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
def test_the_step_and_the_evaluation_are_those_of_the_plain_loss(name):
    model, loss_fn, config, frozen = LOSSES[name]
    engine = check_step(model, loss_fn, config, frozen=frozen)
    assert engine.evaluate(X)["loss"] == pytest.approx(float(jax.jit(loss_fn)(engine.model, X, None)), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "config", "found"),
    [
        ("t5", 4, STAGES, "3 from encoder/block/0 to encoder/block/2, 3 from decoder/block/0 to decoder/block/2, sh"),
        ("t5", 3, ["pipeline.stages=3", INTERLEAVED], "layers 1+1+1 then 1+1+1"),
        ("t5", 4, [], "3 from decoder/block/0 to decoder/block/2"),
        ("linen_dit", 4, ["pipeline.stages=4"], "4 from DiTBlock_0 to DiTBlock_3, shared out"),
        ("adapted", 4, [*STAGES, INTERLEAVED, "zero.stage=1"], "4 from h/0 to h/3, shared out"),
        ("dense_among_experts", 4, [*STAGES, "pipeline.schedule=gpipe"], "4 from layers/0 to layers/3, shared out"),
        ("indexed", 4, STAGES, "4 from blocks[0] to blocks[3], shared out"),
        ("indexed", 4, ["layers.remat=full"], "4 from blocks[0] to blocks[3]; 4 of 4 scanned, remat full"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_model_with_dropout_trains_as_in_a_plain_loop(name, devices, config, found, caplog):
    assert found in check(name, *config, devices=devices).summary()
    assert "lock-step" not in caplog.text


@pytest.mark.slow
def test_unlike_layers_give_the_same_in_lock_step(caplog):
    def loss_fn(model, x, key):
        for layer in model["h"]:
            x = block(layer, jnp.roll(x, 1, axis=0))
        return jnp.mean(jnp.sin(x))

    check_step(adapted(0, 1, 3, layers=5), loss_fn, "layers.offload=true", "batch.microbatches=1")
    assert "lock-step" in caplog.text


def test_sublayers_that_differ_make_one_layer_and_like_blocks_in_groups_do_not():
    def loss_fn(model, x, key):
        return jnp.mean(through([part["mlp"] for group in model["block"] for part in group["layer"]], x))

    def model(*widths):
        return {"block": [{"layer": [{"mlp": blocks(1, width)[0]} for width in widths]} for _ in range(3)]}

    assert "layers: 3 from block/0 to block/2, shared" in summary(model(4, 12), loss_fn)
    assert "layers: 6 from block/0/layer/0 to block/2/layer/1, shared" in summary(model(4, 4), loss_fn)


def test_a_list_of_experts_is_a_part_of_its_layer():
    def loss_fn(model, x, key):
        x = block(model["h"][0], x)
        for layer in model["h"][1:]:
            shares = jax.nn.softmax(x @ layer["gate"])
            x = sum(shares[..., i, None] * block(each["mlp"], x) for i, each in enumerate(layer["pool"]))
        return jnp.mean(x)

    sparse = {"pool": [{"mlp": each} for each in blocks(3)]} | weights(0, gate=(6, 3))
    assert "layers: 4 from h/0 to h/3, shared out" in summary({"h": [*blocks(1, 30), sparse, sparse, sparse]}, loss_fn)


@pytest.mark.sampled
@pytest.mark.parametrize("indices", [(3,), (1, 2, 3), (0, 2)], ids=str)
def test_single_matrices_are_shared_out_with_those_that_have_adapters(indices):
    def loss_fn(model, x, key):
        for layer in model["h"]:
            x = jnp.tanh(x @ (layer["w"] + layer["a"] @ layer["b"] if "a" in layer else layer["w"]))
        return jnp.mean(x)

    model = {"h": [weights(i, w=(6, 6), **({"a": (6, 2), "b": (2, 6)} if i in indices else {})) for i in range(4)]}
    assert "layers: 4 from h/0 to h/3, shared out" in summary(model, loss_fn)


def test_embedders_and_heads_are_not_taken_for_the_main_run():
    """The embedders have more weights than the blocks, and the heads more arithmetic."""

    def loss_fn(model, x, key):
        x = through(model["h"], x + sum(block(each, x[:, :1]) for each in model["embedders"]))
        return sum(jnp.mean(jnp.sin(x @ head)) for head in model["heads"])

    model = {"embedders": blocks(2, 30), "h": blocks(4), "heads": [*weights(0, a=(6, 50), b=(6, 50)).values()]}
    text = summary(model, loss_fn)
    assert "layers: 4 from h/0 to h/3, shared out" in text
    assert "first or last stage: embedders/0, embedders/1, heads/0, heads/1" in text


def test_a_run_with_few_weights_and_far_larger_activations_is_not_shared_out():
    def loss_fn(model, x, key):
        return jnp.mean(through(model["h"], through(model["pixels"], x.repeat(8, 1)).mean(1)))

    assert "layers: 4 from h/0 to h/3, shared out" in summary({"pixels": blocks(2, 2), "h": blocks(4)}, loss_fn)


def test_layers_whose_weights_travel_anyway_are_shared_out_by_their_arithmetic():
    model = {"encoder": blocks(6), "decoder": blocks(2)}

    def loss_fn(model, x, key):  # a layer of the decoder has three times as many positions
        return jnp.mean(through(model["decoder"], x + through(model["encoder"], x[:, :1])))

    assert "layers 6+2, " in summary(model, loss_fn)


def test_layers_run_where_the_largest_stack_stores_them():
    """The stack of the last eight has four on each stage."""
    assert "layers 6+4, " in summary({"h": blocks(2, 2) + blocks(8, 40)}, tower)


def test_an_imbalance_is_reported_with_its_figures_and_a_number_of_stages_that_has_none():
    """Each product runs once forward and twice backward. No way of sharing out the layers can balance this head."""
    layer, head = 3 * 2 * 60, 3 * 6 * 80
    first, total = 3 * layer - 60, 8 * layer - 60 + head  # the batch needs no gradient
    model = {"h": blocks(8)} | weights(0, head=(6, 80))
    shares = ", ".join(f"{x / total:.0%}" for x in (first, 2 * layer, 2 * layer, layer + head))
    with pytest.warns(UserWarning, match=f"unbalanced: they do {shares} of .* {head / total:.0%} after .*stages to 2"):
        assert f"unbalanced: they do {shares}" in summary(model, tower, "pipeline.stages=4", devices=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "stages: they do " in summary(model, tower, devices=4)


@pytest.mark.slow
def test_the_weights_that_all_layers_have_stay_on_their_stages():
    text = make(adapted(3), tower, SGD, STAGES, devices=2).lower(X).compile().as_text()
    assert collectives(text)
    assert not [types for _, types in collectives(text) if re.search(r"6,10\]|10,6\]|5,6\]|6,5\]", types)]


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 3])
def test_no_device_holds_more_of_an_encoder_and_a_decoder_than_its_stage_runs(zero, capfd):
    def loss_fn(model, x, key):
        return jnp.mean(through(model["decoder"], jnp.sin(through(model["encoder"], x))))

    model = {half: [weights(0, up=(32, 64), down=(64, 32))] * 8 for half in ("encoder", "decoder")}
    engine = make(model, loss_fn, SGD, "pipeline.stages=4", f"zero.stage={zero}", devices=8)
    text = engine.lower(np.ones((8, 32), np.float32)).compile().as_text()
    sizes = [np.prod([*map(int, shape.split(","))]) for shape in set(re.findall(r"f32\[([\d,]+)\]", text))]
    assert max(sizes) == 4 * 32 * 64 // (2 if zero == 3 else 1)
    assert "Involuntary" not in capfd.readouterr().err


@pytest.mark.slow
def test_frozen_first_layers_have_no_backward_pass():
    """Their two products run once. Those of the others run forward, the first again, and both twice backward."""
    rules = {"optimizer.rules": [{"match": "h/[01]/*", "lr_scale": 0}]}
    text = make(adapted(), tower, SGD, STAGES, rules, "layers.remat=full", devices=2).lower(X).compile().as_text()
    assert text.count(" dot(") == 2 + (2 + 1 + 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "adapted"])
def test_stages_train_as_one_does_in_16_bits(name):
    model, loss_fn, batch = {
        "t5": (T5(nnx.Rngs(0), (3, 2)), translation_loss, translations(0, 8)),
        "adapted": (Adapted(nnx.Rngs(0), (2, 3)), next_token_loss, texts(0, 8)),
    }[name]
    rules = {"optimizer.rules": [{"match": "*/0/*", "lr_scale": 0}], "precision.compute": "bfloat16"}
    one, two = (make(model, loss_fn, BASE, rules, f"pipeline.stages={n}", devices=n).step(batch) for n in (1, 2))
    assert_close({x: float(two[x]) / float(one[x]) for x in ("loss", "grad_norm")}, {"loss": 1, "grad_norm": 1}, 0.005)


@pytest.mark.slow
def test_too_few_layers_are_named_and_the_way_out_works():
    def loss_fn(model, x, key):
        return jnp.mean(through([*model["embedders"], *model["body"].values()], x))

    model = {"embedders": blocks(2, 2), "body": dict(zip("abcd", blocks(4), strict=True))}
    with pytest.raises(ConfigError, match=r"2 layers; use at most 2\. .* embedders/0 to embedders/1; .*layers.path"):
        summary(model, loss_fn, "pipeline.stages=4", devices=4)
    with pytest.warns(UserWarning, match="unbalanced.*set layers.path"):
        summary(model, loss_fn)
    assert "4 from body/a to body/d" in summary(model, loss_fn, "pipeline.stages=4", "layers.path=body/*", devices=4)


@pytest.mark.slow
def test_large_terms_that_skip_ahead_are_refused_and_the_way_out_works():
    def loss_fn(reduce, model, x, key):
        terms = []
        for layer in model["h"]:
            x = block(layer, x)
            terms.append(reduce(x**2))
        return sum(map(jnp.mean, terms))

    with pytest.raises(ConfigError, match=r"makes a float32\[4, 3, 6\] that skips ahead.* reduce it to a scalar"):
        summary(adapted(layers=6), functools.partial(loss_fn, lambda term: term))
    assert "6 from h/0 to h/5, shared out" in summary(adapted(layers=6), functools.partial(loss_fn, jnp.mean))
