import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zerojax
from tests.common import ROOT, SGD, Net, assert_close, net_batch, net_loss
from tests.plan.models import builder, loss_fn
from zerojax import ConfigError
from zerojax.plan import plan, ranking, search
from zerojax.plan.__main__ import main, plan_training
from zerojax.train.settings import trainer_config

TASK = f"--task={ROOT}/tests/plan/models.py:task"
LAYOUT_KEYS = ("mesh.", "pipeline.", "zero.", "layers.", "model.remat=", "batch.microbatches=")


def rows(count, width=8, length=2):
    return jax.ShapeDtypeStruct((count, length, width), jnp.float32)


@pytest.fixture
def only_the_best(monkeypatch):
    monkeypatch.setattr(ranking, "_WANTED", 1)


def test_settings_found_for_a_task_make_it_fit_without_the_compiler(no_gpu_compiler, only_the_best, capsys):
    def run(*arguments):
        assert main([TASK, "--target=a100-40gb-4", "batch.size=256", "optimizer.name=adamw", "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    before, found = run(), run("--search")
    best = found["candidates"][0]
    after = run(*best["settings"])
    assert after["estimated_bytes_per_device"] <= after["capacity"] < before["estimated_bytes_per_device"]
    assert after["estimated_tokens_per_second"] == best["estimated_tokens_per_second"]
    assert all(setting.startswith(LAYOUT_KEYS) for setting in best["settings"])
    assert "Memory is an estimate" in found["notes"][-1]


@pytest.mark.slow
def test_each_layout_found_gives_the_gradient_of_plain_flax(no_gpu_compiler):
    batch = np.random.default_rng(0).standard_normal((16, 4, 32), np.float32)
    config, model = [SGD, "precision.compute=float32", "zero.min_shard_size=0"], builder(32)()
    grads = nnx.grad(loss_fn)(model, batch, None)
    expected = jax.tree.leaves(jax.tree.map(jnp.subtract, nnx.state(model), grads))
    found = search(builder(32), loss_fn, config, batch=batch, target="a100-4").candidates
    assert len({tuple(candidate.plan.mesh.items()) for candidate in found}) == 3
    for candidate in found:
        engine = zerojax.initialize(builder(32), loss_fn, [*config, *candidate.settings], devices=jax.devices()[:4])
        engine.step(batch)
        assert_close(dict(enumerate(jax.tree.leaves(nnx.state(engine.model)))), dict(enumerate(expected)))


def masked_mean(model, batch, key):
    return jnp.sum(model(batch) ** 2) / jnp.sum(batch > 0)


def contrastive(model, batch, key):
    features = model(batch).mean(1)
    return -jnp.diag(jax.nn.log_softmax(features @ features.T)).mean()


def noisy(model, batch, key):
    return loss_fn(model, batch + jax.random.normal(key, batch.shape), key)


def counted(model, batch, key):
    return zerojax.Loss(total=jnp.sum(model(batch) ** 2), count=jnp.sum(batch > 0))


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (loss_fn, None),
        (counted, None),
        (masked_mean, None),
        (contrastive, None),
        (noisy, "random numbers"),
        (lambda model, batch, key: jnp.sum(model(batch) ** 2), None),
    ],
    ids=["mean", "counted", "masked", "contrastive", "noisy", "sum"],
)
def test_microbatches_stay_where_they_would_change_the_result(no_gpu_compiler, monkeypatch, loss, reason):
    counts = set()
    monkeypatch.setattr(ranking, "_best", lambda layouts, *_: counts.update(x.microbatches for x in layouts) or [])
    found = search(builder(8), loss, "batch.microbatches=2", batch=rows(8), target="h100-1")
    assert counts == ({2} if reason else {1, 2, 4, 8})
    assert (reason or "the nearest") in found.notes[0]


def test_a_plain_model_gets_the_tensor_sizes_that_divide_its_width(no_gpu_compiler, monkeypatch):
    sizes = set()
    monkeypatch.setattr(ranking, "_best", lambda layouts, *_: sizes.update(x.tensor for x in layouts) or [])
    search(builder(9), loss_fn, batch=rows(8, 9), target="h100-8")
    assert sizes == {1, 2, 4}  # of 36


def test_batch_statistics_keep_their_microbatches(no_gpu_compiler, only_the_best):
    found = search(lambda: Net(nnx.Rngs(0), 0), net_loss, "batch.microbatches=3", batch=net_batch(0), target="t4-2")
    assert "batch.microbatches=3" in found.candidates[0].settings
    assert "batch.microbatches stays 3, since the" in str(found)


def test_a_layout_that_the_compiler_refuses_gives_way_to_the_other_stage(no_gpu_compiler, only_the_best, monkeypatch):
    tried = []

    def refuse_the_first(model, loss, config, **options):
        tried.append(config)
        if len(tried) == 1:
            raise ConfigError("the compiler refuses this step")
        return plan(model, loss, config, **options)

    monkeypatch.setattr(ranking, "plan", refuse_the_first)
    found = search(builder(1024), loss_fn, batch=rows(64, 1024, 1024), target="h100-2")
    assert ({config.zero.stage for config in tried}, tried[0].mesh == tried[1].mesh) == ({2, 3}, True)
    assert (len(found.candidates), "the compiler refuses" in found.notes[0]) == (1, True)


def test_where_nothing_fits_the_nearest_layout_is_named(no_gpu_compiler):
    found = search(builder(2**16), loss_fn, batch=rows(2, 2**16), target="t4-1")
    assert (found.candidates, "none fits" in str(found), "the nearest needs" in str(found)) == ([], True, True)


def test_a_batch_that_no_layout_divides_is_refused(no_gpu_compiler):
    with pytest.raises(ConfigError, match=r"make batch\.size a multiple of 7"):
        search(builder(8), loss_fn, batch=rows(8), target="h100-7")


@pytest.mark.slow
def test_the_search_shares_out_experts_and_keeps_the_global_batch(no_gpu_compiler, only_the_best):
    config = trainer_config(["qwen3-30b-a3b", "mesh.expert=1", "batch.size=null", "batch.rows_per_device=1"])
    (best,) = plan_training(config, "h100-16", planner=search).candidates
    assert best.plan.mesh["expert"] > 1
    assert {"batch.size=16", "batch.rows_per_device=null"} <= {*best.settings}


@pytest.mark.gpu_compiler
def test_the_best_layout_is_compiled_and_its_memory_is_near_the_estimate(only_the_best):
    sources = ["llama3-8b", "model.layers=4", "batch.size=8", "optimizer.name=adamw", "data.sequence_length=4096"]
    (best,) = plan_training(trainer_config(sources), "a100-40gb-2", planner=search).candidates
    assert (best.plan.compiled, best.plan.fits) == (True, True)
    assert best.plan.estimated_bytes_per_device == pytest.approx(best.plan.bytes_per_device, rel=0.25)
