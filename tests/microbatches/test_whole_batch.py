import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import ROOT, SGD, assert_close, make
from tests.microbatches.losses import (
    BATCH,
    IN_GROUPS_OF_TWO,
    LOSSES,
    MODEL,
    PLAIN,
    TWO_PASSES,
    errors,
    features,
    ratio,
)
from zerojax import BlockSums, ConfigError, Loss, Pipeline, Shared, load_config
from zerojax.metrics import without_kinds
from zerojax.microbatches import division
from zerojax.models import Llama, language_model_loss
from zerojax.params.trees import by_path

pytestmark = pytest.mark.filterwarnings("error:the loss is the mean", "error:most of the model", "error:the metric")


def on_the_whole_batch(loss, model=MODEL, batch=BATCH):
    """The metrics and the weights after a step of plain JAX."""

    def mean(model):
        result = loss(model, batch)
        if isinstance(result, Loss):
            return result.total / result.count, {}
        return result if isinstance(result, tuple) else (result, {})

    (value, metrics), grads = jax.jit(jax.value_and_grad(mean, has_aux=True))(model)
    return without_kinds(metrics) | {"loss": value}, by_path(jax.tree.map(jnp.subtract, model, grads))


def check(loss, *config, devices=1, tolerance=2e-5, evaluates=False):
    expected, weights = on_the_whole_batch(loss)
    expected = {name: np.float32(value) for name, value in expected.items()}
    engine = make(MODEL, lambda model, batch, key: loss(model, batch), SGD, *config, devices=devices)
    for run in (engine.evaluate, engine.step)[not evaluates :]:
        metrics = run(BATCH)
        assert_close({name: np.float32(metrics[name]) for name in expected}, expected, tolerance)
    assert_close(engine.params, weights, tolerance)
    return engine


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOSSES)
def test_microbatches_give_the_whole_batchs_loss_metrics_and_gradient_with_no_needless_work(name):
    traced = []

    def loss(model, batch):
        traced.append(len(batch["x"]))
        return LOSSES[name](model, batch)

    summary = check(loss, "batch.microbatches=4").summary()
    assert traced[1:] == ([4] if name in PLAIN else [4, 16])
    assert ("second forward pass" in summary) == (name in TWO_PASSES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["indexed", "masked", "first rows", "contrastive", "rolled into a head", "barlow"])
def test_so_do_microbatches_of_one_row(name):
    check(LOSSES[name], "batch.microbatches=16")


def test_the_summary_names_the_line_that_combines_the_rows():
    def loss_fn(model, batch, key):
        z = features(model, batch)
        return jnp.tanh(z @ z.T).mean()

    summary = make(MODEL, loss_fn, SGD, "batch.microbatches=4").summary(BATCH)
    assert f"test_whole_batch.py, line {loss_fn.__code__.co_firstlineno + 2};" in summary


@pytest.mark.sampled
@pytest.mark.parametrize("name", IN_GROUPS_OF_TWO)
def test_rows_that_a_group_covers_need_no_second_pass(name):
    assert "second" not in check(IN_GROUPS_OF_TWO[name], "batch.microbatches=4", "batch.group=2").summary()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "devices", "config"),
    [
        ("contrastive", 4, ["pipeline.stages=2"]),
        ("sum and penalty", 4, ["pipeline.stages=2", "zero.stage=3"]),
        ("metrics", 2, ["pipeline.stages=2"]),
        ("normalised mask", 4, ["zero.stage=3", "batch.group=2"]),
        ("replay", 4, ["pipeline.stages=2", "mesh.tensor=2"]),
        ("root", 2, ["pipeline.stages=2"]),
        ("barlow", 4, ["mesh.tensor=2", "layers.remat=full"]),
        ("halves", 2, ["batch.group=2", "zero.offload_params=true", "zero.offload_optimizer=true"]),
        ("learnt weight", 2, ["zero.offload_params=true", "zero.offload_optimizer=true"]),
        ("masked", 4, ["pipeline.stages=2", "zero.stage=1"]),
    ],
)
def test_it_holds_in_every_layout_and_in_evaluation(name, devices, config):
    check(LOSSES[name], "batch.microbatches=4", *config, devices=devices, evaluates=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compute"), [("masked", "float16"), ("root", "float16"), ("contrastive", "bfloat16"), ("root", "bfloat16")]
)
def test_it_holds_in_16_bits(name, compute):
    config = [SGD, f"precision.compute={compute}", "precision.loss_scale.initial=128"]
    one, four = (
        make(MODEL, lambda model, batch, key: LOSSES[name](model, batch), *config, f"batch.microbatches={count}")
        for count in (1, 4)
    )
    assert float(four.step(BATCH)["loss"]) == pytest.approx(float(one.step(BATCH)["loss"]), rel=1e-2)
    assert_close(four.params, one.params, 2e-2)


