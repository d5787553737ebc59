"""Every branch of the grouped products and of the dispatch around them, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zerojax import ConfigError
from zerojax.kernels import grouped
from zerojax.kernels.dispatch import run_experts
from zerojax.kernels.gpus import compute_capability
from zerojax.kernels.grouped import choose_kernel, grouped_product
from zerojax.kernels.grouped_float8 import float8_product
from zerojax.plan import gpu_compiler
from zerojax.plan.cards import CARDS
from zerojax.runtime.compat import as_if_local

# The kernels step through 64 or 128 rows. In order: an empty group, one step exactly, a group that starts with a
# step, one inside a step, an empty one, one across two steps, one with both edges around more whole steps than are
# in flight at once, one row, and an empty group.
AWKWARD = [0, 64, 10, 20, 0, 97, 384, 1, 0]


@pytest.fixture
def interpreter(monkeypatch, capsys):
    """Memory that was never written reads as NaN there, and a read out of bounds raises."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter lacks wgmma")
    monkeypatch.setattr(
        plgpu, "kernel", functools.partial(plgpu.kernel, interpret=InterpretGPUParams(detect_races=True))
    )
    yield
    assert "RACE" not in capsys.readouterr().out


def with_gradients(kernel, rows, matrices, d_result, sizes, product=grouped_product):
    result, pull_back = jax.vjp(lambda *inputs: product(kernel, *inputs, sizes), rows, matrices)
    return result, *pull_back(d_result)


def in_float64(rows, matrices, d_result, sizes):
    rows, d_result = (np.split(np.float64(array), np.cumsum(sizes)[:-1]) for array in (rows, d_result))
    return (
        np.concatenate([part @ matrix for part, matrix in zip(rows, np.float64(matrices), strict=True)]),
        np.concatenate([part @ matrix.T for part, matrix in zip(d_result, np.float64(matrices), strict=True)]),
        np.stack([part.T @ d_part for part, d_part in zip(rows, d_result, strict=True)]),
    )


def inputs_for(sizes, inner, outer, dtype, seed=0):
    random = np.random.default_rng(seed)
    shapes = (sum(sizes), inner), (len(sizes), inner, outer), (sum(sizes), outer)
    return *(random.normal(size=shape).astype(dtype) for shape in shapes), np.int32(sizes)


def assert_rounded_from(actual, expected, dtype):
    """The sums are in float32, so a result in 16 bits is rounded once."""
    tolerance = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}[jnp.dtype(dtype).name]
    assert actual.dtype == dtype
    np.testing.assert_allclose(np.float32(actual), expected, atol=tolerance, rtol=tolerance)


def check_products(function, inputs):
    for actual, expected in zip(function(*inputs), in_float64(*inputs), strict=True):
        assert_rounded_from(actual, expected, inputs[0].dtype)


def check_random_groups(kernel, shapes, dtype):
    function = jax.jit(functools.partial(with_gradients, kernel))
    for seed, (count, groups, inner, outer) in enumerate(shapes * 20):
        random = np.random.default_rng(seed)
        sizes = random.multinomial(count, random.dirichlet(np.full(groups, 0.3)))
        check_products(function, inputs_for(sizes, inner, outer, dtype, seed))


@pytest.mark.parametrize(
    ("name", "dtype", "is_per_device", "platform", "capability", "expected"),
    [
        ("auto", "bfloat16", True, "gpu", 9.0, "mosaic"),
        ("mosaic", "float16", True, "gpu", 9.0, "mosaic"),
        ("mosaic", "bfloat16", False, "gpu", 9.0, "loop"),
        ("auto", "float32", True, "gpu", 9.0, "loop"),
        ("auto", "bfloat16", True, "gpu", 8.0, "loop"),
        ("auto", "bfloat16", True, "gpu", 10.0, "loop"),
        ("auto", "bfloat16", True, "cpu", 0.0, "loop"),
        ("auto", "bfloat16", True, "tpu", 0.0, "ragged_dot"),
        ("ragged_dot", "bfloat16", True, "gpu", 9.0, "ragged_dot"),
        ("loop", "bfloat16", True, "tpu", 0.0, "loop"),
    ],
)
def test_the_kernel_suits_the_device(monkeypatch, name, dtype, is_per_device, platform, capability, expected):
    monkeypatch.setattr(grouped, "compute_capability", lambda: capability)
    monkeypatch.setattr(grouped, "kernel_platform", lambda: platform)
    assert choose_kernel(name, dtype, is_per_device=is_per_device) == expected


