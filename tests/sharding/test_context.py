"""Steps with `mesh.context`, against the same step on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import SGD, assert_close, collectives, make, normal
from zerojax.models import Llama, language_model_loss, llama, tiles
from zerojax.pipeline import stages
from zerojax.tasks import resolve_task
from zerojax.train.settings import trainer_config
from zerojax.trees import by_path

LENGTH = 24
SHAPE = {"layers": 2, "width": 16, "heads": 2, "vocab_size": 37, "mlp_width": 24}
MODELS = {
    "llama": {"kv_heads": 1},
    "gemma3": {"architecture": "gemma3", "sliding_window": 5, "layer_types": ["sliding", "full"], "kv_heads": 1},
    "gpt2": {"architecture": "gpt2", "max_positions": LENGTH, "dropout": 0.1},
    "lora": {"lora": {"rank": 2}, "remat": "full"},
}
STAGES = ["pipeline.stages=2", "batch.microbatches=2"]
CHUNKS = [*STAGES, "pipeline.sequence_chunks=2"]

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

IDS = np.random.default_rng(0).integers(37, size=(4, LENGTH + 1))
SEGMENTS = np.int32(np.arange(LENGTH) > np.array([[3], [11], [14], [LENGTH]]))
TEXT = {"tokens": IDS[:, :-1], "targets": IDS[:, 1:], "segments": SEGMENTS}


def stepped(engine, batch):
    """The loss, and the weights less their gradients."""
    return {"loss": engine.step(batch)["loss"]} | dict(engine.params)


def decoder(name, *layout, devices=1):
    config = zerojax.load_config({"model": SHAPE | MODELS[name]})
    return make(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, SGD, *layout, devices=devices)


@functools.cache
def on_one_device(name):
    return stepped(decoder(name), TEXT)


@pytest.mark.parametrize(
    ("name", "devices", "layout"),
    [
        ("gemma3", 4, ["mesh.context=4"]),
        slow("gpt2", 6, ["mesh.context=3"]),
        slow("llama", 8, ["mesh.context=2", "mesh.tensor=2", *CHUNKS]),
    ],
    ids=str,
)
def test_a_built_in_model_takes_the_step_of_one_device(caplog, name, devices, layout):
    assert_close(stepped(decoder(name, *layout, devices=devices), TEXT), on_one_device(name))
    assert "lock-step" not in caplog.text


@pytest.mark.slow
def test_stages_in_lock_step_take_the_same_step(monkeypatch):
    monkeypatch.setattr(stages, "may_abort_partitioner", lambda _: True)
    assert_close(stepped(decoder("llama", "mesh.context=4", *STAGES, devices=8), TEXT), on_one_device("llama"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tile", "layout"), [("llama", 4, ["mesh.tensor=2"]), ("lora", 3, [])], ids=str)
def test_tiles_change_no_result_and_move_no_activation(monkeypatch, name, tile, layout):
    expected = on_one_device(name)
    monkeypatch.setattr(tiles, "_LONGEST_UNTILED", 0)
    monkeypatch.setattr(tiles, "_TILE_LENGTH", tile)
    engine = decoder(name, "mesh.context=2", *layout, devices=4)
    assert "collective-permute" not in dict(collectives(engine.lower(TEXT).compile().as_text()))
    assert_close(stepped(engine, TEXT), expected)


def test_a_length_with_no_divisor_is_tiled_with_padding(monkeypatch):
    monkeypatch.setattr(tiles, "_LONGEST_UNTILED", 0)
    monkeypatch.setattr(tiles, "_TILE_LENGTH", 4)
    layer, x, seen = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), normal(0, x=(2, 11, 3))["x"], []
    result = tiles.in_tiles(lambda layer, x: seen.append(x.shape) or layer(x), (layer,), x)
    np.testing.assert_allclose(result, x @ layer.kernel[...], atol=1e-6)
    assert set(seen) == {(2, 4, 3)}


def test_learned_positions_count_the_earlier_tokens_of_a_document_in_any_order():
    ids = np.random.default_rng(0).integers(-1, 3, size=(3, 20))
    expected = [[np.sum(row[:place] == row[place]) for place in range(20)] for row in ids]
    np.testing.assert_array_equal(jax.jit(llama._count_earlier)(ids), expected)


def own_block(layer, x, segments):
    queries, keys, values = jnp.unstack((x @ layer["in"]).reshape(*x.shape[:2], 3, 2, 4), axis=2)
    return x + zerojax.attention(queries, keys, values, segments=segments).reshape(x.shape) @ layer["out"]


def own_loss(model, batch, key):
    x = model["embed"][batch["tokens"]]
    for layer in model["layers"]:
        x = own_block(layer, x, batch["segments"])
    return jnp.mean(x**2)


OWN_PIPELINE = zerojax.Pipeline(
    layers="layers",
    before=lambda model, unit: model["embed"][unit.batch["tokens"]],
    block=lambda layer, x, unit: own_block(layer, x, unit.batch["segments"]),
    after=lambda model, x, unit: jnp.mean(x**2),
)


@pytest.mark.parametrize(
    ("loss_fn", "devices", "layout"),
    [
        (own_loss, 4, ["mesh.context=2"]),
        slow(own_loss, 8, ["mesh.context=4", *STAGES]),
        slow(OWN_PIPELINE, 4, ["mesh.context=2", *STAGES]),
    ],
    ids=["plain", "plain in stages", "pipeline"],
)
def test_a_users_model_gets_the_gradients_that_it_has_outside_an_engine(loss_fn, devices, layout):
    layers = [normal(seed, **{"in": (8, 24), "out": (8, 8)}) for seed in range(2)]
    model = jax.tree.map(lambda x: x / 3, normal(2, embed=(37, 8)) | {"layers": layers})
    loss, grads = jax.jit(jax.value_and_grad(own_loss))(model, TEXT, None)
    expected = jax.tree.map(np.subtract, model, grads)
    if loss_fn is OWN_PIPELINE:
        model, expected = (
            m | {"layers": jax.tree.map(lambda *x: np.stack(x), *m["layers"])} for m in (model, expected)
        )
    engine = make(model, loss_fn, SGD, *layout, devices=devices)
    assert "all_to_all" in engine.lower(TEXT).as_text()
    assert_close(stepped(engine, TEXT), {"loss": loss} | by_path(expected))


def test_the_trainer_refuses_a_length_that_does_not_divide(compilations):
    config = trainer_config(["mesh.context=2", "mesh.tensor=2", *CHUNKS, "data.sequence_length=100"])
    message = "data.sequence_length 100 .* mesh.context 2 x mesh.tensor 2 x pipeline.sequence_chunks 2; try 96 or 104"
    with pytest.raises(zerojax.ConfigError, match=message):
        resolve_task(config, None, for_shapes_only=True)
    assert not compilations
