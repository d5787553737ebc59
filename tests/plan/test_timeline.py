"""Small schedules, as the GPU compiler prints them, against times worked out by hand."""

import pytest

from zerojax.plan.targets import parse_target
from zerojax.plan.timeline import play

PRODUCT, ATTENTION, MEMORY, LINK, NETWORK, KERNEL, TRANSFER = 660e12, 500e12, 2.7e12, 340e9, 42e9, 3e-6, 20e-6
N = 8192
MATRIX, BYTES = f"bf16[{N},{N}]", 2 * N * N
DOT = f"%dot = {MATRIX} dot(%a, %a), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
DOT_SECONDS = KERNEL + 2 * N**3 / PRODUCT


def played(*lines, before="", target="h100-16"):
    body = "\n  ".join([f"%a = {MATRIX} parameter(0)", *lines])
    return play(f"{before}\nENTRY %main (a: {MATRIX}) -> f32[] {{\n  {body}\n}}\n", parse_target(target))


def close(expected):
    return pytest.approx(expected, rel=1e-3)


def gather(groups, times=8):
    whole = f"bf16[{times * N},{N}]"
    return f"%start = ({MATRIX}, {whole}) all-gather-start(%a), {groups}", f"%done = {whole} all-gather-done(%start)"


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_memory_traffic():
    attention = (
        '%b = (bf16[1,32,8192,128]) custom-call(%q), custom_call_target="__cudnn$fmhaSoftmax", '
        'backend_config={"dimensions":["1","32","8192","8192"],"mask_type":"CAUSAL"}'
    )
    line = played(DOT, f"%sum = {MATRIX} add(%a, %dot)", "%q = bf16[1,32,8192,128] parameter(1)", attention)
    scores = 32 * N * N / 2
    expected = {"other kernels": KERNEL + 3 * BYTES / MEMORY, "attention": KERNEL + 4 * 128 * scores / ATTENTION}
    assert line.seconds == close(expected | {"products": DOT_SECONDS})
    assert line.flops == 2 * N**3 + 4 * 128 * scores


def test_a_transfer_costs_only_the_time_that_no_kernel_covers():
    (start, done), seconds = gather("replica_groups=[2,8]<=[16]"), TRANSFER + 7 * BYTES / LINK
    assert played(start, done, DOT).waiting == close({"all-gather": seconds})
    assert played(start, DOT, done).total == close(seconds)
    assert played(start, DOT, DOT.replace("%dot", "%again"), done).seconds == close({"products": 2 * DOT_SECONDS})


@pytest.mark.parametrize(
    "groups", ["{{0,8},{1,9}}", "[8,2]<=[2,8]T(1,0)", "mesh['x'=2,'y'=8] {'x'}", "mesh['x'=16] {'x':(1)2}"]
)
def test_a_group_across_hosts_sends_over_the_network_however_it_is_spelled(groups):
    line = played(*gather(f"replica_groups={groups}", 2))
    assert (line.sent, line.total) == ({"between hosts": BYTES}, close(TRANSFER + BYTES / NETWORK))


@pytest.mark.parametrize(
    ("label", "trips"), [('backend_config={"known_trip_count":{"n":"5"}}', 5), ('op_name="trips_0.5/while"', 0.5)]
)
def test_a_loop_counts_once_for_each_trip(label, trips):
    body = f"%body (a: {MATRIX}) -> {MATRIX} {{\n  %a = {MATRIX} parameter(0)\n  {DOT}\n}}\n"
    line = played(f"%loop = {MATRIX} while(%a), condition=%c, body=%body, {label}", before=body)
    assert line.total == close(trips * DOT_SECONDS)


@pytest.mark.parametrize("operands", ["%a, %stack", "%a, %a, %edges, %edges"])
def test_the_experts_kernels_count_their_products(operands):
    result = MATRIX if "stack" in operands else f"bf16[4,{N},{N}]"
    arrays = f"%stack = bf16[4,{N},{N}] parameter(1)", f"%edges = bf16[512,{N}] parameter(2)"
    call = f'%b = {result} custom-call({operands}), custom_call_target="mosaic_gpu_v2"'
    assert played(*arrays, call).flops == 2 * N**3


@pytest.mark.parametrize(("scope", "products"), [("", 2), ("rare_branch", 1)])
def test_a_conditional_takes_its_slowest_branch_unless_that_is_rare(scope, products):
    second = f'{DOT.replace("%dot", "%again")}, op_name="cond/{scope}/dot"'
    branches = "".join(
        f"%{name} (a: {MATRIX}) -> {MATRIX} {{\n  %a = {MATRIX} parameter(0)\n  {DOT}\n  {more}\n}}\n"
        for name, more in (("one", ""), ("two", second))
    )
    line = played(f"%b = {MATRIX} conditional(%a), branch_computations={{%one, %two}}", before=branches)
    assert line.total == close(products * DOT_SECONDS)