@pytest.mark.parametrize(("dtype", "capability"), [("float32", 9.0), ("bfloat16", 8.0)])
def test_mosaic_is_refused_where_it_cannot_run(monkeypatch, dtype, capability):
    monkeypatch.setattr(grouped, "compute_capability", lambda: capability)
    with pytest.raises(ConfigError, match="mosaic needs Hopper GPUs"):
        choose_kernel("mosaic", dtype, is_per_device=True)


@pytest.mark.parametrize("kernel", ["loop", "ragged_dot"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_products_and_their_gradients_agree_with_numpy(kernel, dtype):
    fewer_rows_than_groups = [(3, 7, 3, 4)] if dtype == np.float32 else []
    check_random_groups(kernel, [(37, 5, 3, 4), *fewer_rows_than_groups], dtype)


def test_stages_in_lock_step_each_have_their_own_groups():
    stages = [inputs_for(sizes, 3, 4, np.float32, seed) for seed, sizes in enumerate([[2, 0, 3], [0, 4, 1]])]
    results = jax.jit(jax.vmap(functools.partial(with_gradients, "loop")))(*map(np.stack, zip(*stages, strict=True)))
    for stage, inputs in enumerate(stages):
        for actual, expected in zip(results, in_float64(*inputs), strict=True):
            assert_rounded_from(np.asarray(actual)[stage], expected, np.float32)


@pytest.mark.slow
def test_mosaic_products_and_their_gradients_agree_with_numpy_in_the_interpreter(interpreter):
    """Every dim is padded. 520 gives more steps than are in flight at once, and more tiles than fit in one band."""
    inputs = inputs_for([0, 70, 20, 50], 520, 8, jnp.bfloat16)
    check_products(jax.jit(functools.partial(with_gradients, "mosaic")), inputs)


def check_float8(kernel, sizes, inner, outer, dtype):
    """Float8 holds these values exactly, each at its own scale, so only the results are rounded."""
    *arrays, sizes = inputs_for(sizes, inner, outer, np.float32)
    rows, matrices, d_result = (np.float32(x.astype(jnp.float8_e5m2)) * (np.abs(x) > 0.1) for x in arrays)
    matrices *= 2.0 ** -np.arange(len(sizes))[:, None, None]
    inputs = *(x.astype(dtype) for x in (rows, matrices, d_result)), sizes
    check_products(jax.jit(functools.partial(with_gradients, kernel, product=float8_product)), inputs)


@pytest.mark.parametrize(("kernel", "dtype"), [("loop", jnp.bfloat16), ("ragged_dot", np.float32)])
def test_float8_products_and_their_gradients_agree_with_numpy(kernel, dtype):
    check_float8(kernel, AWKWARD, 64, 72, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "sizes", "inner"), [(jnp.bfloat16, [0, 128, 20, 0, 236, 0], 8), (np.float16, [9, 70], 520)]
)
def test_the_float8_mosaic_kernel_agrees_with_numpy_in_the_interpreter(interpreter, dtype, sizes, inner):
    check_float8("mosaic", sizes, inner, 136, dtype)


def test_a_matrixs_gradient_takes_all_of_its_own_rows_and_no_others_in_the_interpreter(interpreter):
    """Only the rows are padded. An overflow in one group must not reach its neighbours, as 0 times infinity would."""
    rows, matrices, d_result, sizes = inputs_for(AWKWARD, 128, 256, np.float16)
    expected = in_float64(rows, matrices, d_result, sizes)[2]
    rows[-1], d_result[-1] = np.inf, np.inf
    actual = np.asarray(jax.jit(grouped._mosaic_outer)(rows, d_result, sizes))
    assert np.isposinf(actual[-2]).all()
    assert_rounded_from(np.delete(actual, -2, 0), np.delete(expected, -2, 0), np.float16)


@pytest.mark.slow
def test_mosaic_products_and_their_gradients_lower_for_cuda():
    traced = jax.jit(functools.partial(with_gradients, "mosaic")).trace(*inputs_for([100, 28], 128, 256, np.float16))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("product", [grouped_product, float8_product])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_mosaic_products_and_their_gradients_compile_for_an_h100(dtype, product):
    (device,) = gpu_compiler.devices(CARDS["h100"], 1)
    sharding = NamedSharding(Mesh([device], "data"), PartitionSpec())
    shapes = [
        jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        for array in inputs_for(AWKWARD, 200, 640, dtype)
    ]
    with as_if_local(device):
        program = jax.jit(functools.partial(with_gradients, "mosaic", product=product)).lower(*shapes).compile()
    assert program.as_text().count('custom_call_target="mosaic_gpu') == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_mosaic_products_and_their_gradients_agree_with_numpy_on_a_gpu(dtype):
    if int(compute_capability()) != 9:
        pytest.skip("needs a Hopper GPU")
    check_random_groups("mosaic", [(700, 5, 200, 130), (3, 7, 8, 128)], dtype)
    check_products(jax.jit(functools.partial(with_gradients, "mosaic")), inputs_for(AWKWARD, 512, 640, dtype))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("tokens", "held", "parts", "rows"),
    [
        pytest.param(3, 4, 1, 6, id="one round, with all the experts"),
        pytest.param(3, 1, 2, 3, id="one round, with fewer experts than a token chooses"),
        pytest.param(103, 2, 2, 206, id="one round, since 129 rows round up to more than all"),
        pytest.param(4, 2, 4, 3, id="rounds"),
        pytest.param(129, 2, 2, 256, id="rounds, of 162 rows rounded up"),
    ],
)
def test_the_dispatch_and_its_gradients_agree_with_numpy(tokens, held, parts, rows):
    def experts(matrices, inputs, factors, sizes):
        assert len(inputs) == rows
        return grouped_product("loop", inputs, matrices, sizes) * factors

    @jax.jit
    def ours(choices, d_result, *inputs):
        def layer(matrices, x, factors):
            return run_experts(experts, matrices, x, choices, factors, held=held, parts=parts)

        result, pull_back = jax.vjp(layer, *inputs)
        return result, *pull_back(d_result)

    random = np.random.default_rng(0)
    shapes = (tokens, 3), (held, 3, 3), (tokens, 3), (tokens, 2)
    inputs = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    d_result, matrices, x, factors = map(np.float64, inputs)
    # Where there are rounds, these take none, one and several. Other devices' experts lie on both sides of these.
    for candidates in ([-1, held], range(-1, held + 2), range(max(held, 2))):
        choices = np.stack([random.permutation(candidates)[:2] for _ in range(tokens)])
        is_chosen = choices[..., None] == np.arange(held)  # [tokens, active, held]
        expected = (
            np.einsum("tae,ta,tk,ekn->tn", is_chosen, factors, x, matrices),
            np.einsum("tae,ta,tk,tn->ekn", is_chosen, factors, x, d_result),
            np.einsum("tae,ta,ekn,tn->tk", is_chosen, factors, matrices, d_result),
            np.einsum("tae,tk,ekn,tn->ta", is_chosen, x, matrices, d_result),
        )
        for actual, wanted in zip(ours(choices, *inputs), expected, strict=True):
            assert_rounded_from(actual, wanted, np.float32)
