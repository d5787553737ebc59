import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from tests import reference
from tests.common import ONES, normal
from zerojax import ConfigError, make_optimizer
from zerojax.kernels import symmetric
from zerojax.kernels.gpus import own_compute_capability
from zerojax.kernels.symmetric_gpu import in_tiles
from zerojax.optim.newton_schulz import orthogonalize
from zerojax.plan import gpu_compiler, plan

PALLAS = "optimizer.muon.backend=pallas"
interpreted = functools.partial(in_tiles, interpret=InterpretGPUParams(detect_races=True))
needs_the_interpreter = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter lacks wgmma")


def check_product(function, shape, dtype):
    """X and XD, with a diagonal D of powers of two, are different factors whose product is exactly symmetric."""
    left = normal(0, x=shape)["x"].astype(dtype)
    right = left * np.resize([1, -2, 4], shape[-1]).astype(dtype)
    result = function(left, right)
    assert result.dtype == jnp.float32
    expected = left.astype(np.float64) @ right.astype(np.float64).mT
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


def planned(target, *config):
    def build():
        return {"square": jnp.zeros((256, 256)), "wide": jnp.zeros((200, 1000))}

    def loss_fn(model, batch, key):
        return sum(jnp.sum(weight**2) for weight in model.values()) * batch.mean()

    return plan(build, loss_fn, ["optimizer.norm_backend=xla", *config], batch=ONES, target=target)


@pytest.mark.parametrize("shape", [(2, 32, 9), (37, 5), (3, 17, 20)])
def test_blocks_of_any_size_give_float64s_product(monkeypatch, shape):
    monkeypatch.setattr(symmetric, "_SMALLEST_BLOCK", {"cpu": 8})
    check_product(jax.jit(lambda *factors: symmetric.in_blocks(*factors)), shape, np.float32)


def test_blocks_take_five_eighths_of_the_operations():
    x = jax.ShapeDtypeStruct((512, 64), np.float32)
    assert jax.jit(symmetric.in_blocks).lower(x, x).cost_analysis()["flops"] == 5 / 8 * 2 * 512 * 512 * 64


@needs_the_interpreter
@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "dtype"), [((2, 200, 300), np.float16), ((384, 64), jnp.bfloat16)])
def test_the_kernel_gives_float64s_product_in_the_interpreter(capsys, shape, dtype):
    check_product(interpreted, shape, dtype)
    assert "RACE" not in capsys.readouterr().out


@needs_the_interpreter
@pytest.mark.slow
def test_the_iteration_through_the_interpreted_kernel_stays_near_float64():
    grad = normal(0, x=(130, 256))["x"]
    x = (grad / np.linalg.norm(grad)).astype(np.float16)
    result = jax.jit(lambda x: orthogonalize(x, "polar_express", 256 / 130, symmetric=interpreted))(x)
    expected = reference.orthogonalize(grad)
    assert np.linalg.norm(result - expected) < 0.02 * np.linalg.norm(expected)


def test_the_kernel_lowers_to_mosaic_gpu_for_cuda():
    x = jax.ShapeDtypeStruct((2, 256, 512), np.float16)
    assert in_tiles.trace(x, x).lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 1


def test_the_kernel_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr(gpu_compiler, "missing_pieces", lambda: ["the compiler"])
    with pytest.raises(ConfigError, match=r"backend 'pallas' needs NVIDIA's Hopper GPUs.* are CPUs; use 'xla'"):
        make_optimizer(normal(0, w=(4, 4)), PALLAS)
    with pytest.raises(ConfigError, match=r"optimizer\.muon\.dtype is float32"):
        planned("h100-2", PALLAS, "optimizer.muon.dtype=float32")


@pytest.mark.gpu_compiler
def test_the_kernel_compiles_for_h100s_and_only_when_it_is_asked_for():
    # The Gram form has five symmetric products. Two devices share the square matrix, which leaves them only XXᵀ.
    assert len(re.findall('custom_call_target="mosaic_gpu', planned("h100-2", PALLAS).hlo)) == 5 + 1
    assert "mosaic_gpu" not in planned("h100-2").hlo
    with pytest.raises(ConfigError, match=r"compute capability 10\.0"):
        planned("b200-2", PALLAS)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), [((3, 1000, 3001), np.float16), ((2048, 2048), jnp.bfloat16)])
def test_the_symmetric_kernel_gives_float64s_product_on_a_gpu(shape, dtype):
    if own_compute_capability() != 9.0:
        pytest.skip("needs a Hopper GPU")
    check_product(in_tiles, shape, dtype)
