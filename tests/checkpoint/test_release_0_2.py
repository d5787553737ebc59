"""What zerojax 0.2.0 saved must open whole in every later version, and go on as it did in that release."""

import json
import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.common import assert_close, assert_same_bits
from tests.fixtures import release_0_2 as release
from tests.fixtures.release_0_2 import FOLDER, LAST_STEP, RECORDED_LAYOUTS, ROWS, SAVED_STEP, experts, plain
from zerojax import read_manifest
from zerojax.train import train

SLOW = pytest.mark.slow


def recorded(name, prefix=""):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def read_with_orbax(step_folder, item):
    checkpointer, arrays = ocp.PyTreeCheckpointer(), {}
    for folder in (step_folder / item, *(step_folder.parent.glob("frozen-*") if item == "weights" else ())):
        names = checkpointer.metadata(folder).item_metadata.tree
        arrays |= checkpointer.restore(folder, restore_args=dict.fromkeys(names, ocp.RestoreArgs(np.ndarray)))
    assert arrays.keys() == json.loads((step_folder / "manifest.json").read_text())["arrays"][item].keys()
    return arrays


@pytest.mark.parametrize(
    ("build", "layout", "devices"),
    [
        pytest.param(plain, *RECORDED_LAYOUTS[plain], id="plain, as recorded"),
        pytest.param(plain, {"zero.stage": 1}, 2, id="plain, without stages"),
        pytest.param(plain, {"pipeline.stages": 3, "mesh.tensor": 2}, 6, id="plain, uneven stages", marks=SLOW),
        pytest.param(experts, *RECORDED_LAYOUTS[experts], id="experts, as recorded", marks=SLOW),
        pytest.param(experts, {}, 1, id="experts, on one device"),
        pytest.param(experts, {"pipeline.stages": 2, "mesh.expert": 2}, 4, id="experts, in stages", marks=SLOW),
    ],
)
def test_a_checkpoint_opens_whole_and_goes_on_with_the_same_figures(tmp_path, build, layout, devices):
    name, engine = build.__name__, build(layout, devices, seed=1)
    assert (engine.load(FOLDER / name), engine.rows_seen) == (SAVED_STEP, SAVED_STEP * ROWS)
    assert_same_bits(release.weights_of(engine), recorded(name, "saved/"))

    # Saving again shows all that was loaded, however the engine holds it: moments, counts, averages and keys.
    engine.save(tmp_path)
    engine.wait()
    for item in ("weights", "state"):
        assert_same_bits(*(read_with_orbax(root / str(SAVED_STEP), item) for root in (tmp_path, FOLDER / name)))

    losses = [float(engine.step(release.batch(step))["loss"]) for step in range(SAVED_STEP, LAST_STEP)]
    assert losses == pytest.approx(recorded(name)["losses"], rel=1e-5)
    assert_close(release.weights_of(engine), recorded(name, "next/"))


@pytest.mark.parametrize(
    ("layout", "devices"),
    [
        pytest.param({}, 4, id="as recorded", marks=SLOW),
        pytest.param({}, 1, id="on one device"),
        pytest.param({"zero.stage": 1, "mesh.tensor": 2}, 4, id="tensor shards", marks=SLOW),
    ],
)
def test_a_stopped_run_resumes_with_the_same_rows_and_figures(tmp_path, monkeypatch, caplog, layout, devices):
    shutil.copytree(FOLDER / "trainer", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    chosen = jax.devices()[:devices]
    monkeypatch.setattr(jax, "devices", lambda *_: chosen)
    assert read_manifest("run/checkpoints").step == release.STOPPED_STEP

    steps = []
    engine = train(release.TRAINER, layout, loggers=[lambda step, metrics: steps.append(step)])
    assert (steps[0], engine.rows_seen) == (release.STOPPED_STEP + 1, 6 * ROWS)
    assert "differ" not in caplog.text
    expected = json.loads((FOLDER / "trainer.json").read_text())
    chex.assert_trees_all_close(release.logs(tmp_path / "run"), expected, rtol=1e-4)
    assert_close(engine.params, recorded("trainer"))
