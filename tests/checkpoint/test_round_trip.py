import asyncio
import gc
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from tests.common import (
    ONES,
    ROOT,
    SGD,
    Net,
    assert_close,
    assert_same_bits,
    finish,
    make,
    net_batch,
    net_loss,
    normal,
    snapshot,
    start_python,
    with_gradients,
)
from tests.fixtures import version_1
from zerojax import checkpoint_steps, read_manifest
from zerojax.checkpoint import restore
from zerojax.sharding.transfer import to_host

CONFIG = {"optimizer": {"lr": 0.02, "weight_decay": 0.1}, "schedule": {"warmup_steps": 4}}


def net(*config, seed=0, **options):
    return make(lambda: Net(nnx.Rngs(seed)), net_loss, CONFIG, *config, **options)


def logical(engine):
    return jax.tree.map(to_host, engine.state, engine._program.placements)._replace(working={})


def run(engine, first, last):
    return [float(engine.step(net_batch(seed))["loss"]) for seed in range(first, last)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two steps on eight devices at stage 3: the folder, the state, the next losses and the weights after them."""
    folder, engine = tmp_path_factory.mktemp("saved"), net(devices=8)
    run(engine, 0, 2)
    state = logical(engine)
    engine.save(folder, extra={"epoch": jnp.int32(7), "best": np.inf})
    losses = run(engine, 2, 4)  # while it is written
    engine.wait()
    return folder, state, losses, dict(engine.params)


@pytest.mark.sampled
@pytest.mark.parametrize(("devices", "stage", "replicas"), [(1, 3, 1), (3, 1, 1), (6, 2, 2), (8, 0, 1)])
def test_any_layout_opens_it_to_the_bit_and_goes_on_alike(saved, devices, stage, replicas):
    folder, state, losses, params = saved
    engine = net(f"zero.stage={stage}", f"mesh.replicas={replicas}", seed=1, devices=devices)
    assert (engine.load(folder), engine.rows_seen) == (2, 48)
    assert_same_bits(logical(engine), state)
    assert run(engine, 2, 4) == pytest.approx(losses, rel=1e-5)
    assert_close(engine.params, params)


def test_the_manifest_holds_the_config_and_the_callers_own_notes(saved):
    manifest = read_manifest(saved[0])
    assert (manifest.format_version, manifest.step, manifest.extra) == (2, 2, {"epoch": 7, "best": np.inf})
    assert manifest.config["optimizer"]["lr"] == 0.02


def test_plain_orbax_reads_the_weights_without_their_padding(saved, caplog):
    assert_same_bits(ocp.StandardCheckpointer().restore(saved[0] / "2/weights"), saved[1].params)
    assert "_CHECKPOINT_METADATA" not in caplog.text
    assert ocp.metadata.get_step_metadata(saved[0] / "2/weights").commit_timestamp_nsecs


def test_weights_alone_leave_the_optimizer_and_the_step(saved):
    engine = net("optimizer.name=adamw", "optimizer.rules=[{match: up/*, lr_scale: 0}]", seed=1, devices=5)
    before = logical(engine)
    engine.load(saved[0], weights_only=True)
    assert_same_bits(logical(engine), before._replace(params=saved[1].params, model=saved[1].model))
    assert engine.rows_seen == 0


RESUME = """
from tests.checkpoint.test_round_trip import *
engine = net("precision.compute=bfloat16", "zero.stage=2", "batch.microbatches=2", seed=1, devices=2)
engine.load("first")
run(engine, 3, 6)
engine.save("second")  # and the program ends without waiting
"""


@pytest.mark.slow
def test_a_bfloat16_run_goes_on_to_the_bit_in_a_new_process(tmp_path, monkeypatch, compilations):
    monkeypatch.chdir(tmp_path)
    engine = net("precision.compute=bfloat16", "zero.stage=2", "batch.microbatches=2", devices=2)
    run(engine, 0, 3)
    engine.save("first")
    run(engine, 3, 6)
    engine.wait()
    straight = snapshot(engine.state)
    status, output = finish(start_python("-c", RESUME, cwd=tmp_path, devices=2))
    assert status == 0, output
    engine.load("first")
    assert engine.load("second") == 6
    assert_same_bits(engine.state, straight)
    run(engine, 6, 7)
    assert compilations.count("jit(step)") == 1


def test_empty_tiny_and_oddly_typed_leaves_come_back(tmp_path):
    def model(seed):
        leaves = normal(seed, none=0, flat=(16, 0), tiny=3, embed=(50257, 16), scalar=(), stack=(3, 5))
        odd = {"flags": leaves["tiny"] > 0, "bytes": np.int8(leaves["stack"] * 9), "no ints": np.zeros((0, 2), int)}
        return {"params": leaves, "other": odd | {"narrow": jnp.asarray(leaves["stack"], jnp.bfloat16)}}

    def engine(seed, devices):
        rules = "optimizer.rules=[{match: embed, lr_scale: 0}, {match: stack, lr_scale: [0, 1, 0]}]"
        loss_fn = lambda variables, x, key: sum(jnp.sum(leaf**2) for leaf in variables["params"].values())  # noqa: E731
        return make(model(seed), loss_fn, rules, devices=devices)

    first, second = engine(0, 8), engine(1, 3)
    first.step(ONES)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same_bits(logical(second), logical(first))
    assert second.params["flat"].shape == (16, 0)
    assert_same_bits(second.params["embed"], model(0)["params"]["embed"])


def test_a_bare_array_with_a_stateless_optimizer_comes_back(tmp_path):
    first, second = (make(np.full(5, value), with_gradients([1.0]), SGD, devices=2) for value in (1.0, 2.0))
    first.save(tmp_path)
    assert second.load(tmp_path) == 0
    assert second.model.tolist() == [1] * 5


def test_random_keys_and_a_list_of_twelve_layers_survive(tmp_path):
    def engine(seed):
        rngs = nnx.Rngs(seed)
        layers = [nnx.Linear(2, 2, use_bias=False, rngs=rngs) for _ in range(12)]
        loss_fn = lambda model, x, key: (model(x).mean(), {"out": model(x), "noise": jax.random.uniform(key)})  # noqa: E731
        return make(nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs)), loss_fn, SGD, f"seed={seed}")

    first, second, x = engine(0), engine(1), np.ones((32, 2), np.float32)
    first.step(x)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same_bits(second.step(x), first.step(x))
    assert_same_bits(second.state, first.state)


def test_a_users_transformation_resumes_on_another_layout(tmp_path):
    first, second = (net(seed=seed, devices=devices, optimizer=optax.adamw(0.01)) for seed, devices in [(0, 4), (1, 3)])
    run(first, 0, 2)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same_bits(logical(second), logical(first))


def test_a_load_never_has_two_copies_of_the_state_on_the_devices(tmp_path, monkeypatch):
    def live():
        return sum(array.nbytes for array in jax.live_arrays() if array.sharding.device_set <= set(jax.devices()[:4]))

    weights = normal(0, **dict.fromkeys("abcd", (64, 64)))
    engine = make(weights, with_gradients(weights), "optimizer.name=adamw", devices=4)
    engine.save(tmp_path)
    engine.wait()
    peaks, real = [], restore.from_regions
    monkeypatch.setattr(restore, "from_regions", lambda *args: (array := real(*args), peaks.append(live())) and array)
    gc.collect()
    before = live()
    engine.load(tmp_path)
    assert len(peaks) > 12
    assert max(peaks) <= before


def test_saving_and_loading_work_inside_an_event_loop(tmp_path):
    async def cell():
        engine = make({"w": np.ones(3)}, with_gradients([1.0]), SGD)
        engine.save(tmp_path)
        lazy = engine.params
        engine.step(ONES)
        engine.load(tmp_path)
        return lazy["w"].tolist(), engine.params["w"].tolist()

    assert asyncio.run(cell()) == ([1] * 3, [1] * 3)


def test_the_checkpoint_of_format_version_1_opens(tmp_path):
    """Written by tests/fixtures/version_1.py. It must open, unchanged, in every later version."""
    expected = np.load(ROOT / "tests/fixtures/version_1.npz")
    shutil.copytree(ROOT / "tests/fixtures/version_1", tmp_path, dirs_exist_ok=True)
    engine = version_1.engine(devices=2)
    assert (checkpoint_steps(tmp_path), engine.load(tmp_path), engine.rows_seen) == ([2], 2, 12)
    assert_same_bits(dict(engine.params), {path: expected[f"saved/{path}"] for path in engine.params})
    assert engine.step(version_1.BATCH)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert_close(engine.params, {path: expected[f"next/{path}"] for path in engine.params})
