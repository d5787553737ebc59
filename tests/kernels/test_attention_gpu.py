"""The calls that attention makes of cuDNN: on a CPU against a model of the kernel, and on a GPU against the kernel."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as fused

import zerojax
from tests.common import SGD, make, normal
from tests.kernels import cudnn_model
from tests.kernels.reference import Problem
from zerojax.kernels import attention_gpu, attention_kernels, cudnn
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.gpus import compute_capability
from zerojax.models import Llama, language_model_loss

ROWS = 3
LENGTH = 160  # which can hold more documents than two calls take


class Case(NamedTuple):
    ids: str | None = None
    window: int | None = None
    chunk: int | None = None  # of four


def segment_ids(kind, length, random):
    rising = np.cumsum(random.random((ROWS, length)) < 4 / length, axis=1)
    rising[0] = 7  # a row that is one document
    return {
        "few": rising,
        "many": np.cumsum(random.random((ROWS, length)) < [[0.9], [0.1], [0.5]], axis=1),
        "each": np.tile(np.arange(length), (ROWS, 1)),
        "padded": np.where(np.arange(length) < length * 0.6, rising + 1, 0),
        "returning": rising % 2,
        "shuffled": random.integers(3, size=(ROWS, length)),
    }[kind].astype(np.int32)


def problem(case, length, head_width, seed=0):
    """Queries, keys, values and weights for the outputs; the mask; and the same mask spelled out by NumPy."""
    own, start = (length, 0) if case.chunk is None else (length // 4, case.chunk * length // 4)
    by_query, by_key = (ROWS, own, 4, head_width), (ROWS, length, 2, head_width)
    back = start + np.arange(own)[:, None] - np.arange(length)
    visible, segments = np.tile((back >= 0) & (back < (case.window or length)), (ROWS, 1, 1)), None
    if case.ids:
        ids = segment_ids(case.ids, length, np.random.default_rng(seed))
        segments = ids[:, start : start + own], ids
        visible &= segments[0][:, :, None] == ids[:, None]
    arrays = normal(seed, q=by_query, k=by_key, v=by_key, w=by_query).values()
    return list(arrays), AttentionMask(np.int32(start), segments, case.window), visible


def results(attend, arrays, mask):
    """The outputs and the three gradients, with the mask's arrays unknown to the compiler."""

    @jax.jit
    def run(q, k, v, weights, start, segments):
        outputs, pull_back = jax.vjp(lambda *xs: attend(*xs, AttentionMask(start, segments, mask.window)), q, k, v)
        return outputs, *pull_back(weights)

    return [np.float32(x) for x in run(*arrays, mask.start, mask.segments)]


def plain(arrays, mask, visible):
    with jax.default_matmul_precision("highest"):
        return results(lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, mask=visible[:, None]), arrays, mask)


@pytest.fixture
def work(monkeypatch):
    return cudnn_model.install(monkeypatch)


def random_case(seed):
    random = np.random.default_rng(seed)
    ids = [None, "few", "many", "each", "padded", "returning", "shuffled"][seed % 7]
    window, chunk = (
        int(random.integers(*bounds)) if random.random() < 0.6 else None for bounds in ((1, LENGTH + 10), (4,))
    )
    return Case(ids, window, chunk)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(21))
