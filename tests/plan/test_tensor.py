"""What XLA's GPU compiler makes of a tensor-parallel step."""

import collections
import re

import pytest

from tests.plan.programs import LAYERS, LENGTH, WIDTH, compiled, matching

pytestmark = pytest.mark.gpu_compiler

VOCABULARY = 4099
COLLECTIVE = r"= (.+?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def test_a_block_has_only_megatrons_collectives_and_no_logits_are_gathered():
    settings = ["mesh.tensor=4", "zero.stage=0", f"model.vocab_size={VOCABULARY}", "model.remat=none"]
    result, program = compiled("h100-4", *settings, "compiler.options.optimization_level=null")
    in_blocks = collections.Counter()
    for instruction in matching(program, COLLECTIVE):
        shapes, kind = re.search(COLLECTIVE, instruction.text).groups()
        assert not re.search(rf"\b({VOCABULARY}|{VOCABULARY + 1})\b", shapes)
        if instruction.runs == LAYERS:
            assert set(re.findall(r"\w+\[[\d,]*\]", shapes)) <= {f"bf16[4,{n},{WIDTH}]" for n in (LENGTH, LENGTH // 4)}
            in_blocks[kind] += shapes.count(f"[4,{LENGTH if kind == 'all-gather' else LENGTH // 4},")
    # Two of each forward and two backward, and each product's input is gathered again for its weight's gradient.
    assert in_blocks == {"all-gather": 6, "reduce-scatter": 4}
    assert result.collectives.keys() == {"all-gather", "reduce-scatter", "all-reduce"}
    assert matching(program, r'custom_call_target="__cudnn\$fmha')
