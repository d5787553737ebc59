"""A batch's sums and gradients from the pipeline executor.

Every mesh axis is manual here, so ZeRO is spelled out. A device holds shards of its stage's layers, and
of the outer weights. A part gathers a sharded weight from the devices of its stage as it reads it, and
its gradient is scattered back among them at once if the accumulator is sharded. All other reductions,
those across stages and replicas included, happen once, after the last tick.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from zerojax.engine.batches import count_rows, cut, sequence_length
from zerojax.engine.loss import Tally, tally
from zerojax.engine.protocol import BoundPipeline, Pipeline, Unit
from zerojax.engine.state import Blueprint
from zerojax.pipeline.executor import Work, execute
from zerojax.pipeline.schedules import Schedule
from zerojax.sharding.mesh import DATA, PIPELINE, REPLICA, ROWS, row_shards
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays, PyTree


def run_pipeline(
    plan: Blueprint,
    pipeline: Pipeline,
    schedule: Schedule,
    weights: Arrays,
    model_state: Arrays,
    batch: PyTree,
    keys: jax.Array,
    reserved: tuple[str, ...],
    factor: jax.Array | float = 1.0,
) -> tuple[Tally, Arrays]:
    """The sums over the batch, and the gradient of `factor` times their total unless `schedule` only goes forward."""
    parts, evaluating = plan.parts, schedule.name == "forward"
    assert parts
    row_axes = ROWS if count_rows(batch) % row_shards(plan.mesh) == 0 else ()  # evaluation takes any rows

    def on_a_stage(path: str, placement: Placement) -> Placement:
        # The outer weights are stored once over all stages, and gathered across them for the step.
        return placement.on_device() if path in parts.stacked else placement.without(PIPELINE)

    held = {path: on_a_stage(path, layout.working or layout.master) for path, layout in plan.layouts.items()}
    summed = {path: on_a_stage(path, plan.layouts[path].accumulator) for path in ({} if evaluating else plan.trained)}

    def on_each_device(
        shards: Arrays, state: Arrays, microbatches: PyTree, keys: jax.Array, factor: jax.Array
    ) -> tuple[Tally, Arrays]:
        bound = BoundPipeline(pipeline, parts, state, evaluating)
        units = functools.partial(_unit, microbatches, keys, schedule.chunks, row_axes)
        work = _work(bound, shards, held, summed, units, schedule, reserved, plan.config.precision.accumulate)
        sums, d_outer, d_layers = execute(schedule, work, factor)
        grads = {
            path: jax.lax.psum(grad, tuple(a for a in (REPLICA, PIPELINE, DATA) if not summed[path].splits(a)))
            for path, grad in (d_outer | d_layers).items()
        }
        return jax.lax.psum(sums, (PIPELINE, *row_axes)), grads

    def specs(placements: dict[str, Placement]) -> dict[str, PartitionSpec]:
        return {path: placement.sharding.spec for path, placement in placements.items()}

    whole = PartitionSpec()
    sums, grads = jax.shard_map(
        on_each_device,
        in_specs=(specs(held), whole, PartitionSpec(None, row_axes), whole, whole),
        out_specs=(whole, specs(summed)),
        check_vma=False,
    )(
        {path: held[path].pack(weight) for path, weight in weights.items()},
        model_state,
        cut(batch, schedule.microbatches),
        keys,
        jnp.float32(factor),
    )
    return sums, {path: summed[path].unpack(grad) for path, grad in grads.items()}


def _work(
    bound: BoundPipeline,
    shards: Arrays,
    held: dict[str, Placement],
    summed: dict[str, Placement],
    units: Any,
    schedule: Schedule,
    reserved: tuple[str, ...],
    accumulate: str,
) -> Work:
    outer, stacked = bound.parts.divide(shards)

    def read(shards: Arrays, taps: Arrays, skip: int) -> Arrays:
        """Whole weights. `skip` is 1 for one layer's, which lack the first dim of their placements."""
        weights = {path: _gathered(shard, held[path], skip) for path, shard in shards.items()}
        return weights | {
            path: _tapped(summed[path], skip, accumulate, weights[path], tap) for path, tap in taps.items()
        }

    def read_layer(index: Any, taps: Arrays) -> Arrays:
        return read({path: shard[index] for path, shard in stacked.items()}, taps, 1)

    @jax.jit  # each part is traced once, though the executor calls it in several places
    def before(taps: Arrays, unit: jax.Array) -> PyTree:
        return bound.before(read(outer, taps, 0), units(unit))

    @jax.jit
    def block(taps: Arrays, index: jax.Array, x: PyTree, past: PyTree, unit: jax.Array) -> tuple[PyTree, PyTree]:
        first = jax.lax.axis_index(PIPELINE) * math.ceil(bound.parts.layers / schedule.stages)
        return bound.block(read_layer(index, taps), first + index, x, dataclasses.replace(units(unit), past=past))

    @jax.jit
    def after(taps: Arrays, x: PyTree, unit: jax.Array) -> tuple[jax.Array, Tally]:
        told = units(unit)
        sums, _ = tally(bound.after(read(outer, taps, 0), x, told), count_rows(told.batch) / schedule.chunks, reserved)
        return sums.total, sums

    def taps(placements: dict[str, Placement], skip: int) -> PyTree:
        shapes = {path: p.sharding.shard_shape(p.stored_shape)[skip:] for path, p in placements.items()}
        return {path: jax.ShapeDtypeStruct(shape, accumulate) for path, shape in shapes.items()}

    outer_summed, stack_summed = bound.parts.divide(summed)
    outer_tap, first_unit = taps(outer_summed, 0), jnp.int32(0)
    x = jax.eval_shape(before, outer_tap, first_unit)
    kept = (
        jax.eval_shape(lambda x: bound.keeps(read_layer(0, {}), x, units(first_unit)), x)
        if schedule.chunks > 1
        else None
    )
    return Work(before, block, after, outer_tap, taps(stack_summed, 1), x, kept, bound.parts.layers)


