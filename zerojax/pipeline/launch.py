"""Gives each pipeline stage its layers, runs the executor on all stages, and joins their sums and gradients.

Only the pipeline axis is handled here. Within a stage, arrays have the placements that they have without stages, and
XLA's partitioner inserts ZeRO's communication. A stage holds its own layers and a copy of the outer weights. The outer
weights' gradients are added up across the stages once, after the last tick. `zerojax.pipeline.assignment` says which
layers are a stage's own.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from zerojax.loss import LossSums, add_layer_sums
from zerojax.metrics import combine_stacked
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.assignment import LayerAssignment
from zerojax.pipeline.block import ResultShapes, Work
from zerojax.pipeline.executor import Accumulators, Stage
from zerojax.pipeline.lockstep import STAGES_SCOPE
from zerojax.pipeline.schedules import Schedule
from zerojax.sharding.axes import PIPELINE
from zerojax.sharding.placement import Placement
from zerojax.sharding.zero import ZeroPlacements

_VMAPPED_STAGES = "vmapped_stages"  # the name of the `vmap` that stands for the pipeline axis in lock-step


class StageWeights(NamedTuple):
    """The weights that the stages read, by name.

    Attributes:
        places: for a stack that does not hold all the layers in their order, where each lies in its stage's part. Such
            a stack has the layers of each stage in turn, and needs no exchange.
        resident: the stacks that come in running order, and whose gradients stay in it.
    """

    arrays: Arrays
    placements: Mapping[str, ZeroPlacements]
    stacked: frozenset[str]  # those with a first dim of layers
    places: Mapping[str, np.ndarray]
    trained: Collection[str]
    resident: Collection[str]

    def divide(self, by_name: Mapping[str, PyTree]) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """The outer entries and the stacked ones."""
        outer = {name: x for name, x in by_name.items() if name not in self.stacked}
        return outer, {name: x for name, x in by_name.items() if name in self.stacked}


def launch(
    make_work: Callable[[PyTree], Work],
    shared: PyTree,
    shapes: ResultShapes,
    schedule: Schedule,
    assignment: LayerAssignment,
    weights: StageWeights,
    *,
    factor: jax.Array | float,
    grad_dtype: DTypeLike,
    offload: bool,
    lockstep: bool,
    busiest: int,
) -> tuple[LossSums, Arrays]:
    """The batch's sums, and the gradient of `factor` times their total if there is a backward pass.

    Args:
        make_work: is called within a stage, with its copy of `shared`.
    """

    def exchanged(name: str, stack: jax.Array, placement: Placement, back: bool = False) -> jax.Array:
        stays = name in weights.places or name in weights.resident or not assignment.moves_layers
        return stack if stays else assignment.exchange(stack, placement.without(PIPELINE).sharding.spec, back=back)

    held = {name: each.resident for name, each in weights.placements.items()}
    outer, stacked = weights.divide(weights.arrays)
    outer = {name: held[name].without(PIPELINE).constrain(weight) for name, weight in outer.items()}
    stacked = {
        name: exchanged(name, _padded(x, held[name], schedule.stages), held[name]) for name, x in stacked.items()
    }
    stacked = {
        name: stack.reshape(schedule.stages, len(stack) // schedule.stages, *stack.shape[1:])
        for name, stack in stacked.items()
    }

    summed = {name: weights.placements[name].accumulator for name in sorted(weights.trained) if schedule.has_backward}
    outer_specs, stacked_specs = weights.divide({name: x.without(PIPELINE).sharding.spec for name, x in summed.items()})
    accumulators = Accumulators(outer_specs, stacked_specs, grad_dtype)

    def on_a_stage(by_stage: tuple[jax.Array, Arrays], whole: tuple[Arrays, PyTree, jax.Array]) -> PyTree:
        (index, layers), (outer, shared, factor) = by_stage, whole
        work, places = make_work(shared), weights.places
        stage = Stage(work, schedule, index, assignment, outer, layers, places, accumulators, factor, offload, busiest)
        return stage.run(shapes, functools.partial(_shift, schedule, lockstep))

    with jax.named_scope(STAGES_SCOPE):
        by_stage, whole = (jnp.arange(schedule.stages), stacked), (outer, shared, jnp.float32(factor))
        *totals, d_stacked = _over_stages(on_a_stage, lockstep)(by_stage, whole)
    sums, layer_sums, grads = combine_stacked(totals)
    for name, by_stage in d_stacked.items():
        grad = exchanged(name, summed[name].constrain(jax.lax.collapse(by_stage, 0, 2)), summed[name], back=True)
        grads[name] = grad[: len(weights.arrays[name])]
    return add_layer_sums(sums, layer_sums), {name: summed[name].constrain(grad) for name, grad in grads.items()}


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


def _padded(stack: jax.Array, placement: Placement, stages: int) -> jax.Array:
    """With zeros after the last layer, so that the stages' shards are equal. No data moves."""
    padding = [(0, -len(stack) % stages)] + [(0, 0)] * (stack.ndim - 1)
    return placement.constrain(jnp.pad(placement.constrain(stack), padding))
