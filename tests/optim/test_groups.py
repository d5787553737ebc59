import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tests import reference
from tests.common import (
    ONES,
    SGD,
    assert_close,
    assert_same_bits,
    bytes_on_fullest_device,
    make,
    normal,
    saved_count,
    with_gradients,
)
from zerojax import ConfigError, make_optimizer

STEP = ["optimizer.lr=1", "optimizer.clip_norm=0"]


def rules(*entries):
    return {"optimizer": {"rules": list(entries)}}


def change(engine, batch=ONES):
    before = engine.params
    engine.step(batch)
    return {path: before[path] - after for path, after in engine.params.items()}


class Zoo(nnx.Module):
    def __init__(self, rngs):
        self.stack = nnx.vmap(lambda key: nnx.Linear(16, 32, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 4))
        self.norms = nnx.vmap(lambda key: nnx.RMSNorm(16, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 4))
        self.query = nnx.LinearGeneral(16, (4, 8), rngs=rngs)
        self.out = nnx.LinearGeneral((4, 8), 16, axis=(-2, -1), use_bias=False, rngs=rngs)
        self.mix = nnx.Einsum("...hd,hde->...he", (4, 16, 32), rngs=rngs)
        self.table = nnx.Embed(10, 16, rngs=rngs)
        self.lm_head = nnx.Linear(16, 10, use_bias=False, rngs=rngs)
        self.conv = nnx.Conv(4, 8, (3, 3), use_bias=False, rngs=rngs)
        self.depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, use_bias=False, rngs=rngs)


@pytest.mark.filterwarnings("error")
def test_without_a_loss_flax_layer_types_say_which_dims_form_each_matrix():
    model = nnx.eval_shape(lambda: Zoo(nnx.Rngs(0)))
    shapes = nnx.to_flat_state(nnx.state(model))
    grads = normal(0, **{"/".join(path): variable.shape for path, variable in shapes})
    optimizer = make_optimizer(model, STEP)
    expected = {path: np.sign(grad) for path, grad in grads.items()}  # Adam's first step
    for path, shape in {
        "stack": (4, 16, 32),
        "mix": (4, 16, 32),
        "query": (1, 16, 32),
        "out": (1, 32, 16),
        "conv": (1, 36, 8),
    }.items():
        grad = grads[f"{path}/kernel"]
        expected[f"{path}/kernel"] = np.reshape([reference.muon_direction(m) for m in grad.reshape(shape)], grad.shape)
    assert_close(jax.tree.map(np.negative, optimizer.update(grads, optimizer.init(grads))[0]), expected, 1e-4)


def guessed_groups(params, *config):
    return list(make_optimizer(params, list(config)).init(params).groups.inner_states)


def test_without_a_loss_a_high_rank_leaf_goes_to_adamw_with_one_warning():
    grads = normal(0, a=(4, 6, 8), b=(2, 3, 8))
    with pytest.warns(UserWarning, match=r'\{match: "a", matrix: \{in: ') as caught:
        assert guessed_groups(grads) == ["adamw"]
    assert len(caught) == 1
    with pytest.raises(ConfigError, match="add matrix"):
        guessed_groups(grads, rules({"match": "a", "use": "muon"}))


@pytest.mark.filterwarnings("error")
def test_rules_choose_the_matrix_the_group_and_the_decay():
    grads = normal(0, out=(4, 8, 16), router=(6, 4), embed=(6, 4), bias=(4, 8))
    config = rules(
        {"match": "[ob]*", "matrix": {"in": [0, 1], "out": [-1]}},
        {"match": "router", "use": "adamw", "weight_decay": 0},
        {"match": "embed", "use": "muon"},
    )
    engine = make(grads, with_gradients(grads), *STEP, "optimizer.weight_decay=0.5", config, devices=2)
    expected = {
        "out": reference.muon_direction(grads["out"].reshape(32, 16)).reshape(4, 8, 16) + 0.5 * grads["out"],
        "router": np.sign(grads["router"]),
        "embed": reference.muon_direction(grads["embed"]) + 0.5 * grads["embed"],
        "bias": np.sign(grads["bias"]) + 0.5 * grads["bias"],
    }
    assert_close(change(engine), expected, 1e-4)


@pytest.mark.parametrize(
    ("path", "group"),
    [
        ("pre_norm_proj", "muon"),
        ("normal/w", "muon"),
        ("input_layernorm/weight", "adamw"),
        ("ln_1/g", "adamw"),
        ("gamma", "adamw"),
        ("Embed_0/table", "adamw"),
    ],
)
def test_without_a_loss_a_name_tells_a_stack_of_vectors_from_a_matrix(path, group):
    assert guessed_groups({path: np.ones((4, 8))}) == [group]


