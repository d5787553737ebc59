"""`zerojax.attention` against NumPy, on meshes with a context axis and outside any."""

import collections
import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zerojax
from tests.common import collectives, normal
from tests.kernels import cudnn_model
from tests.kernels.reference import attention_in_float64
from zerojax.config.schema import MeshConfig
from zerojax.kernels import attention_gpu, attention_kernels
from zerojax.kernels.selection import KernelSelection
from zerojax.sharding.axes import CONTEXT
from zerojax.sharding.mesh import make_mesh

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Case(NamedTuple):
    context: int
    heads: int
    kv_heads: int
    length: int
    tensor: int = 1
    ids: str | None = None
    window: int | None = None
    causal: bool = True
    start: int | None = None
    key_length: int | None = None


def mesh_for(case):
    return make_mesh(MeshConfig(context=case.context, tensor=case.tensor), jax.devices()[: case.context * case.tensor])


def check(case, tolerance=1e-5):
    """Compares the outputs and the gradients with NumPy's, and returns the compiled program's text."""
    key_length, start, random = case.key_length or case.length, case.start or 0, np.random.default_rng(0)
    wide, narrow = (2, case.length, case.heads, 8), (2, key_length, case.kv_heads, 8)
    q, k, v, cotangent = normal(0, q=wide, k=narrow, v=narrow, cotangent=wide).values()
    ids = np.cumsum(random.random((2, key_length)) < 3 / key_length * bool(case.ids), axis=1)
    ids = ids % 2 if case.ids == "unsorted" else ids
    back = start + np.arange(case.length)[:, None] - np.arange(key_length)
    visible = ids[:, start : start + case.length, None] == ids[:, None] if case.ids else np.ones((2, 1, 1), bool)
    visible = visible & ((back >= 0) | (not case.causal)) & (abs(back) < (case.window or np.inf))

    def ours(q, k, v, segments, start):
        options = {"segments": segments, "window": case.window, "causal": case.causal, "start": start}
        outputs, pull_back = jax.vjp(functools.partial(zerojax.attention, **options), q, k, v)
        return outputs, pull_back(cotangent)

    arguments = q, k, v, ids if case.ids else None, case.start
    with jax.set_mesh(mesh_for(case)):
        compiled = jax.jit(ours).lower(*arguments).compile()
        actual = jax.device_get(compiled(*arguments))
    chex.assert_trees_all_close(actual, attention_in_float64(q, k, v, visible, cotangent), atol=tolerance)
    return compiled.as_text()


def use_kernel(monkeypatch, kernel, **options):
    monkeypatch.setattr(attention_kernels, "attend", functools.partial(kernel, **options))


@pytest.mark.parametrize(
    "case",
    [
        Case(4, 4, 2, 16, ids="sorted", window=5),  # more shards than key heads
        Case(8, 2, 1, 40, ids="unsorted"),  # and than query heads, with pieces that need padding
        slow(Case(2, 6, 3, 8, tensor=2, start=8, key_length=24)),  # heads that do not divide, in a chunk
        Case(4, 2, 2, 8, causal=False, key_length=7),  # cross-attention
        slow(Case(3, 1, 1, 12, tensor=2, ids="sorted", window=4, causal=False)),
    ],
    ids=str,
)
def test_the_plain_path_gives_numpys_values_and_gradients_without_a_permute(case):
    kinds = {kind for kind, _ in collectives(check(case))}
    assert "collective-permute" not in kinds


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [Case(2, 1, 1, 32, ids="sorted", window=7), Case(2, 1, 1, 16, window=3, causal=False)], ids=str
)
def test_cudnn_gives_numpys_values_and_gradients(monkeypatch, case):
    work = cudnn_model.install(monkeypatch)
    use_kernel(monkeypatch, attention_gpu.attend, documents="offsets")
    check(case)
    assert work["pairs"]


@pytest.mark.slow
def test_splash_interpreted_gives_numpys_values_and_gradients():
    with (kernels := KernelSelection("interpret")).in_force():
        check(Case(2, 1, 1, 768, ids="sorted", window=200))
    assert kernels.describe()[0].startswith("kernels: splash attention")


