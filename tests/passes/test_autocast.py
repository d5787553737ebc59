"""Which products run in 16 bits, as the lowered step shows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import SGD, make, normal
from tests.passes.models import CASES
from zerojax import PerRow, Pipeline, Shared
from zerojax.kernels import attention

BFLOAT16 = "precision.compute=bfloat16"
WEIGHTS, BATCH = normal(0, w=(6, 6)), normal(1, x=(4, 6))["x"]


def operand_dtypes(engine, batch):
    """For each product and convolution of the step, the dtypes of its operands."""
    lines = re.findall(r"stablehlo.(?:dot_general|convolution).* : \((.*)\) ->", engine.lower(batch).as_text())
    return [set(re.findall(r"(b?f\d+)>", line)) for line in lines]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "config"),
    [("gpt", []), ("unet", ["zero.stage=1"]), ("wrapped", []), ("scanned", ["pipeline.stages=2"]), ("equinox", [])],
)
def test_every_product_is_narrow_forward_and_backward(name, config):
    case = CASES[name]
    dtypes = operand_dtypes(make(case.build, case.loss_fn, SGD, BFLOAT16, *config, devices=2), case.batch(0, 4))
    assert len(dtypes) >= 6
    assert set().union(*dtypes) == {"bf16"}


def in_a_cond(w, x):
    return jax.lax.cond(x.sum() > 0, lambda: x @ w, lambda: x @ w.T)


@pytest.mark.parametrize(
    ("product", "config", "expected"),
    [
        (lambda w, x: x @ w, [], "bf16"),
        (lambda w, x: x @ w, ["precision.autocast=false"], "f32"),
        (lambda w, x: x @ w, ["precision.compute=float16"], "f16"),
        (lambda w, x: jnp.dot(x, w, precision="highest"), [], "f32"),
        (lambda w, x: jnp.einsum("a,b->ab", x[0], x[1]) * w, [], "f32"),
        (in_a_cond, [], "bf16"),
        (lambda w, x: jax.lax.ragged_dot(x, jnp.stack([w, w.T]), jnp.array([1, 3])), [], "bf16"),
        (lambda w, x: jax.lax.scan(lambda x, _: (x @ w, None), x, length=2)[0], [], "bf16"),
    ],
    ids=["promoted", "off", "float16", "highest", "outer", "cond", "ragged", "scan"],
)
def test_a_product_keeps_float32_only_where_it_is_asked_to(product, config, expected):
    engine = make(WEIGHTS, lambda model, x, key: product(model["w"].astype(x.dtype), x).sum(), SGD, BFLOAT16, *config)
    assert set().union(*operand_dtypes(engine, BATCH)) == {expected}


def test_all_but_the_product_keeps_its_dtype_and_the_result_is_that_of_rounding_by_hand():
    def after(y):
        assert y.dtype == jnp.float32
        return jax.nn.softmax(jax.nn.standardize(y))[:, 0].sum()

    # Each operand rounds to a small integer, so the product of the rounded operands is exact.
    x, w = np.round(BATCH), np.round(WEIGHTS["w"])
    engine = make({"w": w}, lambda model, x, key: after(x @ model["w"]), SGD, BFLOAT16)
    noise = 1 + 1e-3 * np.sin(np.arange(6, dtype=np.float32))
    assert engine.step(x * noise)["loss"] == pytest.approx(float(after(x @ w)), rel=1e-6)
    assert after((x * noise) @ w) != pytest.approx(float(after(x @ w)), rel=1e-5)


@pytest.mark.parametrize(
    ("config", "expected"),
    [([], "bfloat16"), (["pipeline.stages=2"], "bfloat16"), (["precision.autocast=false"], "float32")],
)
def test_attention_gets_the_dtype_that_its_fused_kernel_needs(monkeypatch, config, expected):
    def block(layer, x, unit):
        heads = (x @ layer["w"]).reshape(len(x), 3, 1, 2)
        return attention.attention(heads, heads, heads).reshape(x.shape)

    dtypes = set()
    monkeypatch.setattr(
        attention, "causal_attention", lambda q, k, v, _: dtypes.update([q.dtype, k.dtype, v.dtype]) or v
    )
    loss_fn = Pipeline(
        layers="stack", before=lambda model, unit: unit.batch, block=block, after=lambda model, x, unit: x.mean()
    )
    make({"stack": normal(0, w=(2, 6, 6))}, loss_fn, SGD, BFLOAT16, *config, devices=2).lower(BATCH)
    assert dtypes == {jnp.dtype(expected)}


def rounded(array):
    return np.asarray(array.astype(jnp.bfloat16), np.float32)


BASIS, KERNEL = 30 * normal(2, b=(6, 16))["b"], rounded(normal(3, w=(6, 64))["w"])


def routed(w, x):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ w), 2)
    return gates * chosen


def log_determinant(w, x):
    z = x * w[:, 0]
    return jnp.log(jnp.diag(jnp.linalg.cholesky(z.T[:, :3] @ z[:3] + 1e-2 * jnp.eye(6))))


DELICATE = {
    "fourier": lambda w, x: jnp.sin(x @ BASIS),
    "position": lambda w, x: jax.nn.one_hot(3001 + (x[:, 0] > 0), 4096) @ jnp.arange(4096.0),
    "expected position": lambda w, x: jax.nn.softmax(x[:, :1] * w[0]) @ jnp.arange(3001.0, 3065.0),
    "in a cond": lambda w, x: jax.lax.cond(w.sum() > 0, lambda: jnp.sin(x @ BASIS), lambda: jnp.cos(x @ BASIS)),
    "in a scan": lambda w, x: jax.lax.map(lambda scale: jnp.sin(scale * x @ BASIS), jnp.ones(2)).sum(0),
    "asked for": lambda w, x: x.astype(jnp.bfloat16).astype(jnp.float32) @ w.astype(jnp.float32),
    "router": routed,
    "cholesky": lambda w, x: jnp.broadcast_to(log_determinant(w, x), x.shape),
}


@pytest.mark.parametrize("name", DELICATE)
def test_what_needs_float32_keeps_its_value(name):
    def loss_fn(model, x, key):
        values = DELICATE[name](model["w"], x)
        return values.mean() + model["w"].mean(), {"values": PerRow(values)}

    x = normal(4, x=(64, 6))["x"]
    values = make({"w": KERNEL}, loss_fn, SGD, BFLOAT16).evaluate(x)["values"]
    np.testing.assert_allclose(values, jax.jit(DELICATE[name])(KERNEL, x), rtol=1e-4, atol=1e-3)


def test_a_linen_head_beside_an_accuracy_keeps_its_float32_result():
    def loss_fn(model, x, key):
        hidden = jnp.tanh(jnp.float32(x @ model["up"]))
        logits = jax.lax.dot(hidden, jnp.float32(model["head"])) + 1.0  # with no preferred_element_type, as in Dense
        return jnp.mean(jax.lax.mul(logits, jnp.ones(logits.shape))), {"first": jnp.mean(logits.argmax(1) == 0)}

    model = normal(0, up=(6, 8), head=(8, 5))
    loss = make(model, loss_fn, SGD, BFLOAT16).evaluate(BATCH)["loss"]
    assert loss == pytest.approx(float(loss_fn(model, BATCH, None)[0]), abs=0.02)


def test_a_head_beside_an_accuracy_and_a_shared_teacher_stay_narrow():
    def logits(model, x):
        return jnp.tanh(x @ model["up"]) @ model["head"]

    def loss_fn(model, batch, key):
        own, wanted = logits(model, batch[0]), logits(batch[1], batch[0])
        return jnp.mean((own - wanted) ** 2), {"agree": jnp.mean(own.argmax(1) == wanted.argmax(1))}

    model = normal(0, up=(6, 8), head=(8, 5))
    assert set().union(*operand_dtypes(make(model, loss_fn, SGD, BFLOAT16), (BATCH, Shared(model)))) == {"bf16"}
