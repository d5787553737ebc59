"""A save spares the checkpoints of other runs, and the last weights of its own that work."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import ONES, ROOT, make
from tests.fixtures import version_1
from zerojax import CheckpointError, Manifest, best_step, checkpoint_steps, read_manifest
from zerojax.checkpoint.retention import steps_to_keep


def engine_of(*config, loss=lambda w: w.sum()):
    """With the default loss, each step takes the batch's mean from each weight."""
    config = [{"optimizer": {"name": "sgd", "lr": 1, "clip_norm": 0}, "schedule.name": "constant"}, *config]
    return make({"w": np.full(2, 4, np.float32)}, lambda model, x, key: loss(model["w"]) * x.mean(), *config, devices=1)


def go_on(engine, folder, steps, batch=ONES, **options):
    for _ in range(steps):
        engine.step(batch)
        engine.save(folder, **options)
    engine.wait()
    return checkpoint_steps(folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_with_the_same_config_and_other_data_is_another_run(tmp_path):
    first, second = engine_of(), engine_of()
    first.save(tmp_path)
    go_on(first, tmp_path, 2)
    before = contents(tmp_path)
    for _ in range(4):
        with pytest.raises(CheckpointError, match="holds step 2 of another run"):
            second.save(tmp_path, keep=1)
        second.step(2 * ONES)
    second.load(tmp_path, weights_only=True)
    with pytest.raises(CheckpointError, match="another run"):
        second.save(tmp_path)
    assert contents(tmp_path) == before

    second.save(tmp_path, overwrite=True)
    assert go_on(second, tmp_path, 2, keep=2) == [0, 1, 2, 5, 6]
    with pytest.raises(CheckpointError, match="holds step 6 of another run"):
        first.save(tmp_path)
    first.save(tmp_path, overwrite=True)
    assert first.load(tmp_path) == 2


def test_a_run_goes_on_in_a_moved_folder_and_after_a_repeat_of_its_script(tmp_path):
    assert go_on(engine_of(), tmp_path / "a", 1) == [1]
    assert go_on(engine_of(), tmp_path / "a", 2) == [1, 2]
    (tmp_path / "a").rename(folder := tmp_path / "b")
    resumed = engine_of("optimizer.lr=0.5")
    resumed.load(folder, 1)
    resumed.save(folder, best=True)
    assert resumed.load(folder) == 2
    assert go_on(resumed, folder, 3, keep=2) == [1, 4, 5]


def test_saving_the_best_step_again_keeps_its_mark(tmp_path):
    engine = engine_of()
    go_on(engine, tmp_path, 1, best=True)
    engine.save(tmp_path, keep=2)
    assert (go_on(engine, tmp_path, 3, keep=2), best_step(tmp_path)) == ([1, 3, 4], 1)


def test_a_branch_never_deletes_what_did_not_lead_to_it(tmp_path):
    first, branch = engine_of(), engine_of("optimizer.lr=0.5")
    go_on(first, tmp_path, 3)
    before = contents(tmp_path / "2") | contents(tmp_path / "3")
    branch.load(tmp_path, 1)
    with pytest.raises(CheckpointError, match="holds step 3 of a run that differs in optimizer"):
        go_on(branch, tmp_path, 1)
    first.load(tmp_path, 1)
    assert go_on(first, tmp_path, 1, 3 * ONES, keep=1) == [2]
    assert (first.load(tmp_path), first.params["w"].tolist()) == (2, pytest.approx([0, 0], abs=1e-5))
    assert before.items() <= contents(tmp_path).items()


def test_a_folder_of_format_version_1_belongs_to_the_engine_that_loads_it(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/version_1", tmp_path, dirs_exist_ok=True)
    engine = version_1.engine(devices=1)
    with pytest.raises(CheckpointError, match="holds step 2 of"):
        engine.save(tmp_path)
    engine.load(tmp_path)
    assert go_on(engine, tmp_path, 2, version_1.BATCH, keep=2) == [3, 4]


@pytest.mark.parametrize(
    ("loss", "rates"),
    [
        (lambda w: (w + 0 * jnp.log(w)).sum(), [1, 1, 3]),  # small weights whose loss is not finite
        (lambda w: w.sum(), [1, 1, 1e9]),  # huge weights that go on giving updates
    ],
)
def test_keep_1_leaves_one_checkpoint_until_the_weights_are_ruined(tmp_path, loss, rates):
    engine = engine_of(loss=loss)
    assert [go_on(engine, tmp_path, 1, rate * ONES, keep=1) for rate in rates] == [[1], [2], [2, 3]]
    assert go_on(engine, tmp_path, 2, keep=1)[0] == 2
    assert not read_manifest(tmp_path, 2).has_blown_up


@pytest.mark.parametrize(
    ("blown_up", "keep", "is_tried", "expected"),
    [
        ("", 1, True, {4}),
        ("", 1, False, {3, 4}),
        ("", 2, False, {3, 4}),
        ("34", 2, False, {2, 3, 4}),
        ("1234", 1, True, {4}),
        ("1234", 1, False, {3, 4}),
    ],
)
def test_one_checkpoint_with_working_weights_is_kept(blown_up, keep, is_tried, expected):
    saved = {n: Manifest.model_construct(step=n, has_blown_up=str(n) in blown_up) for n in range(1, 5)}
    assert steps_to_keep(saved, keep, {4: True} if is_tried else {}) == expected
