"""Splash in Pallas's interpreter, at the smallest shapes that select each of its block sizes."""

import functools

import jax
import numpy as np
import pytest

from tests.kernels.reference import Problem
from zerojax.kernels import attention_kernels, attention_tpu, attention_xla
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.selection import KernelSelection

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
splash = functools.partial(attention_tpu.attend, interpret=True)


@pytest.mark.parametrize(
    ("problem", "blocks"),
    [
        (Problem(2048, ids="sorted", width=64), (1024, 1024)),
        slow(Problem(1024, rows=2, heads=4, kv_heads=2, width=128, dtype="bfloat16"), (1024, 1024)),
        slow(Problem(4096, ids="sorted", window=700, width=64, dtype="bfloat16"), (1024, 1024)),
        slow(Problem(2048, window=600, causal=False), (1024, 1024)),
        slow(Problem(1024, 3072, start=1024, ids="unsorted"), (1024, 1024)),
        slow(Problem(512, 2048, start=1000, window=800), (512, 1024)),
        slow(Problem(1024, 384, causal=False, heads=2), (1024, 128)),
        slow(Problem(1536, ids="sorted", rows=2), (512, 512)),
        slow(Problem(1024, width=128), (512, 512)),
        slow(Problem(1024, width=256, window=300, dtype="bfloat16"), (512, 512)),
        slow(Problem(512, width=256, ids="sorted", causal=False), (256, 256)),
        (Problem(128, 768, start=256, ids="sorted", window=100, rows=2, heads=2), (128, 256)),
        slow(Problem(384, heads=2, kv_heads=2), (128, 128)),
    ],
    ids=str,
)
def test_each_block_size_gives_numpys_values_and_gradients(problem, blocks):
    queries, keys = problem.arrays()[:2]
    assert attention_tpu.blocks_for(queries, keys) == (*blocks, problem.length)
    problem.check(splash)


@pytest.mark.slow
def test_a_row_whose_tables_are_too_large_goes_in_bands():
    problem = Problem(129 * 128, ids="sorted", window=100)
    assert attention_tpu.blocks_for(*problem.arrays()[:2]) == (128, 128, 43 * 128)
    problem.check(splash, problem.results(attention_xla.attend))


@pytest.mark.parametrize("seed", range(4))
def test_it_scores_exactly_the_blocks_that_have_a_visible_pair(seed):
    random = np.random.default_rng(seed)
    problem = Problem(1024, 3072, int(random.integers(2048)), "sorted", (None, 300)[seed % 2], causal=seed < 2)
    mask = AttentionMask(problem.start, problem.segments(), problem.window, is_causal=problem.causal)
    scored = attention_tpu.scored_blocks(mask, 1024, 3072, q=128, kv=256)
    np.testing.assert_array_equal(scored, problem.visible().reshape(8, 128, 12, 256).any((1, 3)))


def test_a_trial_has_the_blocks_and_the_kind_of_mask_of_the_step():
    random = np.random.default_rng(0)
    for _ in range(200):
        length, more = (128 * int(n) for n in 2 ** random.integers(7, size=2) * random.integers([1, 0], [6, 3]))
        width, dtype = int(random.choice([64, 128, 256])), random.choice(["float32", "bfloat16"])
        queries, keys = (jax.ShapeDtypeStruct((8, n, 16, width), dtype) for n in (length, length + more))
        with KernelSelection("interpret").in_force():
            _, _, trial = attention_kernels.choose(queries, keys, AttentionMask(window=100))
        real = attention_tpu.blocks_for(queries, keys)
        tried = attention_tpu.blocks_for(*(jax.ShapeDtypeStruct(x, trial.dtype) for x in (trial.queries, trial.keys)))
        assert tried[:2] == real[:2]
        assert (trial.queries[1] < trial.keys[1]) == (real.band < length + more)
        assert trial.mask.window
        assert trial.keys[1] <= 3072
