"""Runs a loss's graph across pipeline stages, and hands back the gradients of its parameters.

A stack that the stages share out whole is stored on them. Any other weights of the layers are stacked and sent to
their stages in each step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.backends.cut import StageCut
from zerojax.backends.stage_work import StageWork
from zerojax.backends.weights import like_a_parameter
from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Evaluator, Graph, LossInputs, Value
from zerojax.loss import LossSums
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.launch import StageWeights, launch
from zerojax.pipeline.lockstep import may_abort_partitioner
from zerojax.pipeline.schedules import Schedule
from zerojax.sharding.axes import PIPELINE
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
    needed_again: list[str],
) -> tuple[LossSums, Arrays, Arrays, Arrays]:
    """The sums, the gradients of `factor` times their total, the model's state after the batch, and `needed_again`.

    Args:
        graph_here: gives the graph for the mesh in context. A trace records which axes were manual, so the stages need
            one of their own.
        inputs: with a first dim of microbatches in the batch and the key.
        lockstep: whether idle stages compute too. `zerojax.pipeline.lockstep` says when they must.
        needed_again: weights that the caller goes on with. `launch` says why those on the stages come back from there.
    """
    cut = StageCut(graph_here(), schedule.stages, schedule.virtual_stages)
    lockstep = lockstep or may_abort_partitioner(cut.graph)
    state_after, changing = _states(cut.graph, inputs)
    values = {name: (value,) for name, value in cut.outer.items()} | cut.stacked
    derived = [name for name in values if name not in spec.params]
    placements = {name: _placements(name, values[name], cut, spec) for name in values}

    def derive(params: Arrays) -> Arrays:
        evaluator = Evaluator({name: cut.graph.inputs.params[name] for name in params}, params)
        return {x: evaluator.stack(values[x]) if x in cut.stacked else evaluator(values[x][0]) for x in derived}

    def work(shared: PyTree) -> Any:
        here = cut if lockstep else StageCut(graph_here(), schedule.stages, schedule.virtual_stages)
        return StageWork(here, spec, schedule.chunks, *shared).work()

    sources = sorted(frozenset().union(*(value.sources for name in derived for value in values[name])))
    weights, pull_back = jax.vjp(derive, {name: inputs.params[name] for name in sources})
    # A new stack is first sharded as its layers are. One all-to-all takes it to the stages, and one brings it back.
    spread = {name: _as_its_layers(values[name], spec) for name in derived if name in cut.stacked}
    weights |= {name: each.resident.constrain(weights[name]) for name, each in spread.items()}
    weights |= {name: inputs.params[name] for name in values if name in spec.params}
    trained = {name for name in values if any(not spec.trained.keys().isdisjoint(x.sources) for x in values[name])}
    shared = inputs.state, (inputs.batch, changing, inputs.key)
    sums, grads, returned = launch(
        work,
        shared,
        StageWork(cut, spec, schedule.chunks, *shared).result_shapes(),
        schedule,
        StageWeights(
            weights, placements, frozenset(cut.stacked), trained, [x for x in needed_again if x in cut.stacked]
        ),
        factor=factor,
        grad_dtype=spec.precision.accumulate,
        offload=spec.layers.offload,
        lockstep=lockstep,
    )
    if not schedule.has_backward:
        return sums, {}, state_after, returned
    grads |= {name: each.accumulator.constrain(grads[name]) for name, each in spread.items() if name in grads}
    return sums, _of_parameters(grads, values, weights, pull_back, spec), state_after, returned


def _of_parameters(
    grads: Arrays, values: dict[str, tuple[Value, ...]], weights: Arrays, pull_back: Any, spec: StepSpec
) -> Arrays:
    """A gradient keeps the accumulator's dtype, unless it must pass through the code that derived its weight."""
    parts: dict[str, list[jax.Array]] = {name: [grads[name]] if name in grads else [] for name in spec.params}
    cotangents = {name: jnp.zeros_like(weights[name]) for name in values if name not in spec.params}
    is_derived = False
    for name in (name for name in grads if name not in spec.params):
        if all(value.param for value in values[name]):
            layers = jnp.unstack(grads[name]) if grads[name].ndim > values[name][0].ndim else [grads[name]]
            for value, grad in zip(values[name], layers, strict=True):
                parts[str(value.param)].append(grad)
        else:
            cotangents[name], is_derived = grads[name].astype(weights[name].dtype), True
    for name, grad in pull_back(cotangents)[0].items() if is_derived else ():
        parts[name].append(grad)
    dtype = spec.precision.accumulate
    return {
        name: sum(parts[name][1:], parts[name][0].astype(dtype)) if parts[name] else jnp.zeros(param.shape, dtype)
        for name, param in spec.trained.items()
    }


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
    return inputs.state | last, by_microbatch


def _placements(name: str, values: tuple[Value, ...], cut: StageCut, spec: StepSpec) -> ZeroPlacements:
    """Those of a weight during the step. A stack of layers has its first dim over the stages."""
    if name not in cut.stacked:
        return (
            spec.params[name].placements
            if name in spec.params
            else zero_placements(values[0].shape, spec.mesh, spec.zero)
        )
    spread = spec.params[name].placements if name in spec.params else _as_its_layers(values, spec)
    return spread.map(lambda each: each.without(PIPELINE).stacked(each.shape, PIPELINE))


def _as_its_layers(values: tuple[Value, ...], spec: StepSpec) -> ZeroPlacements:
    """The placements of a stack of `values` that is sharded as the parameter from which they are made."""
    param = like_a_parameter(values[0], spec.params)
    of_layer = param.placements if param else zero_placements(values[0].shape, spec.mesh, spec.zero)
    return of_layer.map(lambda each: each.stacked((len(values), *values[0].shape)))
