"""Which parameters Muon gets, and as which matrices. These tests only trace."""

import fnmatch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.experimental import pallas

import zerojax
from tests.passes.models import CASES
from zerojax.engine.initialize import prepare
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.models import Llama, language_model_loss, resolve
from zerojax.params.additions import factor_paths

X, IDS = np.ones((4, 6, 8), np.float32), np.zeros((4, 6), np.int32)
IN_OUT, OUT_IN, STACKED = ((0,), (1,)), ((1,), (0,)), ((1,), (2,))


def updates(model, loss_fn, batch, *config, devices=1):
    program, _ = prepare(model, loss_fn, list(config), devices=jax.devices()[:devices])
    with jax.set_mesh(program.spec.mesh):
        return program.for_batch(batch).spec.updates


def matrices(*arguments, **options):
    """The input and output dims of each parameter that Muon trains."""
    return {path: update.matrix for path, update in updates(*arguments, **options).items() if update.group == "muon"}


def of_function(function, *config, devices=1, **shapes):
    """For the mean square of `function(weights, x, ids)`."""

    def loss_fn(weights, batch, key):
        return jnp.mean(function(weights, batch["x"], batch["ids"]) ** 2)

    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return matrices(weights, loss_fn, {"x": X, "ids": IDS}, *config, devices=devices)


def convolve(x, kernel, **options):
    return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), **options)


def selective_scan(w, x):
    def step(state, x):
        state = jnp.exp(-x[..., None] * jnp.exp(w)) * state + x[..., None]
        return state, jnp.einsum("bdn,bn->bd", state, x[:, :4])

    return jax.lax.scan(step, jnp.zeros((len(x), 8, 4)), x.swapaxes(0, 1))[1]


def ragged(w, x):
    return jax.lax.ragged_dot(x.reshape(-1, 8), w, jnp.array([20, 4]))