def test_any_mask_gives_the_values_and_gradients_of_the_plain_path(work, seed):
    arrays, mask, visible = problem(random_case(seed), LENGTH, 8, seed)
    ours = results(
        functools.partial(attention_gpu.attend, documents=["offsets", "mask", "offsets", "bands"][seed % 4]),
        arrays,
        mask,
    )
    for actual, expected in zip(ours, plain(arrays, mask, visible), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(
    "case", [Case("many"), Case("each"), Case("padded", 5), Case(None, 5), Case(None, None, 1), Case("few", None, 2)]
)
def test_only_the_visible_pairs_are_scored_and_no_mask_is_passed(work, case):
    arrays, mask, visible = problem(case, LENGTH, 8)
    results(functools.partial(attention_gpu.attend, documents="offsets"), arrays, mask)
    # A row whose chunk has no past scores one pair in vain.
    assert visible.sum() <= work["pairs"] <= visible.sum() + ROWS * (case.chunk is not None)
    assert work["calls with a bias"] == 0


@pytest.mark.parametrize(
    ("shape", "capability", "change", "documents", "heads_at_once"),
    [
        ((1, 8192, 32, 128), 9.0, None, "offsets", None),
        ((1, 8192, 32, 80), 10.0, None, "offsets", None),
        ((1, 8192, 32, 128), 8.0, None, "mask", None),
        ((1, 8192, 32, 128), 12.0, None, "mask", None),
        ((1, 8192, 32, 72), 9.0, None, "mask", None),
        ((1, 8192, 32, 128), 10.0, "deterministic", "mask", None),
        ((1, 8192, 32, 128), 9.0, (0, 12, 0), "mask", None),
        ((2, 32768, 32, 128), 8.0, None, "bands", None),
        ((1, 2**18, 32, 128), 9.0, None, "offsets", 16),
        ((1, 2**21, 32, 128), 9.0, None, "offsets", 2),
    ],
)
def test_documents_go_by_offsets_only_where_that_takes_little_memory(
    monkeypatch, shape, capability, change, documents, heads_at_once
):
    monkeypatch.setattr(jax, "__version_info__", change if isinstance(change, tuple) else (0, 12, 1))
    queries, keys = (jax.ShapeDtypeStruct((*shape[:2], heads, shape[3]), jnp.bfloat16) for heads in (32, 8))
    settings = attention_gpu.settings_for(queries, keys, capability, is_deterministic=change == "deterministic")
    assert settings == {"documents": documents, "heads_at_once": heads_at_once}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (Problem(16, ids="sorted", heads=4, kv_heads=2), {"documents": "offsets", "heads_at_once": 1}),
        (Problem(16, 32, start=16, heads=8, kv_heads=4), {"documents": "offsets", "heads_at_once": 4}),
        (Problem(1536, ids="sorted", heads=2), {"documents": "bands"}),  # of the longest kind
        (Problem(16, ids="sorted", causal=False, heads=2), {"documents": "offsets"}),
        (Problem(16, ids="sorted", causal=False, dtype="bfloat16"), {"documents": "mask"}),
        (Problem(16, 6, causal=False, dtype="float16"), {"documents": "mask"}),
    ],
    ids=str,
)
def test_each_setting_gives_numpys_values_and_gradients(work, case, settings):
    """The rows that need some of these settings have billions of scores, so the settings are passed."""
    case.check(functools.partial(attention_gpu.attend, **settings))
    assert work["pairs"]


