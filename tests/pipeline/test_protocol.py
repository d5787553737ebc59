"""The protocol on models that are not language models, against plain loops written here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from tests.common import SGD, assert_close, make, normal
from tests.pipeline.test_llama import gradient, layout
from zerojax import ConfigError, Pipeline
from zerojax.params.trees import by_path


def filters(layers):
    """A stack of recurrent filters on a signal."""
    return {"stack": normal(1, mix=(layers, 7, 7), decay=(layers, 7)), **normal(0, lift=(3, 7), read=7)}


def recur(layer, x, hidden):
    def step(hidden, x):
        hidden = jnp.tanh(0.5 * layer["decay"] * hidden + 0.3 * x @ layer["mix"])
        return hidden, hidden

    hidden, outputs = jax.lax.scan(step, hidden, x.swapaxes(0, 1))
    return x + outputs.swapaxes(0, 1), hidden


def filter_loss(model, x, batch):
    errors = x @ model["read"] * batch["gain"][:, None] - batch["target"]
    return jnp.mean(errors**2), {"bias": errors.mean()}


def plain_filters(model, batch):
    x = batch["signal"] @ model["lift"]
    for index in range(len(model["stack"]["mix"])):
        x, _ = recur(jax.tree.map(lambda leaf, index=index: leaf[index], model["stack"]), x, 0 * x[:, 0])
    return filter_loss(model, x, batch)


FILTERS = Pipeline(
    layers="stack",
    before=lambda model, unit: unit.batch["signal"] @ model["lift"],
    # The chunk before the first is the last, whose entry is still zeros.
    block=lambda layer, x, unit: recur(layer, x, 0 * x[:, 0] if unit.past is None else unit.past[unit.chunk - 1]),
    after=lambda model, x, unit: filter_loss(model, x, unit.batch),
    keeps=lambda layer, x: x[:, 0],
)


def signals(rows):
    return {name: 0.3 * value for name, value in normal(2, signal=(rows, 12, 3), target=(rows, 12), gain=rows).items()}


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
def test_a_recurrent_model_gets_the_plain_gradient_in_a_random_layout(seed):
    random = np.random.default_rng(seed)
    stages, chunks = [1, 2, 3, 4][seed % 4], [1, 2, 3, 4, 6][seed % 5]
    shards, microbatches = int(random.integers(1, 8 // stages + 1)), int(random.integers(1, 9))
    model, batch = filters(stages + random.integers(3)), signals(shards * microbatches)
    config = layout(stages, microbatches, chunks, zero=seed // 3, schedule=str(random.choice(["1f1b", "gpipe"])))
    (loss, extra), grads = jax.jit(jax.value_and_grad(plain_filters, has_aux=True))(model, batch)
    metrics, ours = gradient(make(model, FILTERS, SGD, config, devices=stages * shards), batch)
    assert_close(ours | {"loss": metrics["loss"], "bias": metrics["bias"]}, by_path(grads) | {"loss": loss} | extra)


@pytest.mark.parametrize("rows", [8, 3])
def test_evaluation_counts_each_row_once(rows):
    loss, extra = jax.jit(plain_filters)(filters(3), signals(rows))
    engine = make(filters(3), FILTERS, SGD, layout(2, 2, 3), devices=4)
    assert_close(engine.evaluate(signals(rows)), {"loss": loss, "count": rows} | extra)


@pytest.mark.slow
def test_a_users_transformation_trains_as_without_stages():
    plain, piped = (make(filters(3), FILTERS, layout(n, 2), devices=n * n, optimizer=optax.adam(0.01)) for n in (1, 2))
    for engine in (plain, piped, plain, piped):
        engine.step(signals(4))
    assert_close(piped.params, plain.params)


def test_linen_layers_stacked_by_scan_get_the_plain_gradient():
    class Residual(linen.Module):
        @linen.compact
        def __call__(self, x, _=None):
            return x + linen.tanh(linen.Dense(5)(x)), None

    class Tower(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.scan(Residual, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)(
                name="tower"
            )(x, None)[0]

    x = normal(0, x=(4, 5))["x"]
    variables = jax.jit(Tower().init)(jax.random.key(0), x)
    pipeline = Pipeline(
        layers="tower",
        before=lambda variables, unit: unit.batch,
        block=lambda layer, x, unit: Residual().apply(layer, x)[0],
        after=lambda variables, x, unit: jnp.mean(x**2),
    )
    grads = jax.jit(jax.grad(lambda variables: jnp.mean(Tower().apply(variables, x) ** 2)))(variables)
    assert_close(gradient(make(variables, pipeline, SGD, layout(2, 2), devices=4), x)[1], by_path(grads["params"]))


class Noisy(nnx.Module):
    def __init__(self, rngs, extra):
        self.w = nnx.Param(jnp.zeros((8, 64)))
        self.extra = extra(rngs)


def noisy(extra):
    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: Noisy(nnx.Rngs(key), extra))(jax.random.split(jax.random.key(0), 2))

    return Model


NOISY = Pipeline(
    layers="layers",
    before=lambda model, unit: jnp.zeros((len(unit.batch), 64)),
    block=lambda layer, x, unit: x + layer.extra(jnp.ones_like(x)) * layer.w[...][unit.batch],
    after=lambda model, x, unit: x.sum(1).mean(),
)


@pytest.mark.sampled
@pytest.mark.parametrize("stages", [1, 2])
def test_nnx_dropout_differs_by_row_layer_and_step_and_is_off_in_evaluation(stages):
    engine = make(noisy(lambda rngs: nnx.Dropout(0.5, rngs=rngs)), NOISY, SGD, layout(stages, 2), devices=4)
    masks = [np.round(4 * gradient(engine, np.arange(8))[1]["layers/w"]) for _ in range(2)]
    assert len(np.unique(np.reshape(masks, (-1, 64)), axis=0)) == 2 * 2 * 8
    weights = engine.params["layers/w"]
    assert engine.evaluate(np.arange(8))["loss"] == pytest.approx(weights.sum() / 8)


@pytest.mark.parametrize("stages", [1, 2])
def test_batch_statistics_are_refused(stages):
    engine = make(noisy(lambda rngs: nnx.BatchNorm(64, rngs=rngs)), NOISY, SGD, layout(stages), devices=2)
    with pytest.raises(ConfigError, match="cannot update the model's state, but a part changes layers/extra/mean"):
        engine.step(np.arange(8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keeps": None}, "does not say what a block carries from chunk to chunk"),
        ({"layers": "stak"}, "holds no parameter; the nearest is 'stack'"),
        ({"block": lambda layer, x, unit: x}, r"needs a block that returns \(x, kept\)"),
        ({"block": lambda layer, x, unit: (x[..., :2], x[:, 0])}, r"like what it is given, float32\[2, 6, 7\]"),
        ({"block": lambda layer, x, unit: (x, x)}, "like what keeps declares"),
        ({"before": lambda model, unit: unit.batch["signal"] > 0}, "should return floating-point arrays"),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        make(filters(2), dataclasses.replace(FILTERS, **changes), SGD, layout(2, 1, 2), devices=2).step(signals(2))


def test_a_list_of_layers_is_not_taken_for_a_stack():
    with pytest.raises(ConfigError, match="should be one layer whose arrays have a first dim of layers"):
        make({"stack": [np.ones((4, 4)), np.ones((4, 4))]}, FILTERS, layout(2), devices=2)


def test_the_summary_gives_the_bubble_and_can_draw_the_schedule():
    summary = make(filters(6), FILTERS, SGD, layout(4, 2, 4), "report.draw_schedule=true", devices=4).summary()
    assert (
        "pipeline: 1f1b, layers 2+2+2+0, 2 microbatches x 4 chunks, 17 ticks, bubble 27.3%\nstage 0  F0.0 F0.1"
        in summary
    )
