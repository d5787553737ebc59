"""Steps with `mesh.context`, against the same step on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import SGD, assert_close, collectives, make, normal
from zerojax.config.schema import MeshConfig
from zerojax.models import Llama, cross_entropy, in_tiles, language_model_loss, llama, tiles
from zerojax.models.rotary import rotate
from zerojax.sharding.hints import shard_tokens
from zerojax.sharding.mesh import make_mesh
from zerojax.tasks import resolve_task
from zerojax.train.settings import trainer_config
from zerojax.trees import by_path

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


@pytest.fixture
def short_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_LONGEST_UNTILED", 0)
    monkeypatch.setattr(tiles, "_TILE_LENGTH", 4)


def test_tiles_with_padding_give_numpys_gradients_and_move_no_activation(short_tiles):
    (kernel, x), seen = normal(0, kernel=(3, 5), x=(1, 44, 3)).values(), set()

    def loss(kernel, x):
        return jnp.sum(in_tiles(lambda kernel, x: seen.add(x.shape) or x @ kernel, [kernel], shard_tokens(x)) ** 2) / 2

    with jax.set_mesh(make_mesh(MeshConfig(context=4), jax.devices()[:4])):
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(kernel, x).compile()
        d_kernel, d_x = compiled(kernel, x)
    assert_close({"kernel": d_kernel, "x": d_x}, {"kernel": x[0].T @ x[0] @ kernel, "x": x @ kernel @ kernel.T})
    assert seen == {(1, 16, 3)}
    assert {kind for kind, _ in collectives(compiled.as_text())} == {"all-reduce"}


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
    np.testing.assert_array_equal(jax.jit(llama._count_earlier)(ids), expected)


def own_block(layer, x, segments):
    queries, keys, values = jnp.unstack((x @ layer["in"]).reshape(*x.shape[:2], 3, 2, 4), axis=2)
    mixed = zerojax.attention(queries, keys, values, segments=segments).reshape(x.shape)
    return x + in_tiles(lambda out, mixed: mixed @ out, [layer["out"]], mixed)


def own_loss(model, batch, key):
    x = model["embed"][batch["tokens"]]
    for layer in model["layers"]:
        x = own_block(layer, x, batch["segments"])
    return jnp.mean(x**2)


@functools.cache
def own_step():
    """The model, its loss, and its weights less their gradients, with no engine and no tiles."""
    layers = [normal(seed, **{"in": (8, 24), "out": (8, 8)}) for seed in range(4)]
    model = jax.tree.map(lambda x: x / 4, normal(4, embed=(37, 8)) | {"layers": layers})
    loss, grads = jax.jit(jax.value_and_grad(own_loss))(model, TEXT, None)
    return model, loss, jax.tree.map(np.subtract, model, grads)


@pytest.mark.parametrize("layout", [[], slow([*STAGES, "pipeline.schedule=interleaved"])], ids=["alone", "in stages"])
def test_a_users_model_gets_the_gradients_that_it_has_outside_an_engine(request, caplog, layout):
    model, loss, expected = own_step()
    request.getfixturevalue("short_tiles")
    engine = make(model, own_loss, SGD, "mesh.context=2", *layout, devices=4)
    assert_close(stepped(engine, TEXT), {"loss": loss} | by_path(expected))
    assert "all_to_all" in engine.lower(TEXT).as_text()
    assert "lock-step" not in caplog.text


def test_the_trainer_refuses_a_length_that_does_not_divide(compilations):
    config = trainer_config(["mesh.context=2", "mesh.tensor=2", *CHUNKS, "data.sequence_length=100"])
    message = "data.sequence_length 100 .* mesh.context 2 x mesh.tensor 2 x pipeline.sequence_chunks 2; try 96 or 104"
    with pytest.raises(zerojax.ConfigError, match=message):
        resolve_task(config, None, for_shapes_only=True)
    assert not compilations