def test_it_works_under_vmap(work):
    arrays, mask, visible = problem(Case("many", 9), 16, 8)

    def by_row(q, k, v, mask):
        def one(q, k, v, ids):
            return attention_gpu.attend(q, k, v, mask._replace(segments=(ids, ids)), documents="offsets")

        return jax.vmap(one)(*(x[:, None] for x in (q, k, v, mask.segments[0])))[:, 0]

    for actual, expected in zip(results(by_row, arrays, mask), plain(arrays, mask, visible), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX's own offsets are wrong for grouped heads")
def test_the_offsets_and_lengths_are_those_that_jax_would_pass():
    queries, keys = jnp.zeros((2, 8, 4, 8)), jnp.zeros((2, 8, 2, 8))
    documents = cudnn.Documents(jnp.array([0, 3, 8, 9, 12, 16, 16]), None)
    operands, _ = cudnn._arguments(queries, (keys, keys), cudnn.Pattern(causal=True, documents=documents))
    lengths, offsets = jnp.array([[3, 5, -1], [1, 3, 4]]), jnp.array([[0, 3, -1, -1], [0, 1, 4, -1]])
    expected = fused._fix_seqlen_offsets(lengths, lengths, offsets, offsets, queries, keys)
    assert [x.tolist() for x in operands[4:8]] == [x.tolist() for x in expected]


@pytest.mark.parametrize(
    ("case", "documents", "kinds"),
    [
        (Case(None, 64), "offsets", {"CAUSAL"}),
        (Case("few"), "mask", {"CAUSAL"}),
        (Case("few", 64), "offsets", {"PADDING_CAUSAL", "PADDING"}),
        (Case(None, None, 1), "offsets", {"CAUSAL", "PADDING"}),
    ],
)
def test_it_lowers_for_cuda_without_a_partitioning_rule_or_a_gradient_for_the_mask(case, documents, kinds):
    arrays, mask, _ = problem(case, 256, 64)
    gradient = jax.grad(lambda xs: attention_gpu.attend(*xs, mask, documents=documents).sum())
    traced = jax.jit(gradient).trace([x.astype(jnp.bfloat16) for x in arrays[:3]])
    text = traced.lower(lowering_platforms=("cuda",)).as_text().replace("\\22", '"')
    assert set(re.findall(r'"mask_type": "(\w+)"', text)) == kinds
    assert f'"sliding_window_length": {case.window or 0}' in text
    assert "CustomSPMDPartitioning" not in text  # whose address would change the compilation cache's key in each run
    assert {len(call.split("tensor<")) - 1 for call in re.findall(r"SoftmaxBackward.* -> (.*)", text)} == {4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [["layers.remat=none"], ["pipeline.stages=2", "pipeline.sequence_chunks=2", "batch.microbatches=2"]]
)
def test_the_llama_takes_the_step_of_the_plain_path_on_several_devices(work, monkeypatch, layout):
    model = {"architecture": "mistral", "sliding_window": 12, "layers": 2, "width": 32, "heads": 2, "kv_heads": 1}
    config = zerojax.load_config({"model": model}, SGD, "precision.compute=float16", "precision.loss_scale.initial=8")
    random = np.random.default_rng(0)
    batch = {name: random.integers(256, size=(4, 16)) for name in ("tokens", "targets")}
    batch["segments"] = np.cumsum(random.random((4, 16)) < 0.3, axis=1)

    def gradients(*layout, devices):
        engine = make(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, *layout, devices=devices)
        assert ("cuDNN attention" in engine.summary(batch).kernels[0]) == bool(layout)
        work.clear()  # of the trial's pairs
        before = dict(engine.params)
        engine.step(batch)
        return {path: before[path] - after for path, after in engine.params.items()}

    expected = gradients(devices=1)
    assert not work
    monkeypatch.setattr(attention_kernels, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(jax, "__version_info__", max(jax.__version_info__, (0, 12, 1)))
    for path, actual in gradients(*layout, devices=2).items():
        assert np.linalg.norm(actual - expected[path]) < 0.02 * np.linalg.norm(expected[path]), path
    # Without remat, the backward pass does not run the forward kernel again.
    visible = AttentionMask(0, (batch["segments"],) * 2, 12).mask(16, 16)
    assert work["pairs"] // (2 * visible.sum()) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case(), "bfloat16"),
        (Case(None, 100), "float16"),
        (Case("few"), "bfloat16"),
        (Case("each"), "bfloat16"),
        (Case("many", 100), "float16"),
        (Case("few", 100), "bfloat16"),
        (Case("shuffled"), "bfloat16"),
        (Case(None, None, 0), "bfloat16"),
        (Case("padded", None, 2), "bfloat16"),
        (Case("few", 201, 3), "float16"),
    ],
    ids=str,
)
def test_cudnn_gives_the_values_and_gradients_of_the_plain_path(case, dtype):
    if compute_capability() < 8:
        pytest.skip("cuDNN's attention needs a GPU from Ampere on")
    arrays, mask, visible = problem(case, 512, 64)
    narrow = [jnp.asarray(x, dtype) for x in arrays]
    assert "__cudnn$fmha" in jax.jit(lambda *xs: causal_attention(*xs, mask)).lower(*narrow[:3]).as_text()
    expected = plain([np.float32(x) for x in narrow], mask, visible)
    for actual, exact in zip(results(causal_attention, narrow, mask), expected, strict=True):
        assert np.isfinite(actual).all()
        # By position, so that one misplaced document shows. A query that sees one key has no gradient.
        error, size = (np.linalg.norm(x.reshape(*x.shape[:2], -1), axis=2) for x in (actual - exact, exact))
        assert (error <= 0.03 * size + 0.2).all()
