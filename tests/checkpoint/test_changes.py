"""The frozen set and the groups may change between save and load."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import reference
from tests.common import ONES, assert_close, assert_same_bits, make, normal, saved_count, with_gradients

GRADS = normal(0, w=(6, 10), bias=10, scale=(3, 10))
ADAMS_STEP = {path: np.sign(grad) for path, grad in GRADS.items()}  # at any count, for a constant gradient


def engine_with(*rules, devices=1, offload=False, **options):
    rules = [*([] if options else [{"match": "w", "use": "muon"}]), *rules]
    config = {"optimizer": {"lr": 1, "clip_norm": 0, "rules": rules}, "zero.offload_optimizer": offload}
    return make(GRADS, with_gradients(GRADS), config, devices=devices, **options)


def saved(folder, engine, steps=3):
    for _ in range(steps):
        engine.step(ONES)
    engine.save(folder)


def change(engine, sign=1):
    before = engine.params
    engine.step(sign * ONES)
    return {path: before[path] - after for path, after in engine.params.items()}


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "zerojax"]


def test_a_newly_trainable_leaf_takes_a_first_step_and_a_newly_frozen_one_has_no_moments(tmp_path, caplog):
    saved(tmp_path, engine_with({"match": "bias", "lr_scale": 0}, devices=2))
    engine = engine_with({"match": "w", "lr_scale": 0}, devices=3)
    engine.load(tmp_path)
    assert lines(caplog) == [
        "newly trainable, so the moments start from zero: bias",
        "newly frozen, so the moments are dropped: w",
    ]
    assert list(engine.state.optimizer.groups.inner_states) == ["adamw"]
    # The gradient turns round: a leaf with history goes on its old way, and one without follows at full size.
    moved = change(engine, -1)
    went_on = (0.9 * (1 - 0.9**3) - 0.1) / (1 - 0.9**4)
    assert_close(moved, {"w": 0 * GRADS["w"], "bias": -ADAMS_STEP["bias"], "scale": went_on * ADAMS_STEP["scale"]})


@pytest.mark.sampled
@pytest.mark.parametrize(("now", "offload"), [(1, False), ([1, 1, 1], False), (1, True)])
def test_newly_trainable_layers_of_a_stack_have_their_own_bias_correction(tmp_path, caplog, monkeypatch, now, offload):
    monkeypatch.setattr("zerojax.offload.update._PIECE_ELEMENTS", 2)
    saved(tmp_path / "a", engine_with({"match": "scale", "lr_scale": [0, 1, 1]}))
    engine = engine_with({"match": "scale", "lr_scale": now}, devices=5, offload=offload)
    engine.load(tmp_path / "a")
    assert lines(caplog) == ["newly trainable, so the moments start from zero: scale layers [0]"]
    assert_close({"scale": change(engine)["scale"]}, {"scale": ADAMS_STEP["scale"]})
    engine.save(tmp_path / "b")
    again = engine_with()
    again.load(tmp_path / "b")
    assert saved_count(again, tmp_path / "c", "scale") == [1, 4, 4]


def test_layers_that_were_frozen_for_a_while_start_afresh(tmp_path, caplog):
    engine, partly = engine_with(), engine_with({"match": "scale", "lr_scale": [1, 0, 1]}, devices=2)
    saved(tmp_path / "a", engine)
    partly.load(tmp_path / "a")
    assert lines(caplog) == ["newly frozen, so the moments are dropped: scale layers [1]"]
    saved(tmp_path / "b", partly, steps=1)
    engine.load(tmp_path / "b")
    np.testing.assert_allclose(change(engine, -1)["scale"][1], -ADAMS_STEP["scale"][1], atol=1e-5)


def test_a_leaf_that_moves_between_muon_and_adamw_starts_afresh(tmp_path, caplog):
    muon, adamw = engine_with(), engine_with({"match": "w", "use": "adamw"})
    saved(tmp_path / "a", muon)
    adamw.load(tmp_path / "a")
    np.testing.assert_allclose(change(adamw, -1)["w"], -ADAMS_STEP["w"], atol=1e-5)
    saved(tmp_path / "b", adamw)
    muon.load(tmp_path / "b")
    np.testing.assert_allclose(change(muon, -1)["w"], -reference.muon_direction(GRADS["w"]), atol=1e-4)
    assert lines(caplog) == [
        "moved from muon to adamw, so the moments start from zero: w",
        "moved from adamw to muon, so the moments start from zero: w",
    ]


def test_another_transformation_starts_from_its_own_first_state(tmp_path, caplog):
    saved(tmp_path, engine_with(optimizer=optax.adam(1.0)))
    engine = engine_with(optimizer=optax.adagrad(1.0, initial_accumulator_value=9.0, eps=0))
    engine.load(tmp_path)
    assert "starts afresh: transformation/0/sum_of_squares/bias" in caplog.text
    assert_close(change(engine), {path: grad / np.sqrt(9 + grad**2) for path, grad in GRADS.items()})


def test_frozen_weights_change_between_float32_and_bfloat16(tmp_path, caplog):
    weights, frozen = normal(0, a=(5, 7), b=(7,)), {"optimizer": {"rules": [{"match": "a", "lr_scale": 0}]}}
    wide, narrow = (
        make(weights, with_gradients(weights), *c, devices=3) for c in ([], [frozen, "precision.frozen=bfloat16"])
    )
    wide.step(ONES)
    wide.save(tmp_path)
    wide.wait()
    narrow.load(tmp_path)
    assert "rounded to precision.frozen bfloat16: a" in caplog.text
    rounded = np.float32(wide.params["a"].astype(jnp.bfloat16))
    narrow.step(ONES)
    narrow.save(tmp_path)
    narrow.wait()
    wide.load(tmp_path)
    assert (narrow.state.params["a"].dtype, wide.state.params["a"].dtype) == (jnp.bfloat16, jnp.float32)
    assert_same_bits([narrow.params["a"], wide.params["a"]], [rounded, rounded])
