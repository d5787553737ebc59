"""The symmetric product against NumPy, with the blocks that each shape selects.

| through | choice | branches |
|---|---|---|
| XLA | halvings | none; one from 256 rows on CPUs and 2048 on GPUs; two from 511 and 4095; none on TPUs |
| XLA | rows | even or padded, in each halving |
| Pallas | tiles | one or several; whole or padded |
| Pallas | steps | fewer than the pipeline's stages, as many, or more; whole or padded |

The Pallas kernel has no derivative, since only the optimizer calls it.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tests import reference
from tests.common import ONES, muon_on, normal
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


def count_halvings(shape):
    """Each adds one product to the program."""
    x = jax.ShapeDtypeStruct(shape, np.float32)
    return str(jax.make_jaxpr(symmetric.in_blocks)(x, x)).count("dot_general") - 1


def planned(target, *config):
    def build():
        return {"square": jnp.zeros((256, 256)), "wide": jnp.zeros((200, 1000))}

    def loss_fn(model, batch, key):
        return sum(jnp.sum(weight**2) for weight in model.values()) * batch.mean()

    return plan(build, loss_fn, [muon_on("*"), "optimizer.norm_backend=xla", *config], batch=ONES, target=target)


@pytest.mark.parametrize(
    ("shape", "dtype", "halvings"),
    [
        pytest.param((255, 5), np.float32, 0, id="none"),
        pytest.param((256, 5), jnp.bfloat16, 1, id="one"),
        pytest.param((2, 257, 5), np.float16, 1, id="one, padded"),
        pytest.param((511, 5), np.float32, 2, id="two, the first padded", marks=pytest.mark.slow),
        pytest.param((2, 513, 5), np.float32, 2, id="two, both padded"),
    ],
)
def test_each_number_of_halvings_gives_float64s_product_and_gradient(shape, dtype, halvings):
    assert count_halvings(shape) == halvings
    check_product(jax.jit(symmetric.in_blocks), shape, dtype)
    # Only the triangle above the diagonal is computed, so only a change that keeps the symmetry has a derivative.
    x, d_result = (array.astype(dtype) for array in normal(1, x=shape, d_result=(*shape[:-1], shape[-2])).values())
    grad = jax.jit(jax.grad(lambda x: jnp.sum(symmetric.in_blocks(x, x) * d_result)))(x)
    x, d_result = x.astype(np.float64), d_result.astype(np.float64)
    expected, tolerance = (d_result + d_result.mT) @ x, max(2 * float(jnp.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(np.asarray(grad, np.float64), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("platform", "halvings"),
    [("cpu", {510: 1, 8192: 2}), ("gpu", {2047: 0, 2048: 1, 4094: 1, 4095: 2, 8192: 2}), ("tpu", {8192: 0})],
)
def test_each_platform_halves_only_blocks_that_stay_large_enough(platform, halvings):
    device = AbstractDevice(platform, None, platform)
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("data",), (AxisType.Auto,), abstract_device=device)):
        assert {size: count_halvings((size, 5)) for size in halvings} == halvings


def test_blocks_take_five_eighths_of_the_operations():
    x = jax.ShapeDtypeStruct((512, 64), np.float32)
    assert jax.jit(symmetric.in_blocks).lower(x, x).cost_analysis()["flops"] == 5 / 8 * 2 * 512 * 512 * 64


@needs_the_interpreter
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((2, 200, 300), np.float16, id="padded tiles and more steps than stages"),
        pytest.param((384, 64), jnp.bfloat16, id="whole tiles and one step"),
        pytest.param((128, 192), jnp.bfloat16, id="one tile and a step for each stage"),
        pytest.param((2, 1, 5, 65), np.float16, id="part of a tile and two steps"),
    ],
)
def test_the_kernel_gives_float64s_product_in_the_interpreter(capsys, shape, dtype):
    check_product(interpreted, shape, dtype)
    assert "RACE" not in capsys.readouterr().out
    x = jax.ShapeDtypeStruct(shape, dtype)
    assert "@mosaic_gpu" in in_tiles.trace(x, x).lower(lowering_platforms=("cuda",)).as_text()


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
