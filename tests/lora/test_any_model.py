"""Adapters on models as users write them, against the gradient of the merged model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from tests.common import SGD, assert_close, make, normal
from tests.test_law import PLAIN_MODELS
from zerojax import ConfigError, load_config
from zerojax.models import Llama, MixtureOfExperts, language_model_loss
from zerojax.params.additions import factor_paths
from zerojax.params.trees import by_path

LORA = "model.lora={rank: 2, alpha: 3}"
X = normal(1, x=(8, 6))["x"]
TOKENS = dict(zip(("tokens", "targets"), np.random.default_rng(0).integers(256, size=(2, 8, 8)), strict=True))


def adapted(engine):
    return {path for path in engine.params if factor_paths(path)[0] in engine.params}


def with_random_b(engine, batch):
    summary = engine.summary(batch)
    names = sorted(factor_paths(path)[1] for path in adapted(engine))
    engine.set_params({x: 0.1 * y for x, y in normal(2, **{x: engine.params[x].shape for x in names}).items()})
    return summary


def check(model, loss_fn, batch, *config, devices=1, both=()):
    """A step moves A and B as the chain rule says, given the gradient of the merged model. Returns the summary."""
    engine = make(model, loss_fn, SGD, LORA, *both, *config, devices=devices)
    summary = with_random_b(engine, batch)
    whole = make(engine.model, loss_fn, SGD, *both, "layers.path=null")
    expected, merged = dict(engine.params), dict(whole.params)
    loss, expected["loss"] = engine.step(batch)["loss"], whole.step(batch)["loss"]
    expected |= {path: whole.params[path] for path in merged if "/lora/" in path}  # the model's own adapters train too
    for path, (matrix, rank, scale) in engine._program.spec.additions.adapters.items():
        stack = [dim for dim in range(merged[path].ndim) if dim not in matrix.dims]
        inputs, outputs = matrix.sizes(merged[path].shape)
        gradient, change = (
            (merged[path] - other).transpose(*stack, *matrix.dims).reshape(-1, inputs, outputs)
            for other in (whole.params[path], expected[path])
        )
        of_a, of_b = factor_paths(path)
        a, b = expected[of_a].reshape(-1, inputs, rank), expected[of_b].reshape(-1, rank, outputs)
        np.testing.assert_allclose(change, scale * a @ b, atol=1e-6)
        expected[of_a] = (a - scale * gradient @ b.mT).reshape(expected[of_a].shape)
        expected[of_b] = (b - scale * a.mT @ gradient).reshape(expected[of_b].shape)
    assert adapted(engine)
    assert_close({**engine.params, "loss": loss}, expected, 1e-4)
    return summary


@pytest.mark.sampled
@pytest.mark.parametrize(("name", "case"), PLAIN_MODELS, ids=[name for name, _ in PLAIN_MODELS])
def test_a_model_gets_adapters_with_no_hints_and_no_merged_matrix(name, case):
    has_own_derivative = name == "wrapped"
    assert ("forms the merged" in check(case.build, case.loss_fn, case.batch(0, 8))) == has_own_derivative


def tower(model, x, key):
    for layer in model["h"]:
        x = x + jnp.tanh(x @ layer["up"]) @ layer["down"].T
    return jnp.mean((x @ model["head"]) ** 2)


TOWER = {"h": [jax.tree.map(lambda w: 0.3 * w, normal(i, up=(6, 10), down=(6, 10))) for i in range(4)]}
TOWER |= normal(4, head=(6, 3))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("devices", "config"),
    [
        (4, ["pipeline.stages=2", "batch.microbatches=2"]),
        (4, ["mesh.tensor=2", "layers.remat=full"]),
        (2, ["zero.stage=1", "batch.microbatches=2", "memory.limit_gib=1"]),
        (2, ["zero.offload_params=true", "layers.offload=true"]),
    ],
)
def test_in_any_layout(devices, config):
    check(TOWER, tower, X, *config, devices=devices)


USES = {
    "reshaped": lambda w, x: jnp.einsum("ri,ihd->rhd", x, w.reshape(6, 2, 6)),
    "transposed and scaled": lambda w, x: (0.5 * w.T / 3) @ x.T,
    "split": lambda w, x: sum(x @ part for part in jnp.split(w, 3, axis=1)),
    "sliced": lambda w, x: x[:, 1:] @ w[1:, ::2] + x[:, 1:] @ jax.lax.dynamic_slice(w, (1, jnp.int32(3)), (5, 6)),
    "mapped": lambda w, x: jax.vmap(lambda row: w.T @ row)(x) + (x[:, None] @ w[None])[:, 0],
    "in calls": lambda w, x: jax.checkpoint(lambda w: jax.lax.cond(True, jnp.dot, lambda x, w: -x @ w, x, w))(w),
    "shared by a loop": lambda w, x: jax.lax.scan(lambda x, _: (jnp.tanh(x @ w)[:, :6], None), x, length=2)[0],
    "merged": lambda w, x: x @ jnp.tanh(w),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", USES)
def test_whatever_the_loss_does_to_a_weight_first(name):
    summary = check(normal(0, w=(6, 12)), lambda model, x, key: jnp.sin(USES[name](model["w"], x)).mean(), X)
    assert ("forms the merged w" in summary) == (name == "merged")


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return x + linen.MultiHeadAttention(2, qkv_features=8, name="attention")(linen.LayerNorm()(x)), None


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        layers = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return linen.Dense(2, name="head")(layers(name="layers")(x, None)[0])


def test_scanned_attention_has_the_matrices_that_its_products_show():
    x = normal(0, x=(4, 5, 6))["x"]
    engine = make(lambda: Scanned().init(jax.random.key(0), x), lambda v, x, key: Scanned().apply(v, x).sum(), LORA)
    assert "the adapters are guesses" in engine.summary()
    assert "guesses" not in engine.summary(x)
    shapes = {x.removeprefix("layers/attention/"): y.shape for x, y in engine.params.items() if "lora" in x}
    assert len(shapes) == 8
    assert (shapes["query/lora/a/kernel"], shapes["query/lora/b/kernel"]) == ((3, 6, 2), (3, 2, 2, 4))
    assert (shapes["out/lora/a/kernel"], shapes["out/lora/b/kernel"]) == ((3, 2, 4, 2), (3, 2, 6))
    assert {update.group for path, update in engine.update_specs.items() if "lora" in path} == {"muon"}


def test_targets_are_patterns_and_one_that_matches_nothing_is_an_error():
    assert adapted(make(TOWER, tower, LORA)) == {f"h/{i}/{name}" for i in range(4) for name in ("up", "down")}
    assert adapted(make(TOWER, tower, "model.lora.targets=[head, h/1/*]")) == {"head", "h/1/up", "h/1/down"}
    with pytest.raises(ConfigError, match=r"model.lora.targets: 'h/\*/dwn' matches no matrix.*h/\d/down"):
        make(TOWER, tower, "model.lora.targets=[up, h/*/dwn]")


def test_an_adapter_that_was_set_on_a_wrong_guess_is_not_lost_in_silence():
    engine = make(TOWER, tower, LORA)
    engine.set_params({"h/0/down/lora/b": np.ones((2, 10))})
    with pytest.raises(ConfigError, match=r"h/0/down were set before.*engine.summary\(batch\)"):
        engine.step(X)


def test_the_summary_has_one_row_for_many_like_layers():
    model = {"h": [{"w": np.eye(6)} for _ in range(6)], "w": np.eye(6)}
    engine = make(model, lambda model, x, key: x.sum(), {"optimizer": {"rules": [{"match": "h/0/*", "lr_scale": 0}]}})
    rows = [line.partition("  ")[0] for line in engine.summary().splitlines() if "(6, 6)" in line]
    assert rows == ["h/0/w", "h/*/w (each of 5)", "w"]


def test_rank_stabilised_scaling_divides_by_the_root():
    engine = make(TOWER, tower, "model.lora={rank: 4, alpha: 6, rank_stabilised: true, targets: up}")
    with_random_b(engine, X)
    a, b = (engine.params[path] for path in factor_paths("h/2/up"))
    np.testing.assert_allclose(engine.model["h"][2]["up"], TOWER["h"][2]["up"] + 3 * a @ b, atol=1e-6)


def test_dropout_takes_a_share_of_an_adapters_inputs_and_only_in_training():
    def loss_fn(model, x, key):
        return jnp.mean(y := x @ model["w"]), {"zeros": jnp.mean(y == 0)}

    engine, x = (
        make({"w": np.zeros((1, 1), np.float32)}, loss_fn, "model.lora={rank: 1, dropout: 0.25}"),
        np.ones((4000, 1)),
    )
    engine.set_params({"w/lora/a": np.ones((1, 1)), "w/lora/b": np.ones((1, 1))})
    assert_close(engine.evaluate(x), {"loss": 1, "zeros": 0, "count": 4000})
    first, second = engine.step(x), engine.step(x)
    assert float(first["zeros"]) == pytest.approx(0.25, abs=0.03)
    assert float(first["loss"]) == pytest.approx(1, abs=0.04)
    assert first["zeros"] != second["zeros"]


@pytest.mark.slow
def test_dropout_does_not_depend_on_the_layout():
    def stepped(*layout, devices):
        engine = make(TOWER, tower, SGD, "model.lora.dropout=0.5", "batch.microbatches=2", *layout, devices=devices)
        with_random_b(engine, X)
        engine.step(X)
        return engine.params

    assert_close(stepped("pipeline.stages=2", "mesh.tensor=2", devices=8), stepped(devices=1))


def test_the_users_own_optimizer_trains_them():
    engine = make(TOWER, tower, LORA, optimizer=optax.adam(0.01))
    assert engine.step(X)["loss"] > engine.step(X)["loss"]
    assert_close({path: engine.params[path] for path in by_path(TOWER)}, by_path(TOWER), 0)


def test_a_copy_in_16_bits_warns_of_what_it_rounds_away():
    engine = make(jax.tree.map(jnp.bfloat16, TOWER), tower, LORA)
    with pytest.warns(UserWarning, match="came in bfloat16, which rounds away"):
        assert engine.model["head"].dtype == jnp.bfloat16


class Mixed(nnx.Module):
    def __init__(self):
        self.layers = nnx.List(
            [MixtureOfExperts(6, 4, experts=4, active=2, shared=1, rngs=nnx.Rngs(i)) for i in (0, 1)]
        )

    def loss(self, x, key):
        for layer in self.layers:
            x = x + 30 * layer(x)[0]
        return jnp.sin(x).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "config"), [(1, []), (4, ["mesh.expert=2", "mesh.tensor=2"])])
def test_experts_get_their_adapters_in_the_grouped_products(devices, config):
    summary = check(Mixed, Mixed.loss, X, *config, devices=devices)
    assert "routed_experts/up/lora/a/kernel" in summary
    assert "forms the merged" not in summary


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("model", "devices", "config"),
    [
        ({}, 1, []),
        ({"architecture": "mixtral", "experts": 4}, 4, ["pipeline.stages=2", "mesh.expert=2"]),
        ({"architecture": "gpt2"}, 4, ["pipeline.stages=2", "pipeline.sequence_chunks=2", "mesh.tensor=2"]),
    ],
)
def test_a_built_in_model_takes_the_same_pass(model, devices, config):
    settings = load_config({"model": {"layers": 2, "width": 16, "heads": 2} | model}, LORA).model
    build = lambda: Llama(settings, nnx.Rngs(0))  # noqa: E731
    summary = check(build, language_model_loss, TOKENS, *config, devices=devices, both=["batch.microbatches=2"])
    assert "forms the merged" not in summary


def test_a_built_in_model_has_the_first_adapters_that_version_0_2_drew():
    model = {
        "layers": 2,
        "width": 16,
        "heads": 2,
        "architecture": "mixtral",
        "experts": 4,
        "shared_experts": 1,
        "lora": 2,
    }
    params = make(lambda: Llama(load_config({"model": model}).model, nnx.Rngs(7)), language_model_loss).params
    recorded = {"attention/key": -0.266792, "mlp/routed_experts/gate": 0.546051, "mlp/shared_experts/up": -0.114597}
    assert_close({name: params[f"layers/{name}/lora/a/kernel"].ravel()[-1] for name in recorded}, recorded)