def test_a_ratio_over_a_mask_has_the_products_of_a_mean():
    def products(name):
        engine = make(MODEL, lambda model, batch, key: LOSSES[name](model, batch), SGD, "batch.microbatches=4")
        return engine.lower(BATCH).as_text().count("dot_general")

    assert products("masked") == products("mean") < products("dice")


def test_a_random_mask_is_counted_as_it_was_drawn():
    def loss_fn(model, batch, key):
        mask = jax.random.bernoulli(key, 0.5, batch["mask"].shape)
        return ratio(model["w"] * jnp.ones_like(batch["mask"]) + 0 * batch["mask"], mask)

    engine = make({"w": np.float32(3)}, loss_fn, SGD, "batch.microbatches=4")
    assert float(engine.step(BATCH)["loss"]) == pytest.approx(3)
    assert float(engine.params["w"]) == pytest.approx(2)


class Tower(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 6, rngs=rngs)
        self.norm, self.last_norm = nnx.BatchNorm(6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.last_norm(self.second(self.dropout(jax.nn.standardize(self.norm(self.first(x)) ** 2, axis=0))))


def test_statistics_and_dropout_stay_a_microbatchs_and_are_the_same_in_both_passes():
    def compare(z):
        return jnp.mean(jnp.tanh(z @ z.T))

    def plain(model):
        parts = [model(BATCH["x"][start::2, 0]) for start in range(2)]
        return compare(jnp.stack(parts, 1).reshape(16, 6))

    def made():
        return Tower(nnx.Rngs(0))

    engine = make(made(), lambda model, x, key: compare(model(x)), SGD, "batch.microbatches=2")
    model = engine.model
    loss, grads = nnx.jit(nnx.value_and_grad(plain))(model)
    assert float(engine.step(BATCH["x"][:, 0])["loss"]) == pytest.approx(float(loss), rel=1e-5)
    assert_close(engine.params, by_path(jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads)))
    assert_close(*(by_path(nnx.state(each, nnx.BatchStat)) for each in (engine.model, model)))


def stacked_pipeline(after, **options):
    def block(layer, x, unit):
        y = x + jnp.tanh(x @ layer["up"]) @ layer["down"]
        return (y, ()) if options else y, BlockSums(0.01 * jnp.sum(y**2), {"size": jnp.sum(jnp.abs(y))})

    return Pipeline(layers="h", before=lambda model, unit: unit.batch["x"], block=block, after=after, **options)


STACKED = MODEL | {"h": jax.tree.map(lambda *arrays: np.stack(arrays), *MODEL["h"])}


@pytest.mark.sampled
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("after", [lambda z, b: ratio(z[..., 0], b["mask"]), lambda z, b: jnp.mean(z.std(0))])
def test_a_pipeline_keeps_its_blocks_sums(stages, after):
    pipeline = stacked_pipeline(lambda model, x, unit: after(x @ model["head"], unit.batch))
    expected, weights = on_the_whole_batch(lambda model, batch: pipeline(model, batch, jax.random.key(0)), STACKED)
    engine = make(STACKED, pipeline, SGD, "batch.microbatches=4", f"pipeline.stages={stages}", devices=stages)
    metrics = engine.step(BATCH)
    assert_close({name: metrics[name] for name in expected}, expected)
    assert_close(engine.params, weights)


