"""Runs a loss's graph across pipeline stages, and hands back the gradients of its parameters.

A stack whose layers run where they are stored, as a resident one's do, stays there. Any other weights of the layers
are stacked and sent to their stages in each step.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.backends.balance import count_costs, share_out
from zerojax.backends.cut import StageCut
from zerojax.backends.stage_stacks import StageStacks, has_gradient
from zerojax.backends.stage_work import StageWork
from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Evaluator, Graph, LossInputs, Value
from zerojax.loss import LossSums
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.assignment import Residence
from zerojax.pipeline.launch import StageWeights, launch
from zerojax.pipeline.lockstep import may_abort_partitioner
from zerojax.pipeline.schedules import Schedule
from zerojax.sharding.hints import constrain
from zerojax.sharding.zero import ZeroPlacements, zero_placements
from zerojax.shared import rows_of, with_rows


def run_by_stages(
    graph_here: Callable[[], Graph],
    spec: StepSpec,
    schedule: Schedule,
    inputs: LossInputs,
    *,
    factor: jax.Array | float,
    lockstep: bool,
    residence: Residence | None,
) -> tuple[LossSums, Arrays, Arrays]:
    """The sums, the gradients of `factor` times their total, and the model's state after the batch.

    Args:
        graph_here: gives the graph for the mesh in context. A trace records which axes were manual, so the stages need
            one of their own.
        inputs: with a first dim of microbatches in the batch and the key.
        lockstep: whether idle stages compute too. `zerojax.pipeline.lockstep` says when they must.
        residence: the stacks that come in running order. Their gradients go back in it.
    """
    cut = StageCut(graph_here(), schedule.stages, schedule.virtual_stages)
    lockstep = lockstep or may_abort_partitioner(cut.graph)
    state_after, changing = _states(cut.graph, inputs)
    is_resident = residence and residence.assignment.layers == len(cut.layers)
    assignment = residence.assignment if residence and is_resident else share_out(cut, spec, schedule.virtual_stages)
    stacks, given = StageStacks(cut, spec, assignment), inputs.params
    resident = stacks.whole & residence.names if residence and is_resident else set()
    inputs = inputs._replace(params=residence.in_model_order(given)) if residence else inputs
    values = cut.outer | {name: cut.graph.inputs.params[name] for name in stacks.stacks if name not in stacks.sent}
    origins = [origin for name in stacks.sent for origin in stacks.origins(name)]
    derived = [value for value in dict.fromkeys([*values.values(), *origins]) if not value.param]

    def derive(params: Arrays) -> list[jax.Array]:
        return Evaluator({name: cut.graph.inputs.params[name] for name in params}, params)(derived)

    def work(shared: PyTree) -> Any:
        here = cut if lockstep else StageCut(graph_here(), schedule.stages, schedule.virtual_stages)
        return StageWork(here, StageStacks(here, spec, assignment), spec, schedule.chunks, *shared).work()

    sources = sorted(frozenset().union(*(value.sources for value in derived)))
    made, pull_back = jax.vjp(derive, {name: inputs.params[name] for name in sources})
    arrays = dict(zip(derived, made, strict=True))
    arrays |= {value: inputs.params[name] for name, value in cut.graph.inputs.params.items()}
    weights = {name: arrays[value] for name, value in values.items()} | stacks.build(stacks.sent, arrays)
    placements = {name: _placements(name, value, spec) for name, value in cut.outer.items()}
    placements |= {name: stacks.placements(name) for name in stacks.stacks}
    trained = {name for name, value in cut.outer.items() if has_gradient(value, spec)}
    trained |= {name for name in stacks.stacks if any(has_gradient(x, spec) for x in stacks.origins(name))}
    weights |= {name: given[name] for name in resident}
    shared = inputs.state, (inputs.batch, changing, inputs.key)
    sums, grads = launch(
        work,
        shared,
        StageWork(cut, stacks, spec, schedule.chunks, *shared).result_shapes(),
        schedule,
        assignment,
        StageWeights(weights, placements, frozenset(stacks.stacks), stacks.places, trained, resident),
        factor=factor,
        grad_dtype=spec.precision.accumulate,
        offload=cut.layers[0].offloads_input and not lockstep,  # `vmap` cannot index an array in host memory
        lockstep=lockstep,
        busiest=int(count_costs(cut, spec).of_runs(assignment).sum(1).argmax()),
    )
    if not schedule.has_backward:
        return sums, {}, state_after
    parts, in_place = collections.defaultdict(list), {name: grads.pop(name) for name in resident & grads.keys()}
    for value, grad in [*((values[x], grads[x]) for x in grads if x in values), *stacks.to_origins(grads).items()]:
        parts[value].append(grad)
    # A gradient keeps the accumulator's dtype, unless it must pass through the code that derived its weight.
    if any(value in parts for value in derived):
        cotangents = [_total(parts[value], value.shape, value.dtype) for value in derived]
        for name, grad in pull_back(cotangents)[0].items():
            parts[cut.graph.inputs.params[name]].append(grad)
    params, dtype = cut.graph.inputs.params, spec.precision.accumulate
    grads = {name: _total(parts[params[name]], param.shape, dtype) for name, param in spec.trained.items()}
    for name in residence.names & grads.keys() if residence else ():
        assert residence
        elsewhere = [residence.in_running_order(grads[name])] if parts[params[name]] else []
        grads[name] = _total([in_place[name], *elsewhere] if name in in_place else elsewhere, given[name].shape, dtype)
    return sums, grads, state_after


def _total(parts: list[jax.Array], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return sum(parts[1:], parts[0].astype(dtype)).astype(dtype) if parts else jnp.zeros(shape, dtype)


def _states(graph: Graph, inputs: LossInputs) -> tuple[Arrays, Arrays]:
    """The state after the batch, and the part of it that changes as each microbatch finds it.

    Only state that depends on no weight, such as a random stream's count, can change, so it is known in advance.
    """
    changing = {path: value for path, value in graph.outputs.state.items() if value is not graph.inputs.state[path]}

    def advance(before: Arrays, microbatch: tuple[PyTree, jax.Array]) -> tuple[Arrays, Arrays]:
        given = inputs.state | before, with_rows(inputs.batch, microbatch[0]), microbatch[1]
        return Evaluator(graph.inputs[1:4], given)(changing), before

    first = {path: inputs.state[path] for path in changing}
    last, by_microbatch = jax.lax.scan(advance, first, (rows_of(inputs.batch), inputs.key))
    # ZeRO may have sharded a random key, and taking that apart within a stage would force lock-step.
    whole = {path: constrain(array) for path, array in by_microbatch.items() if not changing[path].is_float}
    return inputs.state | last, by_microbatch | whole


def _placements(name: str, value: Value, spec: StepSpec) -> ZeroPlacements:
    """Those of an outer weight during the step."""
    return spec.params[name].placements if name in spec.params else zero_placements(value.shape, spec.mesh, spec.zero)
