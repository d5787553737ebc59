"""`layers.remat: auto` on a model as a user writes it, against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zerojax
from tests.common import SGD, assert_close, make, normal
from zerojax.engine import program
from zerojax.fitting.choice import buy
from zerojax.params.trees import by_path
from zerojax.plan.traffic import traffic

WIDTH, LAYERS = 64, 6
SHAPES = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH), "mix": (WIDTH, WIDTH), "gain": (WIDTH,)}
MODEL = {"table": normal(9, x=(24, WIDTH))["x"], "h": [normal(seed, **SHAPES) for seed in range(LAYERS)]}
ROOMY = "memory.limit_gib=8"


def loss_fn(model, batch, key):
    x = model["table"][batch["ids"]]
    for layer in model["h"]:
        x = x + jnp.tanh(x @ layer["mix"].T / 8) * layer["gain"]
        x = x + jnp.tanh(x @ layer["up"] / 16) @ layer["down"] / 16
    return jnp.mean((x @ model["table"].T / 64 - batch["y"]) ** 2)


def batch_of(rows, length):
    return {"ids": np.random.default_rng(0).integers(24, size=(rows, length))} | normal(1, y=(rows, length, 24))


def assert_steps_as_plain_jax(engine, batch, frozen=()):
    grads = by_path(jax.jit(jax.grad(loss_fn))(MODEL, batch, None))
    engine.step(batch)
    assert_close(engine.params, {path: x - grads[path] * (path not in frozen) for path, x in by_path(MODEL).items()})


def compiled_bytes(engine, batch):
    m = engine.lower(batch).compile().memory_analysis()
    return m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes


def products(engine, batch):
    return engine.lower(batch).as_text().count("stablehlo.dot_general")


def test_without_a_known_limit_auto_is_none():
    assert "scanned, remat none" in make(MODEL, loss_fn, SGD).summary(batch_of(4, 4))


def test_a_step_keeps_what_fits_and_compiles_at_most_twice(compilations):
    batch = batch_of(8, 256)
    least, most = (compiled_bytes(make(MODEL, loss_fn, SGD, f"layers.remat={x}"), batch) for x in ("full", "none"))
    limit = (least + most) / 2
    engine = make(MODEL, loss_fn, SGD, f"memory.limit_gib={limit / 2**30}")
    compilations.clear()
    summary = engine.summary(batch)
    assert_steps_as_plain_jax(engine, batch)
    assert compilations.count("jit(step)") in (1, 2)
    assert 1.1 * least < compiled_bytes(engine, batch) <= limit
    assert "remat auto" in summary
    assert "of product" in summary


@pytest.mark.parametrize("remat", ["auto", "none"])
def test_a_limit_that_cannot_be_met_is_refused_with_advice_and_the_weights_stay(remat):
    engine = make(MODEL, loss_fn, SGD, "memory.limit_gib=1e-4", f"layers.remat={remat}")
    with pytest.raises(zerojax.DeviceMemoryError, match=r"(?s)memory.limit_gib is 0.0001, and the .*microbatches=4"):
        engine.step(batch_of(4, 4))
    assert_close(engine.params, by_path(MODEL), 0)


@pytest.mark.slow
def test_with_room_weights_and_gradients_travel_once_whatever_the_number_of_microbatches():
    def sent(*settings):
        engine = make(MODEL, loss_fn, SGD, *settings, devices=4)
        return sum(each.bytes for each in traffic(engine.lower(batch_of(16, 2)).compile().as_text(), 4).values())

    once = sent("layers.remat=none")
    assert sent("batch.microbatches=4", ROOMY) < once < sent("batch.microbatches=4", "layers.remat=none") / 3


LAYOUTS = [
    ["batch.microbatches=2", "mesh.replicas=2"],
    ["batch.microbatches=4", "mesh.tensor=2", "zero.stage=2"],
    ["batch.microbatches=2", "pipeline.stages=2"],
    ["batch.microbatches=2", "pipeline.stages=2", "pipeline.schedule=interleaved", "zero.stage=1"],
    ["batch.microbatches=2", "mesh.context=2", "zero.offload_optimizer=true"],
    ["batch.microbatches=2", "zero.stage=0", "layers.offload=true"],
    ["zero.offload_params=true"],
]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(3 * len(LAYOUTS)))
def test_no_spending_changes_the_result(monkeypatch, seed):
    """The first of each layout buys everything. CPUs are never offered unrolled layers, so that is forced."""
    random, layout = np.random.default_rng(seed), LAYOUTS[seed // 3]

    def any_spending(offers, *_):
        room = sum(offer.nbytes for offer in offers.all) * (random.random() if seed % 3 else 2)
        spending = buy(offers.all, room).spending
        return spending._replace(unrolls=seed % 3 != 1 and not any("offload" in setting for setting in layout))

    monkeypatch.setattr(program, "fit", any_spending)
    frozen = [f"h/{seed % LAYERS}/up"] * (seed % 2)
    rules = {"optimizer.rules": [{"match": path, "lr_scale": 0} for path in frozen]}
    assert_steps_as_plain_jax(make(MODEL, loss_fn, SGD, ROOMY, rules, *layout, devices=4), batch_of(16, 4), frozen)


def test_stages_keep_residuals_unless_remat_is_full():
    stages = "pipeline.stages=2", "batch.microbatches=2"
    full, roomy = (make(MODEL, loss_fn, SGD, *stages, x, devices=2) for x in ("layers.remat=full", ROOMY))
    assert products(roomy, batch_of(4, 4)) <= products(full, batch_of(4, 4)) - 2


def test_a_ranking_is_never_computed_again():
    def routed(model, x, key):
        for layer in model["h"]:
            x = x + (x @ layer["mix"]) * jax.nn.one_hot(jax.lax.top_k(x, 2)[1], WIDTH).sum(1)
        return x.mean()

    for stages in (1, 2):
        engine = make(MODEL, routed, SGD, "layers.remat=full", f"pipeline.stages={stages}", devices=stages)
        assert engine.lower(np.ones((4, WIDTH), np.float32)).compile().as_text().count('target="TopK"') == 1


@pytest.mark.slow
def test_the_summary_says_when_stages_cannot_keep_residuals():
    rules = {"optimizer.rules": [{"match": "h/0/*", "lr_scale": 0}]}
    model = MODEL | {"h": [MODEL["h"][0] | normal(0, up=(WIDTH, 8), down=(8, WIDTH)), *MODEL["h"][1:]]}
    summary = make(model, loss_fn, SGD, ROOMY, rules, "pipeline.stages=2", devices=2).summary(batch_of(4, 4))
    assert "remat full, since the stages' layers differ" in summary
    assert "layers keep only their inputs" in summary
