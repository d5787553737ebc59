"""Runs one stage's column of a schedule.

It is one `scan` over the ticks with explicit `vjp`s, so the program's size does not depend on the number
of microbatches, and only the units in flight hold memory. A forward keeps each layer's input and the
residuals that its remat policy names, and the backward computes the rest again.

A stage that is idle, or has fewer layers, makes fewer trips through its layer loop, and only the first and last
stage enter the loops that hold what comes before and after the blocks. Activations pass between stages outside all of
those loops: a forward's while the backward runs, and a backward's during the next forward. With virtual stages they
pass round a ring, and the table also says which of its runs of layers a stage takes a unit through.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from zerojax.compiler.loops import loop, run_if
from zerojax.loss import LossSums
from zerojax.metrics import combine, neutral
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.assignment import LayerAssignment
from zerojax.pipeline.block import Block, ResultShapes, Work
from zerojax.pipeline.schedules import IDLE, Schedule
from zerojax.sharding.hints import constrain, shard_tokens, token_dims

_NEVER = 1e-6  # trips. With none at all, a label would look like a missing one


class Accumulators(NamedTuple):
    """How the gradient of each trained weight is sharded within a stage, and the dtype in which it is added up."""

    outer: Mapping[str, PartitionSpec]
    stacked: Mapping[str, PartitionSpec]
    dtype: DTypeLike


class _Entry(NamedTuple):
    """What a stage does in one phase of a tick. A table without virtual stages has only the first three."""

    unit: jax.Array
    slot: jax.Array
    past_slot: jax.Array  # its microbatch's
    virtual: jax.Array | int = 0
    loss_slot: jax.Array | None = None
    arrives_in: jax.Array | None = None  # the place in the queue for what the last tick passed on
    waits_in: jax.Array | None = None  # the place in the queue of this unit's input

    @property
    def output_slot(self) -> jax.Array:
        return self.slot if self.loss_slot is None else self.loss_slot


class _Carry(NamedTuple):
    x: PyTree  # from the stage before
    dx: PyTree  # for the stage before
    queues: tuple[PyTree, PyTree]  # [ticks, ...]: the last few x and dx, if any unit waits between two rounds
    inputs: PyTree  # [slots, layers of a run, ...]: each layer's input, for the units in flight
    residuals: list[jax.Array]  # [slots, layers of a run, ...]
    d_outputs: PyTree  # [slots, ...]: on the last stage, the loss's gradient for the units in flight
    past: PyTree  # [slots, layers of a run, chunks, ...]: what the chunks of the microbatches in flight kept
    d_past: PyTree  # [layers, chunks, ...], float32: its gradient, for the one microbatch going backward in each layer
    sums: LossSums
    block_sums: LossSums | None
    d_outer: Arrays
    d_stacked: Arrays  # [layers, ...]


class Stage(NamedTuple):
    work: Work
    schedule: Schedule
    number: jax.Array
    assignment: LayerAssignment
    outer: Arrays
    stacked: Arrays  # this stage's layers
    places: Mapping[str, np.ndarray]  # [layers]: where each lies in a stack, unless the assignment says that
    accumulators: Accumulators
    factor: jax.Array  # the gradients are of this times the loss's total
    offload: bool  # whether the layers' inputs wait for the backward pass in host memory
    busiest: int  # the stage whose trips through the loops a plan counts

    def run(
        self, shapes: ResultShapes, shift: Callable[[PyTree, int], PyTree]
    ) -> tuple[LossSums, LossSums | None, Arrays, Arrays]:
        """This stage's part of the loss's sums, the blocks' sums, the outer gradients and the layers' gradients.

        `shift` passes arrays to the next stage, or with -1 to the one before.
        """
        schedule, layers, accumulators = self.schedule, int(self.assignment.counts.max()), self.accumulators
        unit_slots, *by_unit = schedule.slots(1)
        past_slots, *by_microbatch = schedule.slots(schedule.chunks)
        fields: list[Any] = [(schedule.forward, schedule.backward), by_unit, by_microbatch]
        loss_slots, waits = unit_slots, np.array(schedule.waits())
        queue_length = int(waits.max()) + 1
        if schedule.virtual_stages > 1:
            loss_slots, *by_loss = schedule.loss_slots()
            now = np.indices(waits.shape)[1]
            fields += [(schedule.forward_virtual, schedule.backward_virtual), by_loss]
            fields += [now % queue_length, (now - waits) % queue_length]
        table = jnp.array(np.array(fields, np.int32))[..., self.number].T  # [ticks, forward and backward, `_Entry`]

        def tick(carry: _Carry, row: jax.Array) -> tuple[_Carry, None]:
            dx = shard_tokens(shift(carry.dx, -1))
            carry = self._forward(carry, _Entry(*row[0]), block)
            x, dx = jax.lax.optimization_barrier((carry.x, dx))
            carry = carry._replace(x=shard_tokens(shift(x, 1)), dx=dx)
            return self._backward(carry, _Entry(*row[1]), block) if schedule.has_backward else carry, None

        def zero_grads(weights: Arrays, specs: Mapping[str, PartitionSpec]) -> Arrays:
            return _sharded(_zeros({path: weights[path] for path in specs}, dtype=accumulators.dtype), specs)

        x, kept, sums, block_sums = shapes
        dx, d_kept = (x, kept) if schedule.has_backward else (None, None)
        block = Block(self.work, self.stacked, accumulators.stacked, shapes, schedule, self.factor)
        first = _Carry(
            x=_zero_activations(x),
            dx=_zero_activations(dx),
            queues=_zero_activations((x, dx) if queue_length > 1 else (None, None), queue_length),
            inputs=self._moved(_zero_activations(dx, unit_slots, layers), jax.memory.Space.Host),
            residuals=_zeros(block.residuals, unit_slots, layers),
            d_outputs=_zero_activations(dx, loss_slots),
            past=_zeros(kept, past_slots, layers, schedule.chunks),
            d_past=_zeros(d_kept, self.assignment.shard_size, schedule.chunks, dtype=jnp.float32),
            sums=neutral(sums),
            block_sums=neutral(block_sums),
            d_outer=zero_grads(self.outer, accumulators.outer),
            d_stacked=zero_grads(self.stacked, accumulators.stacked),
        )
        last, _ = jax.lax.scan(tick, first, table)
        return last.sums, last.block_sums, last.d_outer, last.d_stacked

    def _forward(self, carry: _Carry, entry: _Entry, block: Block) -> _Carry:
        unit, slot, past_slot = entry[:3]
        work, chunk, has_backward = self.work, unit % self.schedule.chunks, self.schedule.has_backward
        x, queue = _through_queue(carry.x, carry.queues[0], entry)
        x = self._on_run(0, entry, lambda inputs, _: work.before(*inputs), (self.outer, unit), x)

        to_host = functools.partial(self._moved, space=jax.memory.Space.Host)

        def layer(index: jax.Array, state: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            x, inputs, residuals, past, block_sums = state
            earlier = self._earlier_chunks(past, past_slot, index, chunk)
            weights = jax.tree.map(_get, self.stacked, self._places(entry, index, self._place(entry, index)))
            y, kept, sums, own = block.forward(weights, x, earlier, self._layer(entry, index), unit)
            inputs = _put(inputs, x if has_backward else None, slot, index, move=to_host)
            return (
                y,
                inputs,
                _put(residuals, own, slot, index),
                _put(past, kept, past_slot, index, chunk),
                combine(block_sums, sums),
            )

        state = x, carry.inputs, carry.residuals, carry.past, carry.block_sums
        x, inputs, residuals, past, block_sums = self._over_layers(entry, layer, state)

        def finish(inputs: tuple[PyTree, ...], state: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            """The loss's own backward runs at once, so that nothing of it, such as logits, is kept."""
            (outer, x, unit), (sums, d_outer, d_outputs) = inputs, state
            if not has_backward:
                return combine(sums, work.after(outer, x, unit)), d_outer, d_outputs

            def total(trained: Arrays, x: PyTree) -> tuple[jax.Array, LossSums]:
                own = work.after(outer | trained, x, unit)
                return own.total, own

            _, pull_back, own = jax.vjp(total, {path: outer[path] for path in d_outer}, x, has_aux=True)
            grads, dx = pull_back(self.factor)
            sums, d_outer = combine(sums, own), self._accumulate_outer(d_outer, grads)
            return sums, d_outer, _put(d_outputs, shard_tokens(dx), entry.output_slot)

        sums, d_outer, d_outputs = self._on_run(
            self._last_run, entry, finish, (self.outer, x, unit), (carry.sums, carry.d_outer, carry.d_outputs)
        )
        return carry._replace(queues=(queue, carry.queues[1]), residuals=residuals)._replace(
            x=x, inputs=inputs, past=past, sums=sums, block_sums=block_sums, d_outer=d_outer, d_outputs=d_outputs
        )

    def _backward(self, carry: _Carry, entry: _Entry, block: Block) -> _Carry:
        unit, slot, past_slot = entry[:3]
        work, chunk, is_last = self.work, unit % self.schedule.chunks, self._run(entry) == self._last_run
        dx, queue = _through_queue(carry.dx, carry.queues[1], entry)
        dx = jax.tree.map(functools.partial(jnp.where, is_last), _get(carry.d_outputs, entry.output_slot), dx)

        def layer(done: jax.Array, state: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
            dx, d_past, d_stacked = state
            index = self._own_layers(entry) - 1 - done
            place = self._place(entry, index)
            places = self._places(entry, index, place)
            weights = jax.tree.map(_get, self.stacked, places)
            x = _get(carry.inputs, slot, index, move=functools.partial(self._moved, space=jax.memory.Space.Device))
            earlier = self._earlier_chunks(carry.past, past_slot, index, chunk)
            # What the later chunks of this microbatch have added up for what this one kept. The last has none.
            later = jax.tree.map(lambda d: jnp.where(chunk == self.schedule.chunks - 1, 0, d), _get(d_past, place))
            arguments, residuals = (
                (weights, x, earlier, self._layer(entry, index), unit),
                _get(carry.residuals, slot, index),
            )
            grads, dx, d_earlier = block.backward(arguments, residuals, dx, _get(later, chunk))
            d_past = _put(d_past, _add(later, d_earlier), place)
            return shard_tokens(dx), d_past, self._accumulate_layer(d_stacked, grads, places)

        dx, d_past, d_stacked = self._over_layers(entry, layer, (dx, carry.d_past, carry.d_stacked))

        def begin(inputs: tuple[PyTree, ...], d_outer: Arrays) -> Arrays:
            outer, dx, unit = inputs
            trained = {path: outer[path] for path in d_outer}
            _, pull_back = jax.vjp(lambda trained: work.before(outer | trained, unit), trained)
            return self._accumulate_outer(d_outer, *pull_back(dx))

        d_outer = self._on_run(0, entry, begin, (self.outer, dx, unit), carry.d_outer)
        queues = carry.queues[0], queue
        return carry._replace(dx=dx, queues=queues, d_past=d_past, d_stacked=d_stacked, d_outer=d_outer)

    def _moved(self, tree: PyTree, space: Any) -> PyTree:
        return jax.device_put(tree, space) if self.offload else tree

    def _accumulate_outer(self, totals: Arrays, grads: Arrays) -> Arrays:
        specs = self.accumulators.outer
        return _sharded(_add(totals, _sharded(grads, specs)), specs)

    def _accumulate_layer(self, totals: Arrays, grads: Arrays, places: Arrays) -> Arrays:
        specs, places = self.accumulators.stacked, {path: places[path] for path in totals}
        grads = _sharded(grads, {path: PartitionSpec(*spec[1:]) for path, spec in specs.items()})
        return _sharded(jax.tree.map(_put, totals, _add(jax.tree.map(_get, totals, places), grads), places), specs)

    @property
    def _is_interleaved(self) -> bool:
        return self.schedule.virtual_stages > 1

    @property
    def _last_run(self) -> int:
        return self.schedule.stages * self.schedule.virtual_stages - 1

    def _run(self, entry: _Entry) -> jax.Array:
        """Which of the model's runs of layers the entry goes through."""
        return entry.virtual * self.schedule.stages + self.number if self._is_interleaved else self.number

    def _own_layers(self, entry: _Entry) -> jax.Array:
        return jnp.array(self.assignment.counts.T.ravel().tolist())[self._run(entry)]

    def _layer(self, entry: _Entry, index: jax.Array) -> jax.Array:
        """Which of the model's layers is at `index` in the entry's run."""
        if self._is_interleaved or self.assignment.lengths:
            return jnp.array(self.assignment.firsts.T.ravel(), jnp.int32)[self._run(entry)] + index
        return self.number * self.assignment.shard_size + index

    def _place(self, entry: _Entry, index: jax.Array) -> jax.Array:
        """Where the assignment puts that layer in a stack."""
        places = jnp.array(self.assignment.places % self.assignment.shard_size, jnp.int32)
        return places[self._layer(entry, index)] if self._is_interleaved else index

    def _places(self, entry: _Entry, index: jax.Array, place: jax.Array) -> Arrays:
        """Where that layer lies in each of `stacked`, given its `_place`."""
        own = {path: jnp.array(places)[self._layer(entry, index)] for path, places in self.places.items()}
        return dict.fromkeys(self.stacked, place) | own

    @property
    def _busy_share(self) -> float:
        """The share of the ticks in which a virtual stage runs a forward, or equally a backward."""
        return self.schedule.microbatches * self.schedule.chunks / self.schedule.ticks

    def _on_run(self, run: int, entry: _Entry, function: Callable[..., Any], inputs: Any, state: Any) -> Any:
        """`function(inputs, state)` if the entry takes a unit through that run of layers, and otherwise `state`."""
        is_there = (entry.unit != IDLE) & (self._run(entry) == run)
        is_counted = run % self.schedule.stages == self.busiest
        return run_if(is_there, function, inputs, state, probability=self._busy_share if is_counted else _NEVER)

    def _over_layers(self, entry: _Entry, layer: Callable[..., PyTree], state: PyTree) -> PyTree:
        trips = jnp.where(entry.unit == IDLE, 0, self._own_layers(entry))
        return loop(trips, self._busy_share * self.assignment.counts[self.busiest].sum(), layer, state)

    def _earlier_chunks(self, past: PyTree, slot: jax.Array, layer: jax.Array, chunk: jax.Array) -> PyTree:
        """What a layer kept of the chunks before this one, and zeros for the rest: a NaN under a mask still spreads."""
        is_earlier = jnp.arange(self.schedule.chunks) < chunk
        return jax.tree.map(
            lambda kept: jnp.where(is_earlier.reshape(-1, *[1] * (kept.ndim - 1)), kept, 0), _get(past, slot, layer)
        )


def _through_queue(arrived: PyTree, queue: PyTree, entry: _Entry) -> tuple[PyTree, PyTree]:
    """The input of the entry's unit, and the queue with what has just `arrived` in it."""
    if entry.arrives_in is None or entry.waits_in is None or queue is None:
        return arrived, queue
    queue = _put(queue, arrived, entry.arrives_in)
    return shard_tokens(_get(queue, entry.waits_in)), queue


def _zeros(like: PyTree, *leading: int, dtype: Any = None) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), dtype or leaf.dtype), like)


