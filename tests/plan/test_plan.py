import json

import jax
import jax.numpy as jnp
import pytest

from zerojax.plan import gpu_compiler, plan
from zerojax.plan.__main__ import main


def test_without_the_gpu_compiler_a_plan_is_the_states_arithmetic_and_says_so(no_gpu_compiler, capsys, compilations):
    assert main(["llama3-8b", "--target=H100-8", "zero.stage=1", "--json"]) == 0
    result, weights = json.loads(capsys.readouterr().out), 8_030_261_248
    assert (result["parameters"], result["compiled"], result["fits"]) == (weights, False, True)
    assert result["bytes_per_device"] == pytest.approx((2 + 12 / 8 + 4) * weights, rel=1e-4)
    assert main(["llama3-70b", "--target=h100-8", "zero.stage=2"]) == 0
    said = capsys.readouterr().out
    assert all(part in said for part in ("only the state's arithmetic", "does not fit, by 203.", "zero.stage=3"))
    assert 'run pip install "jax[cuda13]==0.12.' in said
    assert not compilations


@pytest.mark.parametrize(
    ("version", "cudnn", "is_enough"),
    [
        ("0.12.1", "9.19.0.56", True),
        ("0.12.0", "9.19.0.56", False),
        ("0.11.2", "9.19.0.56", False),
        ("0.12.1", "9.29.0.1", False),
    ],
)
def test_versions_that_cannot_compile_cudnns_attention_get_the_command_for_ones_that_can(
    monkeypatch, version, cudnn, is_enough
):
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setattr(jax, "__version_info__", tuple(map(int, version.split("."))))
    monkeypatch.setattr(gpu_compiler, "_version", lambda package: cudnn)
    monkeypatch.setattr(gpu_compiler, "_missing_driver", list)
    missing = gpu_compiler.missing_for_cudnn()
    assert len(missing) == (0 if is_enough else 1)
    for line in missing:
        assert f"has JAX {version} and cuDNN {cudnn}" in line
        assert line.endswith('pip install "jax[cuda13]==0.12.1" nvidia-cudnn-cu13==9.19.0.56')


def test_a_gpus_capacity_is_the_share_that_jax_takes(no_gpu_compiler, monkeypatch, capsys):
    state = 16 * 30_000**2  # 13.4 GiB of a T4's 14.7
    result = own_model("t4-1", 30_000, 3)
    assert (result.bytes_per_device, result.fits) == (pytest.approx(state), False)
    assert "with XLA_CLIENT_MEM_FRACTION=0.92 it would reserve enough" in str(result)
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.92")
    assert own_model("t4-1", 30_000, 3).fits
    for share in ("most", "95"):
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", share)
        assert (main(["--target=t4"]), "should be a number" in capsys.readouterr().err) == (1, True)


def test_offload_beyond_jaxs_limit_on_pinned_memory_is_pointed_out(no_gpu_compiler, capsys):
    assert (
        main(
            [
                "llama3-8b",
                "--target=h100",
                "model.remat=full",
                "zero.offload_optimizer=true",
                "zero.offload_params=true",
            ]
        )
        == 0
    )
    assert "pins 89.75 GiB, and JAX stops at 64 GiB" in capsys.readouterr().out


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