def _unit(microbatches: PyTree, keys: jax.Array, chunks: int, row_axes: tuple[str, ...], number: jax.Array) -> Unit:
    microbatch, chunk = jnp.divmod(number, chunks)
    whole, key = jax.tree.map(lambda leaf: leaf[microbatch], (microbatches, keys))
    if jax.lax.axis_size(row_axes) > 1:
        key = jax.random.fold_in(key, jax.lax.axis_index(row_axes))
    if chunks == 1:
        return Unit(whole, whole, key)
    length = sequence_length(whole, chunks) // chunks
    batch = jax.tree.map(
        lambda x: jax.lax.dynamic_slice_in_dim(x, chunk * length, length, 1) if x.ndim > 1 else x, whole
    )
    return Unit(batch, whole, jax.random.fold_in(key, chunk), chunk, chunk * length)


def _data_dim(placement: Placement) -> int | None:
    return next((dim for dim, axes in enumerate(placement.axes) if DATA in axes), None)


def _gathered(shard: jax.Array, placement: Placement, skip: int) -> jax.Array:
    if (dim := _data_dim(placement)) is None:
        return shard
    whole = jax.lax.all_gather(shard, DATA, axis=dim - skip, tiled=True)
    return jax.lax.slice_in_dim(whole, 0, placement.shape[dim], axis=dim - skip)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _tapped(accumulator: Placement, skip: int, dtype: str, weight: jax.Array, tap: jax.Array) -> jax.Array:
    """`weight`, whose gradient goes to `tap` as the accumulator's shard. A weight that is not read costs nothing."""
    return weight


def _to_tap(accumulator: Placement, skip: int, dtype: str, _: None, grad: jax.Array) -> tuple[None, jax.Array]:
    if (dim := _data_dim(accumulator)) is not None:
        padding = [(0, stored - size) for stored, size in zip(accumulator.stored_shape, accumulator.shape, strict=True)]
        grad = jax.lax.psum_scatter(jnp.pad(grad, padding[skip:]), DATA, scatter_dimension=dim - skip, tiled=True)
        # Or XLA tries to move the reduction out of the loops, which would need a whole accumulator.
        grad = jax.lax.optimization_barrier(grad)
    return None, grad.astype(dtype)


_tapped.defvjp(lambda accumulator, skip, dtype, weight, tap: (weight, None), _to_tap)
