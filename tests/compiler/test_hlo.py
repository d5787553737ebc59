import jax
import jax.numpy as jnp
import numpy as np

from zerojax.plan.traffic import Traffic, traffic

# As the GPU compiler prints a schedule, less the layouts and metadata.
ON_A_GPU = """
%product (a: bf16[8,8]) -> bf16[8,8] {
  ROOT %dot = bf16[8,8] dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%negation (a: bf16[8,8]) -> bf16[8,8] {
  ROOT %negate = bf16[8,8] negate(%a)
}

%wrapped (a: f32[40]) -> f32[40] {
  ROOT %exchange = f32[40] all-to-all(%a), replica_groups={{0,1,2,3}}, dimensions={0}
}

%body (state: (s32[])) -> (s32[]) {
  %gather = ((bf16[100], bf16[50]), (bf16[400], bf16[200])) all-gather-start(%x, %y), replica_groups=[1,4]<=[4]
  %fused = bf16[8,8] fusion(%a), kind=kCustom, calls=%product
  %gathered = (bf16[400], bf16[200]) all-gather-done(%gather)
  %scatter = ((bf16[400], bf16[200]), (bf16[100], bf16[50])) reduce-scatter-start(%v, %w), replica_groups=[1,4]<=[4]
  %other = bf16[8,8] fusion(%a), kind=kLoop, calls=%negation
  %scattered = (bf16[100], bf16[50]) reduce-scatter-done(%scatter)
  %late = (bf16[8,8], s8[0]) custom-call(%a, %a), custom_call_target="__cublas$lt$matmul"
}

%condition (state: (s32[])) -> pred[] {
  ROOT %less = pred[] compare(%i, %n), direction=LT
}

ENTRY %main (a: bf16[8,8]) -> f32[] {
  %nowhere = f32[10] collective-permute(%s), source_target_pairs={}
  %first = ((bf16[600]), bf16[2400]) all-gather-start(%z), replica_groups=[1,4]<=[4]
  %first_done = bf16[2400] all-gather-done(%first)
  %sum = ((f32[10]), f32[10]) all-reduce-start(%s), replica_groups=[1,4]<=[4]
  %loop = (s32[]) while(%t), condition=%condition, body=%body, backend_config={"known_trip_count":{"n":"4"}}
  %summed = f32[10] all-reduce-done(%sum)
  %async = ((f32[40]), f32[40]) async-start(%e), calls=%wrapped
  %attention = (bf16[8,8], u8[0]) custom-call(%a), custom_call_target="__cudnn$fmhaSoftmax"
  %async_done = f32[40] async-done(%async), calls=%wrapped
}
"""


def test_collectives_are_counted_with_their_loops_and_groups():
    def on_each_device(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(x, "a") + jax.lax.all_gather(x, "b").max(0), x)

    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    program = jax.jit(jax.shard_map(on_each_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False))
    hlo = program.lower(jnp.ones(100)).compile().as_text()
    assert traffic(hlo, 8) == {"all-gather": Traffic(5, 5 * 3 * 400), "all-reduce": Traffic(5, 5 * 400)}


def test_an_asynchronous_collective_counts_all_its_results_and_none_of_its_operands():
    assert traffic(ON_A_GPU, 4) == {
        "all-gather": Traffic(5, 4 * 900 + 3600),
        "all-reduce": Traffic(1, 60),
        "all-to-all": Traffic(1, 120),
        "reduce-scatter": Traffic(4, 4 * 900),
    }


def test_a_loop_with_no_recorded_length_is_counted_by_the_limit_in_its_fused_condition():
    hlo = ON_A_GPU.replace(', backend_config={"known_trip_count":{"n":"4"}}', "")
    hlo = hlo.replace("compare(%i, %n), direction=LT", "fusion(%i), kind=kLoop, calls=%limit")
    hlo += "\n%limit (i: s32[]) -> pred[] {\n  %n = s32[] constant(7)\n  ROOT %less = pred[] compare(%i, %n)\n}\n"
    assert traffic(hlo, 4)["reduce-scatter"] == Traffic(7, 7 * 900)
