"""Gives each pipeline stage its layers, runs the executor on all stages, and joins their sums and gradients.

Only the pipeline axis is handled here. Within a stage, arrays have the placements that they have without stages, and
XLA's partitioner inserts ZeRO's communication. A stage holds its own layers and a copy of the outer weights. The outer
weights' gradients are added up across the stages once, after the last tick. `zerojax.pipeline.assignment` says which
layers are a stage's own.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from zerojax.loss import LossSums, to_sums
from zerojax.metrics import combine_stacked
from zerojax.params.spec import ParamSpecs, trained
from zerojax.pipeline.assignment import LayerAssignment
from zerojax.pipeline.executor import Accumulators, ResultShapes, Stage, Work
from zerojax.pipeline.lockstep import STAGES_SCOPE, may_abort_partitioner
from zerojax.pipeline.parts import BoundParts, add_block_sums
from zerojax.pipeline.schedules import Schedule
from zerojax.pipeline.units import make_unit, spread_per_row
from zerojax.sharding.axes import PIPELINE
from zerojax.sharding.placement import Placement
from zerojax.shared import rows_of
from zerojax.trees import Arrays, PyTree

_VMAPPED_STAGES = "vmapped_stages"  # the name of the `vmap` that stands for the pipeline axis in lock-step


class _Shared(NamedTuple):
    """What every stage gets whole."""

    outer: Arrays
    model_state: Arrays
    microbatches: PyTree
    keys: jax.Array
    factor: jax.Array


def run_stages(
    bound: Any,
    schedule: Schedule,
    params: ParamSpecs,
    weights: Arrays,
    microbatches: PyTree,
    keys: jax.Array,
    *,
    factor: jax.Array | float,
    grad_dtype: DTypeLike,
    offload: bool,
    lockstep: bool,
    rewrite: Callable[[Callable[..., Any]], Callable[..., Any]],
    lent: Collection[str] = (),
) -> tuple[LossSums, Arrays, Arrays]:
    """The batch's sums, the gradient of `factor` times their total if `schedule` has a backward pass, and `lent`.

    Args:
        bound: a `BoundParts`, or a dataclass with the same `stack`, `model_state` and methods.
        microbatches: arrays of [microbatches, rows, ...].
        lockstep: whether idle stages compute too. `zerojax.pipeline.lockstep` says when they must.
        rewrite: is applied to each part, as a function of arrays, before it is differentiated.
        lent: stacked weights to send back from the stages that ran them. A caller that goes on with those in place of
            its own lets XLA move the layers within their array, and not within a copy of it.
    """
    stack, assignment = bound.stack, LayerAssignment(bound.stack.layers, schedule.stages, schedule.virtual_stages)
    held = {path: param.placements.working or param.placements.master for path, param in params.items()}
    outer, stacked = stack.divide(weights)
    outer = {path: held[path].without(PIPELINE).constrain(weight) for path, weight in outer.items()}
    stacked = {path: _by_stage(weight, held[path], assignment) for path, weight in stacked.items()}
    held_specs = {path: held[path].without(PIPELINE).sharding.spec for path in stacked}
    stacked = assignment.exchange(stacked, held_specs)
    shared = _Shared(outer, bound.model_state, microbatches, keys, jnp.float32(factor))

    summed = {path: param.placements.accumulator for path, param in trained(params).items() if schedule.has_backward}
    outer_specs, stacked_specs = stack.divide({path: p.without(PIPELINE).sharding.spec for path, p in summed.items()})
    accumulators = Accumulators(outer_specs, stacked_specs, grad_dtype)
    # Traced outside the stages, so that a part cannot name the pipeline axis and wait there for an idle stage.
    each_part = functools.partial(_result_shapes, bound, schedule.chunks)
    jaxpr, shapes = jax.make_jaxpr(each_part, return_shape=True)(shared, stacked)
    lockstep = lockstep or may_abort_partitioner(jaxpr.jaxpr)

    def on_a_stage(own: tuple[jax.Array, Arrays], shared: _Shared) -> PyTree:
        index, layers = own
        work = Work(*map(rewrite, _work(bound, schedule.chunks, shared)))
        shift = functools.partial(_shift, schedule, lockstep)
        stage = Stage(work, schedule, index, assignment, shared.outer, layers, accumulators, shared.factor, offload)
        return stage.run(shapes, shift)

    with jax.named_scope(STAGES_SCOPE):
        *totals, d_stacked = _over_stages(on_a_stage, lockstep)((jnp.arange(schedule.stages), stacked), shared)
    returned = {path: stacked[path] for path in lent}
    if returned:  # not before the last tick has read them
        returned, totals = jax.lax.optimization_barrier((returned, totals))
    returned = assignment.exchange(returned, held_specs, back=True)
    sums, block_sums, d_outer = combine_stacked(totals)
    d_stacked = assignment.exchange(d_stacked, stacked_specs, back=True)
    d_stacked = {path: _from_stages(grad, summed[path]) for path, grad in d_stacked.items()}
    grads = {path: summed[path].constrain(grad) for path, grad in (d_outer | d_stacked).items()}
    return add_block_sums(sums, block_sums), grads, {path: _from_stages(returned[path], held[path]) for path in lent}


def _work(bound: BoundParts, chunks: int, shared: _Shared) -> Work:
    """Each part is jitted so that it is traced once, though the executor calls it in several places."""
    bound = dataclasses.replace(bound, model_state=shared.model_state)
    unit = functools.partial(make_unit, shared.microbatches, shared.keys, chunks)
    count, rows = jax.tree.leaves(rows_of(shared.microbatches))[0].shape[:2]

    def before(weights: Arrays, number: jax.Array) -> PyTree:
        return bound.before(weights, unit(number))

    def block(weights: Arrays, x: PyTree, past: PyTree, layer: jax.Array, number: jax.Array) -> tuple[Any, ...]:
        y, kept, sums = bound.block(weights, x, dataclasses.replace(unit(number), past=past, layer=layer))
        return y, kept, spread_per_row(sums, shared.microbatches, count, chunks, number)

    def after(weights: Arrays, x: PyTree, number: jax.Array) -> LossSums:
        sums = to_sums(bound.after(weights, x, unit(number)), rows, chunks)[0]
        return spread_per_row(sums, shared.microbatches, count, chunks, number)

    return Work(jax.jit(before), jax.jit(block), jax.jit(after))


def _result_shapes(bound: BoundParts, chunks: int, shared: _Shared, stacked: Arrays) -> ResultShapes:
    """Runs each part once, to be traced."""
    work, first, layer = _work(bound, chunks, shared), jnp.int32(0), jax.tree.map(lambda leaf: leaf[0, 0], stacked)
    x, kept = work.before(shared.outer, first), None
    if chunks > 1:
        unit = dataclasses.replace(make_unit(shared.microbatches, shared.keys, chunks, first), layer=first)
        kept = bound.keeps(layer, x, unit)
    past = jax.tree.map(lambda leaf: jnp.zeros((chunks, *leaf.shape), leaf.dtype), kept)
    block_sums = work.block(layer, x, past, first, first)[2]
    return ResultShapes(x, kept, work.after(shared.outer, x, first), block_sums)


def _over_stages(function: Callable[[PyTree, PyTree], PyTree], lockstep: bool) -> Callable[[PyTree, PyTree], PyTree]:
    """Maps `function` over the first dim of its first argument, which is sharded over the pipeline axis.

    Under `shard_map` each stage takes its own path through loops. Under `vmap` every loop runs as often as the busiest
    stage needs, and the other stages drop their results.
    """
    if lockstep:
        return jax.vmap(function, in_axes=(0, None), axis_name=_VMAPPED_STAGES, spmd_axis_name=PIPELINE)

    def on_a_shard(own: PyTree, shared: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[None], function(jax.tree.map(lambda leaf: leaf[0], own), shared))

    by_stage = PartitionSpec(PIPELINE)
    return jax.shard_map(
        on_a_shard, in_specs=(by_stage, PartitionSpec()), out_specs=by_stage, axis_names={PIPELINE}, check_vma=False
    )


def _shift(schedule: Schedule, lockstep: bool, tree: PyTree, step: int) -> PyTree:
    """Sends `tree` to the stage `step` further on. Virtual stages join the ends into a ring, and `vmap` needs that."""
    stages, is_ring = schedule.stages, lockstep or schedule.virtual_stages > 1
    pairs = [(source, (source + step) % stages) for source in range(stages) if is_ring or 0 <= source + step < stages]
    return jax.lax.ppermute(tree, _VMAPPED_STAGES if lockstep else PIPELINE, pairs)


def _by_stage(stacked: jax.Array, placement: Placement, assignment: LayerAssignment) -> jax.Array:
    """[layers, ...] to [stages, layers_each, ...], with zeros after the last layer. No data moves."""
    stages, layers_each = assignment.stages, assignment.shard_size
    padding = [(0, stages * layers_each - len(stacked))] + [(0, 0)] * (stacked.ndim - 1)
    padded = placement.constrain(jnp.pad(placement.constrain(stacked), padding))
    return padded.reshape(stages, layers_each, *stacked.shape[1:])


def _from_stages(by_stage: jax.Array, placement: Placement) -> jax.Array:
    padded = placement.constrain(jax.lax.collapse(by_stage, 0, 2))
    return padded[: placement.shape[0]]
