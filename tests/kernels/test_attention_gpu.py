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
from zerojax.kernels import attention, attention_gpu, cudnn
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.gpus import compute_capability
from zerojax.models import Llama, language_model_loss

ROWS = 3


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
    monkeypatch.setattr(attention_gpu, "_SLOTS", 4)  # so that short rows have more documents than a call takes
    return cudnn_model.install(monkeypatch)


def random_case(seed):
    random = np.random.default_rng(seed)
    ids = [None, "few", "many", "each", "padded", "returning", "shuffled"][seed % 7]
    window, chunk = (int(random.integers(*bounds)) if random.random() < 0.6 else None for bounds in ((1, 45), (4,)))
    return Case(ids, window, chunk)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(21))
def test_any_mask_gives_the_values_and_gradients_of_the_plain_path(work, seed):
    arrays, mask, visible = problem(random_case(seed), 40, 8, seed)
    ours = results(functools.partial(attention_gpu.attend, by_offsets=seed % 3 > 0), arrays, mask)
    for actual, expected in zip(ours, plain(arrays, mask, visible), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize(
    "case", [Case("many"), Case("each"), Case("padded", 5), Case(None, 5), Case(None, None, 1), Case("few", None, 2)]
)
def test_only_the_visible_pairs_are_scored_and_no_mask_is_passed(work, case):
    arrays, mask, visible = problem(case, 40, 8)
    results(functools.partial(attention_gpu.attend, by_offsets=True), arrays, mask)
    # A row whose chunk has no past scores one pair in vain.
    assert visible.sum() <= work["pairs"] <= visible.sum() + ROWS * (case.chunk is not None)
    assert work["calls with a bias"] == 0


def test_it_works_under_vmap(work):
    arrays, mask, visible = problem(Case("many", 9), 16, 8)

    def by_row(q, k, v, mask):
        def one(q, k, v, ids):
            return attention_gpu.attend(q, k, v, mask._replace(segments=(ids, ids)), by_offsets=True)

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
    ("case", "by_offsets", "kinds"),
    [
        (Case(None, 64), True, {"CAUSAL"}),
        (Case("few"), False, {"CAUSAL"}),
        (Case("few", 64), True, {"PADDING_CAUSAL", "PADDING"}),
        (Case(None, None, 1), True, {"CAUSAL", "PADDING"}),
    ],
)
def test_it_lowers_for_cuda_without_a_partitioning_rule_or_a_gradient_for_the_mask(case, by_offsets, kinds):
    arrays, mask, _ = problem(case, 256, 64)
    gradient = jax.grad(lambda xs: attention_gpu.attend(*xs, mask, by_offsets=by_offsets).sum())
    traced = jax.jit(gradient).trace([x.astype(jnp.bfloat16) for x in arrays[:3]])
    text = traced.lower(lowering_platforms=("cuda",)).as_text().replace("\\22", '"')
    assert set(re.findall(r'"mask_type": "(\w+)"', text)) == kinds
    assert f'"sliding_window_length": {case.window or 0}' in text
    assert "CustomSPMDPartitioning" not in text  # whose address would change the compilation cache's key in each run
    assert {len(call.split("tensor<")) - 1 for call in re.findall(r"SoftmaxBackward.* -> (.*)", text)} == {4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "passes"),
    [(["model.remat=none"], 1), (["pipeline.stages=2", "pipeline.sequence_chunks=2", "batch.microbatches=2"], 2)],
)
def test_the_llama_takes_the_step_of_the_plain_path_on_several_devices(work, monkeypatch, layout, passes):
    model = {"architecture": "mistral", "sliding_window": 12, "layers": 2, "width": 16, "heads": 2, "kv_heads": 1}
    config = zerojax.load_config({"model": model}, SGD, "precision.compute=float16", "precision.loss_scale.initial=8")
    random = np.random.default_rng(0)
    batch = {name: random.integers(256, size=(4, 16)) for name in ("tokens", "targets")}
    batch["segments"] = np.cumsum(random.random((4, 16)) < 0.3, axis=1)

    def gradients(*layout, devices):
        engine = make(lambda: Llama(config.model, nnx.Rngs(0)), language_model_loss, config, *layout, devices=devices)
        before = dict(engine.params)
        engine.step(batch)
        return {path: before[path] - after for path, after in engine.params.items()}

    expected = gradients(devices=1)
    assert not work
    monkeypatch.setattr(attention, "compute_capability", lambda: 9.0)
    for path, actual in gradients(*layout, devices=2).items():
        assert np.linalg.norm(actual - expected[path]) < 0.02 * np.linalg.norm(expected[path]), path
    # Without remat, the backward pass does not run the forward kernel again.
    visible = AttentionMask(0, (batch["segments"],) * 2, 12).mask(16, 16)
    assert work["pairs"] // (2 * visible.sum()) == passes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype", "by_offsets"),
    [
        (Case(), "bfloat16", True),
        (Case(None, 100), "float16", True),
        (Case("few"), "bfloat16", True),
        (Case("each"), "bfloat16", True),
        (Case("many", 100), "float16", True),
        (Case("few", 100), "bfloat16", False),
        (Case("shuffled"), "bfloat16", True),
        (Case(None, None, 0), "bfloat16", True),
        (Case("padded", None, 2), "bfloat16", True),
        (Case("few", 201, 3), "float16", True),
    ],
    ids=str,
)
def test_cudnn_gives_the_values_and_gradients_of_the_plain_path(case, dtype, by_offsets):
    if compute_capability() < 8:
        pytest.skip("cuDNN's attention needs a GPU from Ampere on")
    arrays, mask, visible = problem(case, 512, 64)
    narrow = [jnp.asarray(x, dtype) for x in arrays]
    attend = causal_attention if by_offsets else functools.partial(attention_gpu.attend, by_offsets=False)
    assert "__cudnn$fmha" in jax.jit(lambda *xs: attend(*xs, mask)).lower(*narrow[:3]).as_text()
    expected = plain([np.float32(x) for x in narrow], mask, visible)
    for actual, exact in zip(results(attend, narrow, mask), expected, strict=True):
        assert np.isfinite(actual).all()
        # By position, so that one misplaced document shows. A query that sees one key has no gradient.
        error, size = (np.linalg.norm(x.reshape(*x.shape[:2], -1), axis=2) for x in (actual - exact, exact))
        assert (error <= 0.03 * size + 0.2).all()
