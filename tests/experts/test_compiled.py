"""What XLA's GPU compiler makes of a step with experts."""

import pytest

from tests.plan.programs import EXPERTS, WIDTH, compiled, matching

pytestmark = pytest.mark.gpu_compiler


@pytest.mark.parametrize(("target", "is_mosaic"), [("h100-4", True), ("a100-4", False)])
def test_a_device_holds_only_its_own_experts_and_multiplies_no_token_by_all_of_them(target, is_mosaic):
    _, program = compiled(target, *EXPERTS, "model.layers=2", "data.path=null", "model.routing_bias=true")
    assert matching(program, rf"bf16\[3,{WIDTH},384\]")
    assert not matching(program, rf"\b6,({WIDTH},384|{WIDTH},768|384,{WIDTH})\]")
    assert not matching(program, r"\[(3,\d{4,},384|\d{4,},3,384|\d{4,},1152)\]")
    assert bool(matching(program, rf'\[3,{WIDTH},768\].*custom_call_target="mosaic_gpu')) == is_mosaic
