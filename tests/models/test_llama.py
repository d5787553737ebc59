import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests.common import SGD, assert_close, collectives, make
from tests.reference import muon_direction
from zerojax import load_config
from zerojax.engine.initialize import prepare
from zerojax.kernels import cross_entropy
from zerojax.models import Llama, language_model_loss
from zerojax.params.trees import by_path

SMALL = {"model": {"layers": 3, "width": 16, "heads": 4, "kv_heads": 2, "mlp_width": 20, "vocab_size": 31}}
TOKENS = np.random.default_rng(0).integers(31, size=(12, 10))
BATCH = {"tokens": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "mask": TOKENS[:, 1:] % 3 > 0}


def build(*config):
    """With weights large enough that every part of the model shows in the result."""
    model = nnx.eval_shape(lambda: Llama(load_config(SMALL, *config).model, nnx.Rngs(0)))
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(0.4 * random.standard_normal(x.shape, np.float32), x.dtype), model)


def numpy_llama(w, tokens):
    """One row, one head and one position at a time, with rotations as complex numbers."""

    def norm(x, scale):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * scale

    def rotate(x):
        turned = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(np.arange(len(x)), [1, 10000**-0.5]))
        return np.concatenate([turned.real, turned.imag], -1)

    x = w["embed/embedding"][tokens]
    for index in range(3):
        layer = {path.split("/")[-2]: value[index] for path, value in w.items() if path.startswith("layers")}
        q, k, v = (
            np.split(norm(x, layer["attention_norm"]) @ layer[name], n, -1)
            for name, n in (("query", 4), ("key", 2), ("value", 2))
        )
        heads = []
        for head in range(4):
            scores = np.tril(np.exp(rotate(q[head]) @ rotate(k[head // 2]).T / 2))
            heads.append(scores / scores.sum(-1, keepdims=True) @ v[head // 2])
        x = x + np.concatenate(heads, -1) @ layer["out"]
        gate, up = (norm(x, layer["mlp_norm"]) @ layer[name] for name in ("gate", "up"))
        x = x + gate / (1 + np.exp(-gate)) * up @ layer["down"]
    return norm(x, w["norm/scale"]) @ w.get("lm_head/kernel", w["embed/embedding"].T)


@pytest.mark.parametrize("tied", [False, True])
def test_the_logits_are_those_of_a_plain_numpy_llama(tied):
    model = build({"model": {"tie_embeddings": tied}})
    weights = {path: np.float64(leaf) for path, leaf in by_path(nnx.state(model)).items()}
    assert ("lm_head/kernel" in weights) != tied
    np.testing.assert_allclose(jax.jit(Llama.__call__)(model, TOKENS)[5], numpy_llama(weights, TOKENS[5]), atol=2e-5)


@pytest.mark.sampled
@pytest.mark.parametrize(("remat", "devices", "tied"), [("none", 2, False), ("dots", 3, True), ("full", 6, False)])
def test_the_sharded_gradient_is_that_of_the_whole_logits(remat, devices, tied):
    def plain(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(BATCH["tokens"]), BATCH["targets"])
        return jnp.mean(losses, where=BATCH["mask"])

    model = build({"model": {"remat": remat, "tie_embeddings": tied}})
    engine = make(model, language_model_loss, SGD, "batch.microbatches=2", devices=devices)
    loss, grads = jax.jit(jax.value_and_grad(plain))(model)
    before = engine.params
    assert engine.step(BATCH)["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert_close({path: before[path] - after for path, after in engine.params.items()}, by_path(nnx.state(grads)))


@pytest.mark.slow
def test_dropout_acts_in_training_only():
    engine = make(build("model.dropout=0.5"), language_model_loss, SGD, "optimizer.lr=0")
    plain = jax.jit(language_model_loss)(build(), BATCH, jax.random.key(0))
    assert engine.evaluate(BATCH)["loss"] == pytest.approx(float(plain.total / plain.count), rel=1e-5)
    assert len({float(engine.step(BATCH)["loss"]) for _ in range(2)} | {float(engine.evaluate(BATCH)["loss"])}) == 3


@pytest.mark.sampled
@pytest.mark.parametrize("remat", ["none", "full"])
def test_stage_3_holds_one_whole_layer_at_a_time_and_never_moves_activations(remat):
    config = load_config({"model": {"layers": 32, "width": 256, "remat": remat}}, SGD)
    program, _ = prepare(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config)
    tokens = jax.ShapeDtypeStruct((8, 4), jnp.int32, sharding=jax.NamedSharding(program.spec.mesh, jax.P("data")))
    with jax.set_mesh(program.spec.mesh):
        compiled = program.jit_step().lower(program.abstract_state, {"tokens": tokens, "targets": tokens}).compile()
    whole = 4 * sum(leaf.size for leaf in program.abstract_state.params.values())
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * whole
    assert {kind for kind, _ in collectives(compiled.as_text())} <= {
        "all-gather",
        "all-reduce",
        "reduce-scatter",
    }


@pytest.mark.sampled
@pytest.mark.parametrize("devices", [1, 3])
def test_muon_on_the_last_mlps_alone_is_the_reference_and_goes_back_no_further(devices):
    rules = [
        {"match": "*", "except": "layers/mlp/*", "lr_scale": 0},
        {"match": "layers/mlp/*", "layers": ":-1", "lr_scale": 0},
    ]
    engine = make(build(), language_model_loss, {"optimizer": {"lr": 0.1, "rules": rules}}, devices=devices)
    grads = by_path(
        nnx.state(jax.jit(jax.grad(lambda m: language_model_loss(m, BATCH, jax.random.key(0)).total))(build()))
    )
    expected = dict(engine.params)
    for path in [path for path in expected if "/mlp/" in path]:
        expected[path][2] -= 0.1 * muon_direction(grads[path][2])
    engine.step(BATCH)
    assert_close(engine.params, expected, 1e-4)
    # The two frozen layers run in a loop of their own, which has no backward pass.
    hlo = engine.lower(BATCH).compile().as_text()
    assert hlo.count('"known_trip_count":{"n":"2"}') == 1


@pytest.mark.sampled
@pytest.mark.parametrize(("tied", "replicas"), [(False, 1), (True, 2)])
def test_a_vocabulary_taken_in_tiles_gives_the_same_step(monkeypatch, tied, replicas):
    model = build({"model": {"tie_embeddings": tied, "vocab_size": 42}})
    whole, tiled = (
        make(model, language_model_loss, SGD, f"mesh.replicas={replicas}", devices=2 * replicas) for _ in "ab"
    )
    batch = BATCH | {"targets": 41 - BATCH["targets"]}
    loss = whole.step(batch)["loss"]
    # The smallest head that takes this path has 1 GiB of weights. The tiles' size is still the kernel's own choice.
    monkeypatch.setattr(cross_entropy, "_LARGEST_WHOLE_HEAD", 1)
    assert tiled.step(batch)["loss"] == pytest.approx(float(loss), rel=1e-6)
    assert "reduce_scatter" in tiled.lower(batch).as_text()
    assert_close(tiled.params, whole.params)
