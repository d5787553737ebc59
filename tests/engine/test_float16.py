import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.common import ONES, SGD, assert_close, assert_same_bits, make, muon_on, normal, snapshot, with_gradients
from tests.pipeline.test_llama import batch_of, layout, model_of, unpipelined
from zerojax import ConfigError, DivergedError, load_config
from zerojax.engine import precision
from zerojax.models import language_model_loss

HALF = "precision.compute=float16"
WEIGHTS = {"w": np.zeros((4, 6), np.float32)}
LOSS = with_gradients({"w": np.ones((4, 6), np.float32)})


def scaled(**settings):
    return {"precision": {"compute": "float16", "loss_scale": settings}}


def test_the_scale_follows_deepspeeds_rule_and_survives_a_checkpoint(tmp_path):
    config = scaled(initial=1024, window=3, hysteresis=2, minimum=256) | muon_on("w")
    engine, overflows = make(WEIGHTS, LOSS, config, devices=2), [1, 0, 1, 1, 1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 0]
    scales = []
    for step, overflow in enumerate(overflows):
        if step == 7:
            engine.save(tmp_path)
            engine.wait()
            (engine := make(WEIGHTS, LOSS, config, "zero.stage=1", devices=3)).load(tmp_path)
        before = snapshot((engine.state.params, engine.state.optimizer))
        metrics = engine.step(ONES * (1000 if overflow else 1))
        scales.append(metrics["loss_scale"])
        assert metrics["skipped"] == overflow
        if overflow:
            assert_same_bits((engine.state.params, engine.state.optimizer), before)
    assert scales == [1024, 1024, 1024, 512, 256, 256, 256, 256, 512, 512, 512, 512, 1024, 1024, 512]


@pytest.mark.parametrize(("scale", "expected"), [(1, 0), (2**20, 1e-9)])
def test_a_static_scale_keeps_small_gradients_of_the_mean_loss(scale, expected):
    engine = make(WEIGHTS, LOSS, SGD, scaled(initial=scale, dynamic=False), "batch.microbatches=2", devices=2)
    assert engine.step(ONES * 1e-9)["grad_norm"] == pytest.approx(expected * 24**0.5, rel=1e-3)
    np.testing.assert_allclose(engine.params["w"], -expected, rtol=1e-3)


def test_overflows_stop_a_run_only_once_the_scale_can_fall_no_further(caplog):
    engine = make(WEIGHTS, LOSS, scaled(initial=16, hysteresis=1), "optimizer.max_skipped_steps=2")
    for _ in range(6):
        engine.step(ONES * np.nan)
    with pytest.raises(DivergedError, match="at step 6"):
        engine.wait()
    assert "step 1 was skipped: float16 overflowed, and the loss scale is now 8" in caplog.text


@pytest.mark.slow
def test_a_pipeline_with_chunks_stays_near_float32():
    engine = make(model_of(2, True), language_model_loss, SGD, layout(2, 2, 2), scaled(initial=4096), devices=4)
    (loss, grads), before = unpipelined(2, True, 4, 8), engine.params
    assert engine.step(batch_of(4, 8))["loss"] == pytest.approx(loss, rel=2e-3)
    for path, after in engine.params.items():
        assert np.linalg.norm(before[path] - after - grads[path]) < 0.01 * np.linalg.norm(grads[path]), path


def test_muon_gives_the_float32_update_and_inputs_can_be_cast():
    def loss_fn(model, batch, key):
        assert batch["x"].dtype == model["w"].dtype
        return jnp.mean(jnp.float32(batch["x"] @ model["w"]) * batch["y"])

    both = [muon_on("w"), "optimizer.lr=1", "precision.cast_inputs=true"]
    engines = [make(WEIGHTS, loss_fn, *both, config, devices=2) for config in ({}, HALF)]
    assert not any(engine.step(normal(0, x=(8, 4), y=(8, 6)))["skipped"] for engine in engines)
    assert_close(engines[1].params, engines[0].params, 5e-3)


@pytest.mark.parametrize(("capability", "dtype"), [(7.5, "float16"), (8.0, "bfloat16"), (0, "bfloat16")])
def test_auto_picks_float16_on_a_gpu_without_bfloat16(monkeypatch, capability, dtype):
    monkeypatch.setattr(precision, "platform_of", lambda _: "gpu")
    monkeypatch.setattr(precision, "compute_capability", lambda mesh: capability)
    assert precision.compute_dtype(load_config().precision, jax.sharding.get_abstract_mesh()) == dtype


def test_gradients_can_be_added_up_in_bfloat16():
    engine = make(WEIGHTS, LOSS, SGD, "precision.accumulate=bfloat16", "batch.microbatches=2")
    engine.step(np.float32([1, 1e-3]))
    assert (engine.params["w"] == -0.5).all()


@pytest.mark.parametrize("config", [[], ["precision.compute=bfloat16"]])
def test_a_float16_accumulator_takes_any_number_of_tokens(config):
    settings = [SGD, "precision.accumulate=float16", "batch.microbatches=8", *config]
    engine = make({"w": np.ones(4)}, lambda model, x, key: jnp.mean(x) * model["w"].sum(), *settings)
    assert engine.step(np.ones(131_072, np.float32))["grad_norm"] == 2.0


@pytest.mark.parametrize(("dtype", "most"), [("bfloat16", 16), ("float16", 128)])
def test_a_narrow_accumulator_is_within_one_percent_up_to_the_limit_past_which_it_is_refused(dtype, most):
    grads, accumulate = normal(0, w=1000), f"precision.accumulate={dtype}"
    engine = make({"w": np.zeros(1000)}, with_gradients(grads), SGD, accumulate, f"batch.microbatches={most}")
    engine.step(np.ones(most, np.float32))
    assert np.abs(engine.params["w"] / grads["w"] + 1).mean() < 0.01
    with pytest.raises(ConfigError, match=f"at most {most} microbatches to within 1%, and a step has {most + 1}"):
        make(grads, with_gradients(grads), accumulate, f"batch.microbatches={most + 1}")


def test_a_window_beyond_32_bits_never_ends():
    engine = make(
        WEIGHTS, LOSS, SGD, "precision.compute=float16", {"precision.loss_scale": {"window": 3e9, "initial": 4}}
    )
    assert [engine.step(ONES)["loss_scale"] for _ in range(2)] == [4, 4]
