import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from zerojax.plan import plan
from zerojax.plan.__main__ import main
from zerojax.plan.hlo import Traffic, traffic


def test_collectives_are_counted_with_their_loops_and_groups():
    def on_each_device(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(x, "a") + jax.lax.all_gather(x, "b").max(0), x)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    program = jax.jit(jax.shard_map(on_each_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))
    hlo = program.lower(jnp.ones(100)).compile().as_text()
    assert traffic(hlo, 8) == {"all-gather": Traffic(5, 5 * 3 * 400), "all-reduce": Traffic(5, 5 * 400)}


def test_a_gpu_target_gets_the_states_arithmetic_and_says_so(capsys, compilations):
    assert main(["llama3-8b", "--target=H100-8", "zero.stage=1", "--json"]) == 0
    result, weights = json.loads(capsys.readouterr().out), 8_030_261_248
    assert (result["parameters"], result["compiled"], result["fits"]) == (weights, False, True)
    assert result["bytes_per_device"] == pytest.approx((2 + 12 / 8 + 4) * weights, rel=1e-4)
    assert main(["llama3-70b", "--target=h100-8", "zero.stage=2"]) == 0
    said = capsys.readouterr().out
    assert all(part in said for part in ("only the state's arithmetic", "does not fit, by 183.", "zero.stage=3"))
    assert not compilations


@pytest.mark.parametrize(("target", "message"), [("v6e-12", "the sizes of v6e are 1, 4, 8"), ("v9", "unknown target")])
def test_a_bad_target_is_refused(capsys, target, message):
    assert (main([f"--target={target}"]), message in capsys.readouterr().err) == (1, True)


def own_model(target, size, stage):
    def loss_fn(model, batch, key):
        return jnp.mean(jnp.tanh(batch @ model["w"]) ** 2)

    config, batch = ["optimizer.name=adamw", f"zero.stage={stage}"], jax.ShapeDtypeStruct((32, size), jnp.bfloat16)
    return plan(lambda: {"w": jnp.zeros((size, size))}, loss_fn, config, batch=batch, target=target)


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("target", ["v4-8", "v5e-4", "v5p-8", "v6e-4"])
def test_a_users_model_is_compiled_for_each_kind_of_tpu(target):
    result = own_model(target, 1024, 3)
    assert (result.fits, result.compiled, result.mesh["data"]) == (True, True, 4)
    assert (result.bytes_by_kind["weights"], result.bytes_by_kind["optimizer"]) == (
        2**20,
        pytest.approx(2**21, rel=1e-4),
    )
    assert sum(result.bytes_by_kind.values()) == result.bytes_per_device
    assert result.collectives


@pytest.mark.tpu_compiler
def test_what_does_not_fit_says_by_how_much_and_what_to_change():
    result = own_model("v5e-4", 2**16, 0)
    assert not result.fits
    assert result.bytes_per_device >= 12 * 2**32
    assert result.advice[0].startswith("zero.stage=3")
