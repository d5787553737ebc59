"""The groups that the loss shows: training with them, and keeping them across checkpoints."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import traverse_util

from tests import reference
from tests.common import assert_close, assert_same_bits, make, normal
from tests.fixtures import version_1
from zerojax import CheckpointError, read_manifest
from zerojax.checkpoint.manifest import serialize
from zerojax.plan import plan

TOKENS = np.random.default_rng(0).integers(11, size=(3, 8, 5))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.MultiHeadDotProductAttention(2, use_bias=False, name="attention")(nn.LayerNorm()(x)), None


class Transformer(nn.Module):
    is_scanned: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 8, name="words")(tokens)
        if self.is_scanned:
            x = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)(name="all")(x)[0]
        else:
            x = Block()(Block()(x)[0])[0]
        return nn.Dense(11, name="output")(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_scanned", "layout", "devices"),
    [
        (True, {}, 1),
        (False, {"zero.stage": 3, "mesh.tensor": 2}, 4),
        (True, {"pipeline.stages": 2, "batch.microbatches": 2, "zero.offload_optimizer": True}, 4),
    ],
)
def test_a_linen_transformer_trains_as_the_reference_does(is_scanned, layout, devices):
    def loss_fn(variables, tokens, key):
        logits = Transformer(is_scanned).apply(variables, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def of_flat(params, tokens):
        return loss_fn({"params": traverse_util.unflatten_dict(params, "/")}, tokens, None)

    variables = jax.jit(Transformer(is_scanned).init)(jax.random.key(0), TOKENS[0])
    params = traverse_util.flatten_dict(variables["params"], sep="/")
    muon = {path: ((-3, -2), (-1,)) if "/out/" in path else ((-3,), (-2, -1)) for path in params if "attention" in path}
    engine = make(variables, loss_fn, "optimizer.lr=0.01", layout, devices=devices)
    for tokens in TOKENS:
        engine.step(tokens)
    assert_close(engine.params, reference.train(params, of_flat, TOKENS, lr=0.01, muon=muon)[0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"zero.stage": 3}, {"pipeline.stages": 2, "batch.microbatches": 2}], ids=str)
def test_the_last_of_a_list_of_like_layers_is_a_head_in_any_layout(layout):
    def loss_fn(model, x, key):
        for index in range(4):
            x = jnp.tanh(x @ model[f"layer_{index}"])
        return jnp.mean(x**2)

    model = {name: 0.4 * x for name, x in normal(0, **{f"layer_{index}": (6, 6) for index in range(4)}).items()}
    engine, batches = make(model, loss_fn, "optimizer.lr=0.01", layout, devices=2), normal(1, x=(2, 16, 6))["x"]
    for x in batches:
        engine.step(x)
    expected, _ = reference.train(model, lambda model, x: loss_fn(model, x, None), batches, lr=0.01, muon=[*model][:3])
    assert_close(engine.params, expected, 1e-4)


MODEL = normal(0, words=(11, 6), heads=(6, 2, 3), mix=(6, 6), output=(6, 4))
GROUPS = {"words": "adamw", "heads": "muon", "mix": "muon", "output": "adamw"}


def loss_fn(model, tokens, key):
    x = jnp.tanh(jnp.einsum("btd,dnh->btnh", model["words"][tokens], model["heads"])).reshape(*tokens.shape, 6)
    return jnp.mean((x @ model["mix"].T @ model["output"]) ** 2)


def other_loss(model, tokens, key):
    """It multiplies by `heads` along other dims, and `mix` is its head."""
    x = jnp.einsum("btnh,dnh->btd", model["words"][tokens].reshape(*tokens.shape, 2, 3), model["heads"])
    return jnp.mean((x @ model["mix"]) ** 2)


def groups_of(engine):
    return {row[0]: row[-5] for row in map(str.split, engine.summary().splitlines()) if row[0] in MODEL}


def saved(engine, folder):
    engine.save(folder)
    engine.wait()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A folder with a checkpoint of step 1, the updates' records, and the weights after the next step."""
    engine, folder = make(MODEL, loss_fn), tmp_path_factory.mktemp("run")
    engine.step(TOKENS[0])
    saved(engine, folder)
    engine.step(TOKENS[1])
    return folder, engine.update_specs, dict(engine.params)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_summary_says_that_its_groups_are_guesses_until_it_has_a_batch():
    engine = make(MODEL, loss_fn)
    assert "groups are guesses" in engine.summary()
    assert "guesses" not in engine.summary(TOKENS[0])
    assert groups_of(engine) == GROUPS