@pytest.mark.parametrize(
    ("heads", "documents", "window", "most"),
    [(8, [100, 700], 50, 1), (2, [], None, 1), slow(1, [], 128, 1.07), slow(2, [512, 600, 620, 900], None, 1.03)],
)
def test_the_shards_score_equally_many_pairs(monkeypatch, heads, documents, window, most):
    """With consecutive positions, the last of eight shards would score 1.9 times the mean for one document."""
    pairs = collections.Counter()

    def counting(queries, keys, values, mask):
        count = mask.mask(queries.shape[1], keys.shape[1]).sum() * queries.shape[2]
        jax.debug.callback(lambda shard, n: pairs.update({int(shard): int(n)}), jax.lax.axis_index(CONTEXT), count)
        return queries

    use_kernel(monkeypatch, counting)
    x, ids = np.zeros((1, 1024, heads, 1), np.float32), np.searchsorted(documents, np.arange(1024), "right")[None]
    with jax.set_mesh(mesh_for(Case(8, heads, heads, 1024))):
        jax.jit(lambda x: zerojax.attention(x, x, x, segments=ids, window=window))(x).block_until_ready()
    jax.effects_barrier()
    back = np.arange(1024)[:, None] - np.arange(1024)
    assert pairs.total() == heads * np.sum((ids == ids.T) & (back >= 0) & (back < (window or 1024)))
    assert max(pairs.values()) <= most * pairs.total() / 8


@pytest.mark.slow
def test_it_can_be_vmapped_as_stages_in_lock_step_need():
    q, k, v, cotangent = normal(0, **dict.fromkeys(["q", "k", "v", "cotangent"], (3, 1, 16, 2, 8))).values()

    def ours(q, k, v, cotangent):
        outputs, pull_back = jax.vjp(zerojax.attention, q, k, v)
        return outputs, pull_back(cotangent)

    with jax.set_mesh(mesh_for(Case(4, 2, 2, 16))):
        actual = jax.device_get(jax.jit(jax.vmap(ours))(q, k, v, cotangent))
    expected = attention_in_float64(q[:, 0], k[:, 0], v[:, 0], np.tri(16, dtype=bool)[None], cotangent[:, 0])
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[:, 0], actual), expected, atol=1e-5)


def test_outside_a_mesh_it_takes_numpy_arrays_and_computes_in_the_dtype_of_the_values():
    q, k, v = normal(0, q=(1, 6, 2, 4), k=(1, 6, 1, 4), v=(1, 6, 1, 4)).values()
    actual = jax.jit(zerojax.attention)(q, k, v.astype(jnp.bfloat16))
    assert actual.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(actual), jax.nn.dot_product_attention(q, k, v, is_causal=True), atol=0.03)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "message"),
    [
        ((2, 8, 16), (2, 8, 16), {}, r"\[rows, length, heads, head_width\]; got queries float32\[2, 8, 16\]"),
        ((2, 8, 4, 4), (2, 8, 4, 2), {}, "the head width of the queries"),
        ((2, 8, 4, 4), (2, 8, 3, 4), {}, "3 key heads do not divide its 4 query heads"),
        ((2, 8, 4, 4), (2, 12, 4, 4), {}, "8 queries and 12 keys; .* start, .* causal=False"),
        ((2, 8, 4, 4), (2, 12, 4, 4), {"start": 5}, "start should be an integer from 0 to 4"),
        ((2, 8, 4, 4), (2, 8, 4, 4), {"window": 0}, "window should be a positive"),
        ((2, 8, 4, 4), (2, 8, 4, 4), {"segments": np.zeros(8, int)}, r"integers \[2, 8\]"),
        ((2, 9, 4, 4), (2, 9, 4, 4), {}, "length 9 does not divide into mesh.context 4; try 8 or 12"),
        ((2, 6, 4, 4), (2, 24, 4, 4), {"start": 6}, "length 24 .* mesh.context 4 x sequence chunks 4; try 16 or 32"),
    ],
)
def test_arguments_that_do_not_fit_are_named(queries, keys, options, message):
    queries, keys = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (queries, keys))
    with jax.set_mesh(mesh_for(Case(4, 4, 4, 8))), pytest.raises(zerojax.ConfigError, match=message):
        jax.eval_shape(functools.partial(zerojax.attention, **options), queries, keys, keys)