LAYERS = {  # the shape of a weight, a layer that uses it, and the matrix
    "in by out": ((8, 8), lambda w, x: x @ w, IN_OUT),
    "out by in": ((8, 8), lambda w, x: x @ w.T, OUT_IN),
    "on the left": ((8, 8), lambda w, x: jax.vmap(jax.vmap(lambda row: w @ row))(x), OUT_IN),
    "cast": ((8, 8), lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), IN_OUT),
    "normalised": ((8, 8), lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)), IN_OUT),
    "rounded": ((8, 8), lambda w, x: x @ (w + jax.lax.stop_gradient(jnp.round(w) - w)), IN_OUT),
    "scaled by the batch": ((8, 8), lambda w, x: x @ (w * x.mean()), IN_OUT),
    "behind a barrier": ((8, 8), lambda w, x: jnp.dot(*jax.lax.optimization_barrier((x, w))), IN_OUT),
    "heads first": ((2, 8, 4), lambda w, x: jnp.einsum("btd,ndh->btnh", x, w), ((1,), (0, 2))),
    "heads summed": ((2, 4, 8), lambda w, x: jnp.einsum("btnh,nhd->btd", x.reshape(4, 6, 2, 4), w), ((0, 1), (2,))),
    "fused": ((3, 2, 8, 4), lambda w, x: jnp.einsum("btd,sndh->sbtnh", x, w).prod(0), ((2,), (0, 1, 3))),
    "flattened": ((8, 2, 4), lambda w, x: x @ w.reshape(8, 8), ((0,), (1, 2))),
    "unflattened": ((8, 8), lambda w, x: jnp.einsum("btd,dnh->btnh", x, w.reshape(8, 2, 4)), IN_OUT),
    "transposed and flattened": ((2, 8, 4), lambda w, x: x @ w.transpose(1, 0, 2).reshape(8, 8), ((1,), (0, 2))),
    "a gate and its partner": ((2, 8, 8), lambda w, x: jnp.tanh(x @ w[0]) * (x @ w[1]), STACKED),
    "split": ((8, 16), lambda w, x: sum(x @ part for part in jnp.split(w, 2, 1)), IN_OUT),
    "a stack last": ((8, 8, 2), lambda w, x: x @ w[..., 0] @ w[..., 1], IN_OUT),
    "batched experts": ((6, 8, 8), lambda w, x: jnp.einsum("bed,edf->bef", x, w), STACKED),
    "gathered experts": ((3, 8, 8), lambda w, x: jnp.einsum("btd,btdf->btf", x, w[x[..., :3].argmax(-1)]), STACKED),
    "ragged experts": ((2, 8, 8), ragged, STACKED),
    "scanned": ((3, 8, 8), lambda w, x: jax.lax.scan(lambda x, w: (x @ w, None), x, w)[0], STACKED),
    "indexed in a loop": ((3, 8, 8), lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: x @ w[i], x), STACKED),
    "under cond": ((8, 8), lambda w, x: jax.lax.cond(x.sum() > 0, lambda: x, lambda: x @ w.T), OUT_IN),
    "under remat": ((8, 8), jax.checkpoint(lambda w, x: x @ w), IN_OUT),
    "convolution": ((3, 8, 8), lambda w, x: convolve(x, w), ((0, 1), (2,))),
    "transposed convolution": (
        (3, 8, 8),
        lambda w, x: jax.lax.conv_transpose(x, w, (1,), "SAME", transpose_kernel=True),
        ((0, 2), (1,)),
    ),
    "depthwise convolution": ((3, 1, 8), lambda w, x: convolve(x, w, feature_group_count=8), None),
    "depthwise einsum": ((6, 8), lambda w, x: jnp.einsum("btd,td->bd", x, w), None),
    "decay rates": ((8, 4), selective_scan, None),
    "outer product": ((8, 4), lambda w, x: jnp.einsum("btd,dn->btdn", x, w).sum(-1), None),
    "scanned gains": ((3, 8), lambda w, x: jax.lax.scan(lambda x, w: (x * w, None), x, w)[0], None),
    "positions": ((1, 6, 8), lambda w, x: x + w, None),
    "resized positions": ((3, 8), lambda w, x: x + jax.image.resize(w, (6, 8), "linear"), None),
    "one-hot rows": ((5, 8), lambda w, x: jax.nn.one_hot(x[..., :5].argmax(-1), 5) @ w, None),
    "a flat vector": ((64,), lambda w, x: x @ w.reshape(8, 8), None),
    "unused": ((8, 8), lambda w, x: x, None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_weights_product_shows_its_matrix(name):
    shape, layer, expected = LAYERS[name]

    def model(weights, x, ids):
        return layer(weights["norm_bias"], x).reshape(-1, 8) @ weights["w"]

    assert of_function(model, norm_bias=shape, w=(8, 3)) == ({"norm_bias": expected} if expected else {})


def hidden(w, x):
    return jnp.tanh(x @ w["a"])


def block(w, x):
    return jnp.tanh(x @ w["b"]) @ w["c"]


def attend(queries, x):
    return jax.nn.softmax(queries @ x.mT) @ x


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvps(lambda tangent, result, x: tangent)


def through_a_reference(x):
    reference = jax.new_ref(jnp.zeros_like(x))
    reference[...] = x
    return reference[...]


ENDINGS = {  # a model of the square weights a, b, c and d, and those that are hidden
    "a head": (lambda w, x, ids: hidden(w, x) @ w["b"], "a"),
    "a bias and a soft cap": (lambda w, x, ids: jnp.tanh((hidden(w, x) @ w["b"] + w["c"][0]) / 30), "a"),
    "policy and value": (lambda w, x, ids: (h := hidden(w, x)) @ w["b"] + h @ w["c"][:, :1], "a"),
    "an auxiliary head": (lambda w, x, ids: block(w, h := hidden(w, x)) + (h @ w["d"]).mean(), "ab"),
    "a vector as the head": (lambda w, x, ids: hidden(w, x) @ w["b"][0], "a"),
    "a tied head": (lambda w, x, ids: hidden(w, w["b"][ids]) @ w["b"].T, "a"),
    "a head tied to a projection": (lambda w, x, ids: hidden(w, x @ w["b"]) @ w["b"].T, "a"),
    "a table that is also multiplied": (lambda w, x, ids: w["a"][ids] @ w["a"] @ w["b"], ""),
    "two towers": (lambda w, x, ids: (hidden(w, x) @ w["b"]) @ (x @ w["c"]).mT, "a"),
    "a residual block": (lambda w, x, ids: (h := hidden(w, x)) + block(w, h), "abc"),
    "a gated, normed block": (lambda w, x, ids: jax.nn.standardize((h := hidden(w, x)) + x * block(w, h)), "abc"),
    "parallel blocks": (lambda w, x, ids: (h := hidden(w, x)) + h @ w["d"] + block(w, h), "abcd"),
    "one block on the data": (lambda w, x, ids: x + block(w, x), "bc"),
    "a denoiser's skip": (lambda w, x, ids: 0.5 * x + block(w, hidden(w, x)), "ab"),
    "a reconstruction": (lambda w, x, ids: block(w, x) - x, "b"),
    "a predicted hidden state": (lambda w, x, ids: block(w, h := hidden(w, x)) - h, "ab"),
    "a penalty on the stream": (lambda w, x, ids: block(w, h := hidden(w, x)).sum(-1) + h.sum(-1), "ab"),
    "a penalty on the head": (lambda w, x, ids: hidden(w, x) @ w["b"] + (w["b"].T @ w["b"]).sum(), "a"),
    "a layer that repeats": (lambda w, x, ids: hidden(w, hidden(w, x)), "a"),
    "a head in a scan": (lambda w, x, ids: jax.lax.map(lambda x: hidden(w, x) @ w["b"], x), "a"),
    "a choice that is fed back": (lambda w, x, ids: (y := hidden(w, x) @ w["b"]) + w["c"][y.argmax(-1)] @ w["d"], "a"),
    "a probe": (lambda w, x, ids: (y := hidden(w, x) @ w["b"]) * (jax.lax.stop_gradient(y) @ w["c"]), "a"),
    "spikes": (lambda w, x, ids: spike(x @ w["a"]) @ w["b"], "a"),
    "a mutable array": (lambda w, x, ids: through_a_reference(x @ w["a"]) @ w["b"], "a"),
    "an adapter": (lambda w, x, ids: (x @ w["a"] + block(w, x)) @ w["d"], "abc"),
    "a merged adapter": (lambda w, x, ids: x @ (w["a"] + w["b"] @ w["c"]) @ w["d"], "abc"),
    "a merged adapter on the head": (lambda w, x, ids: hidden(w, x) @ (w["d"] + w["b"] @ w["c"]), "a"),
    "joined weights": (lambda w, x, ids: (x @ jnp.concatenate([w["a"], w["b"]], 1))[..., ::2] @ w["c"], "ab"),
    "a router": (lambda w, x, ids: jax.lax.top_k(x @ w["a"], 1)[0] * block(w, x) @ w["d"], "abc"),
    "learned queries": (lambda w, x, ids: (w["a"] + attend(w["a"] @ w["b"], x)) @ w["c"], "b"),
    "fixed features": (lambda w, x, ids: x * (jnp.tanh(X[0] @ w["a"]) @ w["b"]) @ w["c"], "ab"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_heads_and_tables_are_told_from_hidden_matrices(name):
    model, expected = ENDINGS[name]
    assert of_function(model, **dict.fromkeys("abcd", (8, 8))) == dict.fromkeys(expected, IN_OUT)


def test_a_frozen_head_leaves_the_layer_before_it_hidden():
    frozen = {"optimizer.rules": [{"match": "b", "lr_scale": 0}]}
    assert of_function(ENDINGS["a head"][0], frozen, a=(8, 8), b=(8, 8)) == {"a": IN_OUT}


def test_a_product_for_a_metric_does_not_hide_a_head():
    def loss_fn(w, x, key):
        logits = hidden(w, x) @ w["b"]
        return logits.mean(), {"decoded": (logits @ w["c"]).mean()}

    assert matrices(dict.fromkeys("abc", np.ones((8, 8), np.float32)), loss_fn, X) == {"a": IN_OUT}


def test_a_generators_weights_may_be_noisy_and_its_positions_are_no_matrix():
    def loss_fn(w, x, key):
        z = jax.random.normal(key, x.shape) @ w["a"] + w["positions"]
        return (z @ (w["b"] + jax.random.normal(key, (8, 8))).T @ w["c"] - x).mean()

    weights = dict.fromkeys("abc", np.ones((8, 8), np.float32)) | {"positions": X[0]}
    assert matrices(weights, loss_fn, X) == {"a": IN_OUT, "b": OUT_IN}


def test_a_spectral_norms_own_products_do_not_count():
    class Critic(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.SpectralNorm(nn.Conv(8, (3,)))(x, update_stats=False)
            return nn.SpectralNorm(nn.Dense(2))(x, update_stats=False)

    found = matrices(lambda: Critic().init(jax.random.key(0), X), lambda v, x, key: Critic().apply(v, x).mean(), X)
    assert found == {"Conv_0/kernel": ((0, 1), (2,))}


def test_layers_declare_what_a_product_cannot_show():
    def build():
        rngs = nnx.Rngs(0)
        experts = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        return nnx.Dict(experts=experts, fused=nnx.Linear(8, 8, rngs=rngs), last=nnx.Linear(8, 2, rngs=rngs))

    def multiply(x, w, out):
        out[...] = x[...] @ w[...]

    def loss_fn(model, x, key):
        x = nnx.vmap(lambda expert: expert(x[0]))(model.experts).sum(0)
        call = pallas.pallas_call(multiply, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
        return model.last(call(x, model.fused.kernel[...])).mean()

    assert matrices(build, loss_fn, X) == {"experts/kernel": STACKED, "fused/kernel": IN_OUT}


def test_rules_win_and_use_the_dims_that_the_loss_shows():
    def model(w, x, ids):
        x = jnp.einsum("btd,dnh->btnh", w["table"][ids] @ w["a"], w["qkv"]) + w["qkv_bias"]
        return jnp.einsum("btnh,nhv->btv", x, w["head"]) @ w["last"]

    shapes = {"table": (5, 8), "a": (8, 8), "qkv": (8, 2, 4), "qkv_bias": (2, 4), "head": (2, 4, 5), "last": (5,)}
    rules = [
        {"match": "a", "use": "adamw"},
        {"match": "table", "use": "muon"},
        {"match": "qkv*", "matrix": {"in": 0, "out": 2}},
        {"match": "head", "use": "muon", "split": 5},
    ]
    found = of_function(model, {"optimizer.rules": rules}, **shapes)
    assert found == {"table": IN_OUT, "qkv": ((0,), (2,)), "head": ((0, 1), (2,))}


@pytest.mark.parametrize("rule", [{"use": "muon"}, {"matrix": {"in": 0, "out": 1}}, {"split": 2}], ids=str)
def test_a_rule_that_names_or_describes_muons_matrix_gives_it_a_head(rule):
    rules = {"optimizer.rules": [{"match": "b"} | rule]}
    assert of_function(ENDINGS["a head"][0], rules, a=(8, 8), b=(8, 8)) == {"a": IN_OUT, "b": IN_OUT}


def test_a_rate_for_each_index_of_the_first_dim_makes_it_a_stack():
    def model(w, x, ids):
        return jnp.einsum("btd,edf->btef", x, w["experts"]) @ w["head"]

    rules = {"optimizer.rules": [{"match": "experts", "lr_scale": [1, 0.5]}]}
    assert of_function(model, rules, experts=(2, 8, 8), head=(8, 2)) == {"experts": STACKED}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "c", "split": 2}, r"split applies to no matrix that Muon trains.* c \(adamw\).*'use: muon'"),
        ({"match": "a", "split": 3}, "do not divide the 8 outputs of a"),
        ({"match": "c", "use": "muon"}, r"for c, whose shape \(2, 8, 8\) is not a matrix; add matrix"),
    ],
)
def test_a_rule_that_the_loss_contradicts_is_refused(rule, message):
    with pytest.raises(zerojax.ConfigError, match=message):
        of_function(ENDINGS["a head"][0], {"optimizer.rules": [rule]}, a=(8, 8), b=(8, 8), c=(2, 8, 8))


@pytest.mark.parametrize("layout", [[], ["mesh.tensor=2"], ["mesh.context=2", "zero.stage=1"]], ids=str)
def test_the_head_is_seen_inside_the_sharded_cross_entropy(layout):
    def model(w, x, ids):
        return cross_entropy(hidden(w, x), w["b"], ids, jnp.ones(ids.shape))

    assert of_function(model, *layout, devices=4, a=(8, 8), b=(8, 8)) == {"a": IN_OUT}


LEFT_TO_ADAMW = {  # of the parameters with two dims or more
    "vit": ["cls", "positions", "head/*"],
    "gpt": ["w[pt]e/*"],
    "dit": ["classes", "final"],
    "resnet": ["head/*"],
    "encoder_decoder": ["shared/*", "head/*"],
    "unet": ["out/*"],
    "scanned": ["Embed_0/*", "head/*", "*/bias", "*/scale"],
    "nnx_scanned": ["embed/*", "head/*", "*/bias", "*/scale"],
    "equinox": ["head/*"],
    "wrapped": ["last"],
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", LEFT_TO_ADAMW)
def test_a_whole_model_leaves_only_its_heads_tables_and_vectors_to_adamw(name):
    case = CASES[name]
    for path, update in updates(case.build, case.loss_fn, case.batch(0, 4)).items():
        is_left = len(update.shape) < 2 or any(fnmatch.fnmatchcase(path, each) for each in LEFT_TO_ADAMW[name])
        assert update.group == ("adamw" if is_left else "muon"), path


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("model", "layout", "devices"),
    [
        ({"layers": 1, "lora": {"rank": 1}}, {"mesh.tensor": 2}, 2),
        ({"architecture": "gpt2", "max_positions": 6}, {"pipeline.stages": 2, "pipeline.sequence_chunks": 2}, 2),
        ({"architecture": "gemma3", "tie_embeddings": True}, {}, 1),
        ({"architecture": "mixtral", "experts": 4, "shared_experts": 1}, {"mesh.expert": 2}, 2),
        ({"architecture": "qwen3_moe", "experts": 4, "lora": {"rank": 2, "targets": ["up", "out"]}}, {}, 1),
        ({"layers": 1, "attention_bias": True, "attention_dropout": 0.1}, {"mesh.context": 2}, 4),
    ],
)
def test_the_built_in_models_give_muon_their_layers_kernels_but_for_the_router(model, layout, devices):
    config = resolve([{"model": {"layers": 2, "width": 8, "heads": 2, "mlp_width": 8} | model}, layout])
    built = nnx.eval_shape(lambda: Llama(config.model, nnx.Rngs(0)))
    shapes = {"/".join(path): leaf.shape for path, leaf in nnx.to_flat_state(nnx.state(built, nnx.Param))}
    expected = {
        path: ((len(shape) - 2,), (len(shape) - 1,))
        for path, shape in shapes.items()
        if path.startswith("layers/") and path.endswith("kernel") and "router" not in path
    }
    if lora := model.get("lora"):
        adapted = [path for path in expected if path.split("/")[-2] in lora.get("targets", path.split("/"))]
        expected = {name: expected[path] for path in adapted for name in factor_paths(path)}
    batch = {"tokens": IDS, "targets": IDS}
    found = matrices(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, batch, config, devices=devices)
    assert found == expected
