"""Runs a schedule's table on one device, inside a `shard_map` in which every axis is manual.

It is one `scan` over the ticks with explicit `vjp`s, so the program's size does not depend on the number
of microbatches, and only the units in flight hold memory. A forward keeps each layer's input, and the
backward runs each layer again from it.

A stage that is idle, or has fewer layers, runs its layer loop fewer times, and only the first and last
stage branch into what comes before and after the blocks. That is safe because those loops and branches
communicate only among the devices of one stage, which all take the same path. The permutes between
stages are outside them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.loops import loop
from zerojax.pipeline.schedules import IDLE, Schedule
from zerojax.sharding.mesh import PIPELINE
from zerojax.trees import PyTree


class Work(NamedTuple):
    """A model in parts, as functions of a unit's number.

    Each takes a `tap`: zeros whose cotangent is the gradient of the weights that the part reads, in
    the form in which it is to be added up.
    """

    before: Callable[[PyTree, jax.Array], PyTree]  # (tap, unit) -> x
    block: Callable[..., tuple[PyTree, PyTree]]  # (tap, layer of this stage, x, past, unit) -> (x, kept)
    after: Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree]]  # (tap, x, unit) -> (total, sums)
    outer_tap: PyTree
    layer_tap: PyTree  # of one layer
    x: PyTree  # the shapes of what passes between blocks
    kept: PyTree  # and of what a block keeps of a chunk for the later ones; None without chunks
    layers: int


class _Carry(NamedTuple):
    x: PyTree  # from the stage before
    dx: PyTree  # from the stage after
    inputs: PyTree  # [slots, layers, ...]: of each layer, for the units in flight
    d_outputs: PyTree  # [slots, ...]: on the last stage, the loss's gradient for the units in flight
    past: PyTree  # [slots, layers, chunks, ...]: what the chunks of the microbatches in flight kept
    d_past: PyTree  # [layers, chunks, ...], float32: of the one microbatch that is going backward
    sums: PyTree
    d_outer: PyTree
    d_layers: PyTree  # [layers, ...]


def layers_per_stage(layers: int, stages: int) -> list[int]:
    """Each stage holds an equal shard of the stack, so the padding leaves the last ones short."""
    most = -(-layers // stages)
    return [max(0, min(most, layers - stage * most)) for stage in range(stages)]


def execute(schedule: Schedule, work: Work, factor: jax.Array) -> tuple[PyTree, PyTree, PyTree]:
    """This device's part of the sums, of the outer weights' gradient, and of its layers' gradient.

    The gradients are of `factor` times the total.
    """
    stage, counts = jax.lax.axis_index(PIPELINE), layers_per_stage(work.layers, schedule.stages)
    trains = any(unit != IDLE for row in schedule.backward for unit in row)
    unit_slots, *by_unit = schedule.slots(1)
    past_slots, *by_microbatch = schedule.slots(schedule.chunks)
    # [ticks, forward and backward, (unit, its slot, its microbatch's slot)]
    table = jnp.array([(schedule.forward, schedule.backward), by_unit, by_microbatch])[..., stage].T
    runner = _Stage(work, schedule, stage, jnp.array(counts)[stage], trains, factor)

    def tick(carry: _Carry, row: jax.Array) -> tuple[_Carry, None]:
        carry = runner.forward(carry, *row[0])
        if trains:
            carry = runner.backward(carry, *row[1])
        down = [(source, source + 1) for source in range(schedule.stages - 1)]
        x, dx = jax.lax.optimization_barrier((carry.x, carry.dx))
        dx = jax.lax.ppermute(dx, PIPELINE, [pair[::-1] for pair in down]) if trains else dx
        return carry._replace(x=jax.lax.ppermute(x, PIPELINE, down), dx=dx), None

    stashed = work.x if trains else None
    first = _Carry(
        x=_zeros(work.x),
        dx=_zeros(stashed),
        inputs=_zeros(stashed, unit_slots, counts[0]),
        d_outputs=_zeros(stashed, unit_slots),
        past=_zeros(work.kept, past_slots, counts[0], schedule.chunks),
        d_past=_zeros(work.kept if trains else None, counts[0], schedule.chunks, dtype=jnp.float32),
        sums=_zeros(jax.eval_shape(work.after, work.outer_tap, work.x, jnp.int32(0))[1]),
        d_outer=_zeros(work.outer_tap),
        d_layers=_zeros(work.layer_tap, counts[0]),
    )
    last, _ = jax.lax.scan(tick, first, table)
    return last.sums, last.d_outer, last.d_layers


class _Stage(NamedTuple):
    work: Work
    schedule: Schedule
    stage: jax.Array
    layers: jax.Array  # that this stage has
    trains: bool
    factor: jax.Array

    def forward(self, carry: _Carry, unit: jax.Array, slot: jax.Array, past_slot: jax.Array) -> _Carry:
        work, active, chunk = self.work, unit != IDLE, unit % self.schedule.chunks
        x = jax.lax.cond(active & (self.stage == 0), lambda: work.before(_zeros(work.outer_tap), unit), lambda: carry.x)

        def layer(index: jax.Array, state: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            x, inputs, past = state
            y, kept = work.block(_zeros(work.layer_tap), index, x, self._earlier(past, past_slot, index, chunk), unit)
            return (
                y,
                _put(inputs, (slot, index), x if self.trains else None),
                _put(past, (past_slot, index, chunk), kept),
            )

        x, inputs, past = self._over_layers(active, layer, (x, carry.inputs, carry.past))

        def finish(x: PyTree, unit: jax.Array, sums: PyTree, d_outer: PyTree, d_outputs: PyTree) -> tuple[PyTree, ...]:
            """The loss's own backward runs at once, so that nothing of it, such as logits, is kept."""
            if not self.trains:
                return _add(sums, work.after(work.outer_tap, x, unit)[1]), d_outer, d_outputs
            _, pull_back, part = jax.vjp(
                lambda tap, x: work.after(tap, x, unit), _zeros(work.outer_tap), x, has_aux=True
            )
            d_tap, dx = pull_back(self.factor)
            return _add(sums, part), _add(d_outer, d_tap), _put(d_outputs, (slot,), dx)

        sums, d_outer, d_outputs = _when(
            active & self._is_last, self._busy_share, finish, (x, unit), carry.sums, carry.d_outer, carry.d_outputs
        )
        return carry._replace(x=x, inputs=inputs, past=past, sums=sums, d_outer=d_outer, d_outputs=d_outputs)

    def backward(self, carry: _Carry, unit: jax.Array, slot: jax.Array, past_slot: jax.Array) -> _Carry:
        work, active, chunk = self.work, unit != IDLE, unit % self.schedule.chunks
        dx = jax.tree.map(functools.partial(jnp.where, self._is_last), _get(carry.d_outputs, (slot,)), carry.dx)

        def layer(done: jax.Array, state: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            dx, d_past, d_layers = state
            index = self.layers - 1 - done

            def block(tap: PyTree, x: PyTree, past: PyTree) -> tuple[PyTree, PyTree]:
                return work.block(tap, index, x, past, unit)

            past = self._earlier(carry.past, past_slot, index, chunk)
            (_, kept), pull_back = jax.vjp(block, _zeros(work.layer_tap), _get(carry.inputs, (slot, index)), past)
            # What the later chunks of this microbatch have added up for what this one kept. The last has none.
            later = jax.tree.map(lambda d: jnp.where(chunk == self.schedule.chunks - 1, 0, d), _get(d_past, (index,)))
            d_kept = jax.tree.map(lambda d, like: d.astype(like.dtype), _get(later, (chunk,)), kept)
            d_tap, dx, d_earlier = pull_back((dx, d_kept))
            d_layer = _add(_get(d_layers, (index,)), d_tap)
            return dx, _put(d_past, (index,), _add(later, d_earlier)), _put(d_layers, (index,), d_layer)

        dx, d_past, d_layers = self._over_layers(active, layer, (dx, carry.d_past, carry.d_layers))

        def begin(dx: PyTree, unit: jax.Array, d_outer: PyTree) -> tuple[PyTree]:
            _, pull_back = jax.vjp(lambda tap: work.before(tap, unit), _zeros(work.outer_tap))
            return (_add(d_outer, *pull_back(dx)),)

        (d_outer,) = _when(active & (self.stage == 0), self._busy_share, begin, (dx, unit), carry.d_outer)
        return carry._replace(dx=dx, d_past=d_past, d_layers=d_layers, d_outer=d_outer)

    @property
    def _is_last(self) -> jax.Array:
        return self.stage == self.schedule.stages - 1

    @property
    def _busy_share(self) -> float:
        """Of the ticks, those in which a stage runs a forward, or likewise a backward."""
        return self.schedule.microbatches * self.schedule.chunks / self.schedule.ticks

    def _over_layers(self, active: jax.Array, layer: Callable[..., PyTree], first: PyTree) -> PyTree:
        most = layers_per_stage(self.work.layers, self.schedule.stages)[0]
        return loop(active * self.layers, self._busy_share * most, layer, first)

    def _earlier(self, past: PyTree, slot: jax.Array, layer: jax.Array, chunk: jax.Array) -> PyTree:
        """What a layer kept of the chunks before this one, and zeros for the rest: a NaN under a mask still spreads."""
        is_earlier = jnp.arange(self.schedule.chunks) < chunk
        return jax.tree.map(
            lambda kept: jnp.where(is_earlier.reshape(-1, *[1] * (kept.ndim - 1)), kept, 0), _get(past, (slot, layer))
        )


def _when(
    condition: jax.Array,
    usual: float,
    function: Callable[..., tuple[PyTree, ...]],
    inputs: tuple[PyTree, ...],
    *trees: PyTree,
) -> tuple[PyTree, ...]:
    """`function(*inputs, *trees)` or else `trees`, as a loop of one turn or none.

    XLA updates a loop's arrays in place, and copies those that pass through a `cond`. But it moves whatever does
    not change out of a loop, to where every device would run it, so the inputs are tied to the counter.
    """

    def turn(counter: jax.Array, trees: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        return function(*jax.lax.optimization_barrier((counter, inputs))[1], *trees)

    return loop(condition.astype(jnp.int32), usual, turn, trees)


def _zeros(like: PyTree, *leading: int, dtype: Any = None) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), dtype or leaf.dtype), like)


def _add(tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, tree, other)


def _get(tree: PyTree, index: tuple[jax.Array, ...]) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _put(tree: PyTree, index: tuple[jax.Array, ...], values: PyTree) -> PyTree:
    def put(leaf: jax.Array, value: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice(leaf, value[(None,) * len(index)], (*index, *[jnp.int32(0)] * value.ndim))

    return jax.tree.map(put, tree, values)