@pytest.mark.parametrize("is_scaled_by_tokens", [False, True])
def test_what_scanned_layers_pool_is_a_statistic_of_each_microbatch(is_scaled_by_tokens):
    def loss(model, batch):
        def layer(x, weights):
            size = jnp.sum(x.mean((0, 1)) ** 2)
            return x + jnp.tanh(x @ weights["up"]) @ weights["down"], size * (len(x) if is_scaled_by_tokens else 1)

        x, sizes = jax.lax.scan(layer, batch["x"], model["h"])
        return jnp.mean((x @ model["head"]) ** 2) + sizes.sum() / (len(x) if is_scaled_by_tokens else 1)

    parts = [loss(STACKED, {"x": BATCH["x"][start::4]}) for start in range(4)]
    engine = make(STACKED, lambda model, batch, key: loss(model, batch), SGD, "batch.microbatches=4")
    assert float(engine.evaluate(BATCH)["loss"]) == pytest.approx(np.mean(parts), rel=1e-5)


@pytest.mark.parametrize("after", [lambda x, mask: ratio(x[..., 0], mask), lambda x, mask: x.sum()])
def test_sequence_chunks_refuse_a_ratio_and_a_bare_sum(after):
    pipeline = stacked_pipeline(lambda model, x, unit: after(x, unit.batch["mask"]), keeps=lambda layer, x: ())
    with pytest.raises(ConfigError, match=r"sequence_chunks would change the result.*return zerojax.Loss"):
        make(STACKED, pipeline, SGD, "pipeline.sequence_chunks=3").summary(BATCH)


@pytest.mark.sampled
@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.parametrize("settings", [[], ["model.architecture=mixtral", "model.experts=4", "model.active_experts=2"]])
def test_the_built_in_models_need_one_pass(settings, is_hidden):
    config = load_config(
        ROOT / "configs/tiny.yaml", "model.vocab_size=64", *settings, "batch.microbatches=2", "batch.size=8"
    )
    loss_fn = (lambda *arguments: language_model_loss(*arguments)) if is_hidden else language_model_loss
    engine = make(lambda: Llama(config.model, rngs=nnx.Rngs(0)), loss_fn, config, devices=2)
    tokens = np.zeros((8, 16), np.int32)
    engine.summary(
        {"tokens": tokens, "targets": tokens, "segments": tokens} | ({"mask": tokens > 0} if is_hidden else {})
    )
    (found,) = engine._program.loss._divisions.values()
    assert found is None or (is_hidden and found.passes is division.Passes.LINEAR and not found.weights)


def test_attention_in_blocks_does_not_combine_rows():
    def loss_fn(model, x, key):
        heads = (x @ model["w"])[:, :, None]
        return jnp.mean(zerojax.attention(heads, heads, heads))

    engine = make({"w": np.ones((4, 4), np.float32)}, loss_fn, SGD, "batch.microbatches=2")
    assert "microbatches:" not in engine.summary(np.ones((4, 1024, 4), np.float32))


def test_a_shared_teacher_runs_in_microbatches():
    def loss_fn(model, batch, key):
        wanted = features(batch["teacher"], batch)
        return ratio(jnp.square(features(model, batch) - wanted).sum(1), wanted[:, 0] > 0)

    batch = BATCH | {"teacher": Shared(jax.tree.map(lambda x: x / 2, MODEL))}
    engine = make(MODEL, loss_fn, SGD, "batch.microbatches=4")
    assert "16x3x10" not in engine.lower(batch).as_text()
    expected = loss_fn(MODEL, batch | {"teacher": batch["teacher"].tree}, None)
    assert float(engine.step(batch)["loss"]) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.filterwarnings("default")
def test_what_cannot_be_exact_or_cheap_is_warned_of(monkeypatch):
    def summary(loss):
        return make(MODEL, lambda model, batch, key: loss(model, batch), SGD, "batch.microbatches=4").summary(BATCH)

    with pytest.warns(UserWarning, match="cannot take the whole batch's rows"):
        summary(lambda model, batch: errors(model, batch).reshape(12).sum())
    with pytest.warns(UserWarning, match="most of the model runs on the whole batch.*set batch.group"):
        summary(lambda model, batch: errors(model, batch | {"x": (batch["x"] @ model["head"])[::-1]}).mean())
    monkeypatch.setattr(division, "_LARGEST_FOR_A_METRIC", 40)
    with pytest.warns(UserWarning, match="the metric 'spread' is a mean over the microbatches"):
        summary(lambda model, batch: ((each := errors(model, batch)).mean(), {"spread": each.std()}))