def test_a_plan_counts_the_true_groups_state_even_without_a_compiler(no_gpu_compiler):
    result = plan(MODEL, loss_fn, batch=TOKENS[0], target="h100-1")
    moments = sum(MODEL[path].nbytes * (1 if group == "muon" else 2) for path, group in GROUPS.items())
    assert result.bytes_by_kind["optimizer"] == moments + 4  # and the count of updates


def test_the_run_is_that_of_the_reference(run):
    muon = {"heads": ((0,), (1, 2)), "mix": ((1,), (0,))}
    expected, _ = reference.train(MODEL, lambda model, x: loss_fn(model, x, None), TOKENS[:2], lr=3e-4, muon=muon)
    assert_close(run[2], expected, 1e-6)


@pytest.mark.parametrize("steps_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_resumed_run_goes_on_bit_for_bit(run, caplog, steps_first):
    (folder, _, expected), engine = run, make(MODEL, loss_fn)
    if steps_first:
        engine.step(TOKENS[2])
    engine.load(folder)
    assert groups_of(engine) == GROUPS
    engine.step(TOKENS[1])
    assert_same_bits(dict(engine.params), expected)
    assert "moments" not in caplog.text


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_resumed_run_keeps_its_groups_and_matrices_under_another_loss(run, reads_first):
    (folder, expected, _), engine = run, make(MODEL, other_loss)
    if reads_first:
        engine.summary(TOKENS[0])
        assert (engine.update_specs["heads"].matrix, groups_of(engine)["mix"]) == (((1, 2), (0,)), "adamw")
    engine.load(folder)
    engine.summary(TOKENS[0])
    assert engine.update_specs == expected


def test_loading_only_the_weights_or_failing_to_load_leaves_the_groups_to_the_loss(run):
    engine, other = make(MODEL, other_loss), make(MODEL | normal(0, heads=(6, 6)), other_loss)
    engine.load(run[0], weights_only=True)
    engine.summary(TOKENS[0])
    assert groups_of(engine)["mix"] == "adamw"
    with pytest.raises(CheckpointError, match="another model"):
        other.load(run[0])
    assert "groups are guesses" in other.summary()


@pytest.mark.parametrize("reads_first", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpoint_from_before_the_first_step_pins_no_guesses(run, tmp_path, caplog, reads_first):
    saved(make(MODEL, loss_fn), tmp_path)
    engine = make(jax.tree.map(np.zeros_like, MODEL), loss_fn)
    if reads_first:
        engine.step(TOKENS[2])
    engine.load(tmp_path)
    for tokens in TOKENS[:2]:
        engine.step(tokens)
    assert_same_bits(dict(engine.params), run[2])
    assert "moments" not in caplog.text


@pytest.mark.slow
def test_a_checkpoint_without_roles_keeps_the_groups_that_names_and_ranks_gave(tmp_path, caplog):
    """Versions up to 0.2.0 wrote only `tables`, left rank 3 to AdamW, and gave Muon such a head."""
    rules = [{"match": "heads", "use": "adamw"}, {"match": "output", "use": "muon"}]
    first, resumed = make(MODEL, loss_fn, {"optimizer.rules": rules}), make(MODEL, loss_fn)
    first.step(TOKENS[0])
    saved(first, tmp_path)
    older = read_manifest(tmp_path).model_copy(update={"roles": None, "tables": ("words",)})
    (tmp_path / "1/manifest.json").write_bytes(serialize(older))
    resumed.load(tmp_path)
    for engine in (first, resumed):
        engine.step(TOKENS[1])
    assert groups_of(resumed) == GROUPS | {"heads": "adamw", "output": "muon"}
    assert_close(resumed.params, first.params, 1e-6)
    assert "moments" not in caplog.text


def test_a_released_runs_head_stays_with_muon_and_its_next_checkpoint_says_so(tmp_path):
    engine = version_1.engine(1)
    engine.summary(version_1.BATCH)
    assert engine.update_specs["kernel"].group == "adamw"
    engine.load(version_1.__file__.removesuffix(".py"))
    engine.summary(version_1.BATCH)
    saved(engine, tmp_path)
    manifest = json.loads((tmp_path / "2/manifest.json").read_text())
    assert manifest["training"]["kernel"]["group"] == "muon"
    assert manifest["roles"]["kernel"] == {"in_dims": [0], "out_dims": [1], "is_hidden": True}