def _zero_activations(like: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: constrain(_zeros(x, *leading), *[None] * len(leading), *token_dims(x.shape)), like)


def _sharded(arrays: Arrays, specs: Mapping[str, PartitionSpec]) -> Arrays:
    return {path: jax.lax.with_sharding_constraint(array, specs[path]) for path, array in arrays.items()}


def _add(tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda total, part: total + part.astype(total.dtype), tree, other)


def _get(tree: PyTree, *index: jax.Array, move: Callable[[Any], Any] = lambda leaf: leaf) -> PyTree:
    """`move` takes the slice out of the tree's memory space."""

    def get(leaf: jax.Array) -> jax.Array:
        rest = leaf.shape[len(index) :]
        sliced = jax.lax.dynamic_slice(leaf, (*index, *[jnp.int32(0)] * len(rest)), (*[1] * len(index), *rest))
        return move(sliced).reshape(rest)

    return jax.tree.map(get, tree)


def _put(tree: PyTree, values: PyTree, *index: jax.Array, move: Callable[[Any], Any] = lambda leaf: leaf) -> PyTree:
    """`move` takes the slice into the tree's memory space."""

    def put(leaf: jax.Array, value: jax.Array) -> jax.Array:
        start = (*index, *[jnp.int32(0)] * value.ndim)
        return jax.lax.dynamic_update_slice(leaf, move(value[(None,) * len(index)]), start)

    return jax.tree.map(put, tree, values)
