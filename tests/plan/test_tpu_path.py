"""What the TPU compiler makes of the Llama's step."""

import re

import pytest

from tests.plan.programs import CHUNKS, LAYERS, LENGTH, WIDTH, compiled, matching

pytestmark = pytest.mark.tpu_compiler


def test_the_plain_step():
    result, program = compiled("v5e-4")
    # Packed documents go through splash, and no scores are held.
    assert matching(program, "splash_mha_dkv_segmented")
    assert not matching(program, rf"\[[\d,]*{LENGTH},{LENGTH}\]")
    # The layers' matrices are gathered one layer at a time, in bfloat16, forward and backward.
    gathers = matching(program, rf"= \S*\[(1,)?{WIDTH},{3 * WIDTH}\]\S* all-gather\(")
    assert {(gather.runs, "= bf16" in gather.text) for gather in gathers} == {(LAYERS, True)}
    assert not matching(program, rf"\[{LAYERS},{WIDTH},{3 * WIDTH}\]")
    assert not matching(program, rf"= bf16\[{LAYERS},{WIDTH // 4},{3 * WIDTH}\]\S* convert\(")
    # No activation is resharded.
    assert not matching(program, rf"\b{LENGTH}\b\S* (all-\w+|all-to-all|reduce-scatter|collective-permute)(-start)?\(")
    assert "all-to-all" not in result.collectives
    # The norm's kernel reads the gradients as they lie.
    operands = [re.search(r"custom-call\(%([\w.-]+)", call.text)[1] for call in matching(program, r"%power_sum\S* = ")]
    assert operands
    assert not [name for name in operands if re.match(r"(copy|pad|concatenate|convert|transpose)[._\d]", name)]


@pytest.mark.slow
def test_chunks_of_packed_documents_go_through_splash_and_a_pipelines_loops_are_counted():
    result, program = compiled("v5e-4", *CHUNKS)
    assert not matching(program, rf"\[[\d,]*{LENGTH // 2},{LENGTH}\]")
    (backward,) = matching(program, r"%splash_mha_dkv_segmented\S* = .* custom-call")
    assert backward.runs == pytest.approx(4 * LAYERS / 2)
    assert result.bubble == 1 / 5
