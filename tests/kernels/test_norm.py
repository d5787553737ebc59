import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tests.common import collectives, normal
from zerojax import ConfigError, clip_by_global_norm, global_norm
from zerojax.kernels import norm_backends, norm_gpu, powers
from zerojax.kernels.selection import KernelSelection

ORDERS = [1, 2, 3.5, math.inf]


def exact(tree, p=2):
    return np.linalg.norm(np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)]), p)


def mixed_tree(axis_type=AxisType.Auto):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"), axis_types=(axis_type,) * 2)
    specs = {"rows": ("b",), "both": ("a", "b"), "joint": (None, ("a", "b")), "whole": ()}
    tree = normal(0, **dict.fromkeys(specs, (24, 136)))
    placed = {
        name: jax.device_put(tree[name], NamedSharding(mesh, PartitionSpec(*spec))) for name, spec in specs.items()
    }
    return placed | {"loose": jnp.arange(3.0)}


@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("p", ORDERS)
def test_awkward_sizes_and_dtypes_give_float64s_value(backend, p):
    tree = normal(0, **{f"x{size}": size for size in (0, 1, 127, 129, 1025, 50000)}, scalar=(), empty=(16, 0))
    tree |= {
        "narrow": jnp.full((3, 700), 3.0, jnp.bfloat16),
        "half": jnp.full(9, 300, jnp.float16),
        "int": np.arange(4),
    }
    norm = global_norm(tree, ord=p, backend=backend)
    assert norm.dtype == jnp.float32
    np.testing.assert_allclose(norm, exact(tree, p), rtol=2e-6)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("backend", "p"), [("auto", 2), ("pallas", 2), ("pallas", math.inf)])
def test_replicas_count_once_and_nothing_is_gathered(backend, p, axis_type):
    tree = mixed_tree(axis_type)
    jitted = jax.jit(lambda tree: global_norm(tree, ord=p, backend=backend)).lower(tree).compile()
    np.testing.assert_allclose([global_norm(tree, ord=p, backend=backend), jitted(tree)], exact(tree, p), rtol=2e-6)
    if backend == "auto" or axis_type == AxisType.Explicit:  # otherwise the kernel has to guess the shardings
        assert {kind for kind, _ in collectives(jitted.as_text())} == {"all-reduce"}


@pytest.mark.parametrize("backend", ["auto", "pallas"])
@pytest.mark.parametrize("p", [2, 3.5, math.inf])
def test_a_nan_on_one_device_propagates(backend, p):
    tree = {"x": mixed_tree()["both"]}
    spoiled = np.array(tree["x"])
    spoiled[13, 40] = np.nan
    assert np.isnan(global_norm({"x": jax.device_put(spoiled, tree["x"].sharding)}, ord=p, backend=backend))


def test_a_high_order_does_not_overflow():
    x = np.float32([3e10, -4e10, 1e-3])
    np.testing.assert_allclose(global_norm(x, ord=16), exact(x, 16), rtol=1e-6)
    assert global_norm({}) == 0 == global_norm([np.zeros(3)], ord=3)


def test_the_norm_has_a_gradient():
    tree = mixed_tree(AxisType.Explicit)
    del tree["loose"]
    grads = jax.jit(jax.grad(lambda tree: global_norm(tree, backend="pallas")))(tree)
    np.testing.assert_allclose(grads["both"], np.asarray(tree["both"]) / exact(tree), rtol=1e-5)


@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_clipping_agrees_with_optax(max_norm):
    grads = normal(0, a=(5, 7), b=3)
    ours, theirs = (
        f(max_norm).update(grads, optax.EmptyState())[0] for f in (clip_by_global_norm, optax.clip_by_global_norm)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ord": 0.5}, "from 1 up"),
        ({"backend": "cuda"}, "use one of auto"),
        ({"backend": "triton"}, "triton norm backend needs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        global_norm([np.ones(3)], **options)


def test_auto_leaves_out_a_gpu_kernel_that_fails(monkeypatch):
    monkeypatch.setattr(norm_backends, "compute_capability", lambda mesh: 9.0)
    monkeypatch.setattr(norm_backends, "_mosaic_capability", [])
    monkeypatch.setattr(norm_gpu, "total", lambda x, p: powers.total(x[::2], p))
    monkeypatch.setitem(sys.modules, "zerojax.kernels.norm_triton", None)
    with KernelSelection().in_force(), pytest.warns(UserWarning, match="Mosaic norm is turned off.* off by 50"):
        assert global_norm(np.ones((256, 256), np.float32)) == 256


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_the_pallas_backend_lowers_to_mosaic_gpu_for_cuda(p):
    tree = [jax.ShapeDtypeStruct((1000, 1001), dtype) for dtype in (jnp.float32, jnp.bfloat16)]
    mesh = jax.sharding.AbstractMesh((1,), ("data",), abstract_device=jax.sharding.AbstractDevice("H100", None, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(lambda tree: global_norm(tree, ord=p, backend="pallas")).trace(tree)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2


@pytest.mark.tpu_compiler
@pytest.mark.parametrize("p", [2, 3.5, math.inf])
def test_the_tpu_kernel_compiles_on_sharded_input_and_copies_nothing(tpus, p):
    mesh = Mesh(np.array(tpus), ("data",))
    tree = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))
        for shape, dtype, spec in [
            ((8192, 4096), jnp.float32, ("data",)),
            ((4, 1024, 14336), jnp.bfloat16, (None, None, "data")),
            ((7, 13), jnp.float32, ()),
            ((1025,), jnp.float32, ()),
        ]
    ]
    compiled = jax.jit(lambda tree: global_norm(tree, ord=p, backend="pallas")).lower(tree).compile()
    assert "tpu_custom_call" in compiled.as_text()
    assert {kind for kind, _ in collectives(compiled.as_text())} == {"all-reduce"}
    assert p == 3.5 or compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "pallas", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize("p", ORDERS)
def test_each_backend_gives_float64s_value_on_a_gpu(backend, p):
    tree = normal(0, a=(3001, 4099), b=127, c=(16, 0)) | {"d": jnp.full((513, 1024), 0.5, jnp.bfloat16)}
    np.testing.assert_allclose(global_norm(tree, ord=p, backend=backend), exact(tree, p), rtol=1e-5)
    tree["a"][17, 5] = np.nan
    assert np.isnan(global_norm(tree, ord=p, backend=backend))
