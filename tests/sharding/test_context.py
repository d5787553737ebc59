"""Steps with `mesh.context`, against the same step on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import SGD, assert_close, make, normal
from zerojax.kernels.positions import positions_in_documents
from zerojax.models import Llama, cross_entropy, in_tiles, language_model_loss
from zerojax.models.rotary import rotate
from zerojax.params.trees import by_path
from zerojax.tasks import resolve_task
from zerojax.train.settings import trainer_config

LENGTH = 24
SHAPE = {"layers": 2, "width": 16, "heads": 2, "vocab_size": 37, "mlp_width": 24}
GEMMA = {"architecture": "gemma3", "sliding_window": 5, "layer_types": ["sliding", "full"], "kv_heads": 1}
STAGES = ["pipeline.stages=2", "batch.microbatches=2"]
CHUNKS = [*STAGES, "pipeline.sequence_chunks=2"]

slow = functools.partial(pytest.param, marks=pytest.mark.slow)

IDS = np.random.default_rng(0).integers(37, size=(4, LENGTH + 1))
SEGMENTS = np.int32(np.arange(LENGTH) > np.array([[3], [11], [14], [LENGTH]]))
TEXT = {"tokens": IDS[:, :-1], "targets": IDS[:, 1:], "segments": SEGMENTS}


def stepped(engine, batch):
    """The loss, and the weights less their gradients."""
    return {"loss": engine.step(batch)["loss"]} | dict(engine.params)


@pytest.mark.slow
def test_a_built_in_model_takes_the_step_of_one_device(caplog):
    """With more context shards than each tensor shard has heads, and a window in every other layer."""
    config = zerojax.load_config({"model": SHAPE | GEMMA})
    engine = functools.partial(make, lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, SGD)
    sharded = engine("mesh.context=2", "mesh.tensor=2", "zero.stage=3", *CHUNKS, devices=8)
    assert_close(stepped(sharded, TEXT), stepped(engine(), TEXT))
    assert "lock-step" not in caplog.text


def test_tiles_and_the_loss_refuse_what_they_cannot_take():
    x = np.ones((1, 4, 3), np.float32)
    with pytest.raises(zerojax.ConfigError, match=r"also have .*rngs/count.*; apply dropout"):
        in_tiles(lambda dropout, x: dropout(x), [nnx.Dropout(0.5, rngs=nnx.Rngs(0))], x)
    with pytest.raises(zerojax.ConfigError, match=r"\[rows, length, width\]; got float32\[4, 3\]"):
        in_tiles(jnp.tanh, [], x[0])
    with pytest.raises(zerojax.ConfigError, match=r"head \[width, vocab\].*; got \[1, 4, 3\], \[4, 3\], "):
        cross_entropy(x, x[0], x[..., 0], x[..., 0])


def test_rotary_angles_stay_accurate_millions_of_positions_into_a_row():
    config, start = zerojax.load_config({"model": SHAPE}).model.spelled_out(), 733 * 2**13 - 2
    x = np.tile(np.repeat(np.float32([1, 0]), 8), (1, 4, 1, 1))
    angles = (start + np.arange(4))[:, None] * config.rope_theta ** -(np.arange(8) / 8)
    rotated = jax.jit(lambda start: rotate(x, start, config))(start)
    np.testing.assert_allclose(rotated[0, :, 0], np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-3)


def test_learned_positions_count_the_earlier_tokens_of_a_document_in_any_order():
    ids = np.random.default_rng(0).integers(-1, 3, size=(3, 20))
    expected = [[np.sum(row[:place] == row[place]) for place in range(20)] for row in ids]
    np.testing.assert_array_equal(jax.jit(positions_in_documents)(ids), expected)


def own_block(layer, x, segments, copies):
    """Attention takes short rows, and the projection takes so many `copies` of each position."""
    queries, keys, values = jnp.unstack((x @ layer["in"]).reshape(*x.shape[:2], 3, 2, 4), axis=2)
    mixed = zerojax.attention(queries, keys, values, segments=segments).reshape(x.shape)
    projected = in_tiles(lambda out, mixed: mixed @ out, [layer["out"]], jnp.repeat(mixed, copies, axis=1))
    return x + projected.reshape(*x.shape[:2], copies, -1).mean(2)


def own_loss(model, batch, key, copies=1):
    x = model["embed"][batch["tokens"]]
    for layer in model["layers"]:
        x = own_block(layer, x, batch["segments"], copies)
    return jnp.mean(x**2)


@functools.cache
def own_step():
    """The model, its loss, and its weights less their gradients, with no engine and no tiles."""
    layers = [normal(seed, **{"in": (8, 24), "out": (8, 8)}) for seed in range(4)]
    model = jax.tree.map(lambda x: x / 4, normal(4, embed=(37, 8)) | {"layers": layers})
    loss, grads = jax.jit(jax.value_and_grad(own_loss))(model, TEXT, None)
    return model, loss, jax.tree.map(np.subtract, model, grads)


@pytest.mark.parametrize("layout", [[], slow([*STAGES, "pipeline.schedule=interleaved"])], ids=["alone", "in stages"])
def test_a_users_model_gets_the_gradients_that_it_has_outside_an_engine(caplog, layout):
    model, loss, expected = own_step()
    in_three_tiles = functools.partial(own_loss, copies=2731)  # 32772 positions on each context shard
    engine = make(model, in_three_tiles, SGD, "mesh.context=2", *layout, devices=4)
    assert_close(stepped(engine, TEXT), {"loss": loss} | by_path(expected))
    program = engine.lower(TEXT).as_text()
    assert "all_to_all" in program
    assert "x10924x8xf32" in program
    assert "lock-step" not in caplog.text


def test_the_trainer_refuses_a_length_that_does_not_divide(compilations):
    config = trainer_config(["mesh.context=2", "mesh.tensor=2", *CHUNKS, "data.sequence_length=100"])
    message = "data.sequence_length 100 .* mesh.context 2 x mesh.tensor 2 x pipeline.sequence_chunks 2; try 96 or 104"
    with pytest.raises(zerojax.ConfigError, match=message):
        resolve_task(config, None, for_shapes_only=True)
    assert not compilations