def test_scales_multiply():
    grads = normal(0, a=(3, 2), b=(3, 2), c=2)
    config = rules({"match": "[ab]", "lr_scale": 0.5}, {"match": "a", "lr_scale": [0, 1, 4]})
    expected = {"a": grads["a"] * [[0], [0.5], [2]], "b": grads["b"] / 2, "c": grads["c"]}
    assert_close(change(make(grads, with_gradients(grads), SGD, config)), expected)


@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.1, weight_decay=0.5)], ids=["muon", "custom"])
def test_frozen_layers_keep_their_bits_and_stay_out_of_the_norm(tmp_path, optimizer):
    weights, grads = normal(0, kernel=(4, 6, 10), scale=(4, 6)), normal(1, kernel=(4, 6, 10), scale=(4, 6))
    weights["scale"][0, 0], grads["kernel"][1] = -0.0, np.inf
    config = rules({"match": "*", "lr_scale": [0, 0, 0.5, 1], "weight_decay": 0.5, "matrix": {"in": 1, "out": 2}})
    engine = make(weights, with_gradients(grads), config, devices=4, optimizer=optimizer)
    metrics = [engine.step(ONES) for _ in range(2)][-1]
    np.testing.assert_allclose(
        metrics["grad_norm"], np.sqrt(sum((g[2:] ** 2).sum() for g in grads.values())), rtol=1e-5
    )
    for path, after in engine.params.items():
        assert_same_bits(after[:2], weights[path][:2])
        assert (after[2:] != weights[path][2:]).all()
    if optimizer is None:
        assert saved_count(engine, tmp_path, "scale") == [0, 0, 2, 2]


@pytest.mark.parametrize(("frozen", "left"), [("nothing", ["adamw", "muon"]), ("w", ["adamw"]), ("b", ["muon"])])
def test_each_group_keeps_its_rate_under_a_warm_up_and_an_emptied_one_is_not_there(frozen, left):
    grads = normal(0, w=(8, 12), b=12, nothing=(16, 0))
    config = {"optimizer": {"lr": 1e-5, "muon": {"lr": 2e-2}}, "schedule": {"warmup_steps": 4}}
    engine = make(
        jax.tree.map(np.zeros_like, grads),
        with_gradients(grads),
        config,
        rules({"match": frozen, "lr_scale": 0}, {"match": "w", "use": "muon"}),
    )
    assert sorted(engine.state.optimizer.groups.inner_states) == left
    assert [float(engine.step(ONES)["lr"]) for _ in range(2)] == pytest.approx([0, 1e-5 / 4])
    moved = change(engine)
    np.testing.assert_allclose(moved["w"], (frozen != "w") * 1e-2 * reference.muon_direction(grads["w"]), atol=1e-6)
    np.testing.assert_allclose(moved["b"], (frozen != "b") * 5e-6 * np.sign(grads["b"]), rtol=1e-4)


def test_a_frozen_matrix_has_no_gradient_accumulator_or_moments():
    def loss_fn(model, x, key):
        return jnp.mean((x @ model["w"] + x @ model["a"] @ model["b"]) ** 2)

    config = [rules({"match": "w", "lr_scale": 0}), "batch.microbatches=2", "report.leaf_grad_norms=true"]
    engine = make(normal(0, w=(1024, 1024), a=(1024, 4), b=(4, 1024)), loss_fn, *config)
    x = np.ones((4, 1024), np.float32)
    assert bytes_on_fullest_device(engine.state.optimizer) < 1.01 * 2 * 4096 * 4
    assert engine.lower(x).compile().memory_analysis().temp_size_in_bytes < 1024 * 1024  # a quarter of w
    assert [name for name in engine.step(x) if "/" in name] == ["grad_norm/a", "grad_norm/b"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"match": "mlp/kernal", "lr_scale": 0},
            r"rules\[0\].*'mlp/kernal' matches no parameter.*are mlp/kernel",
        ),
        ({"match": "*", "lr_scale": 0}, r"every parameter is frozen, by lr_scale 0 on '\*'"),
        ({"match": "stack", "lr_scale": [0, 1]}, r"2 values of lr_scale, but stack has shape \(3, 4, 5\)"),
        ({"match": "*bias", "use": "muon"}, r"mlp/bias, whose shape \(4,\) is not a matrix"),
        ({"match": "stack", "matrix": {"in": 1, "out": 3}}, "name dims from 0 to 2"),
        (
            {"match": "stack", "matrix": {"in": [0, 1], "out": 2}, "lr_scale": [1, 1, 0]},
            "first dim is part of its matrix",
        ),
    ],
)
def test_a_rule_that_cannot_work_is_refused_before_anything_compiles(compilations, rule, message):
    model = {"mlp": normal(0, kernel=(4, 4), bias=4)} | normal(0, stack=(3, 4, 5))
    with pytest.raises(ConfigError, match=message):
        make(model, with_gradients(model), rules(rule))
    assert not compilations
