"""Runs a loss's graph with each layer under `jax.checkpoint`, gathering its weights only while it runs.

Consecutive pieces that are the same function become one `scan` over their stacked weights, which keeps the program
small and lets XLA gather the next layer's weights while this one runs.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.config.schema import LayersConfig
from zerojax.offload.reading import layer_reader, with_grad_sink
from zerojax.params.spec import ParamSpec, ParamSpecs
from zerojax.pipeline.remat import layer_input, remat_policy
from zerojax.sharding.hints import constrain, constrain_rows
from zerojax.tracing.autocast import PRODUCTS
from zerojax.tracing.graph import Evaluator, Graph, Op, Value, sliced_from
from zerojax.tracing.pieces import Piece, are_the_same
from zerojax.trees import Arrays, PyTree

# Bytes on a device. The backward pass frees each scan's stacked weights before it makes the next one's gradients, so
# the copy costs no more than this.
_LARGEST_STACK = 2**30


def shard_by_rows(array: Any, rows: int) -> Any:
    """Shards the dim that holds a microbatch's `rows`, alone or merged with the dims after it."""
    shape = jnp.shape(array)
    if rows > 1 and rows in shape[:2]:
        return constrain_rows(array, shape.index(rows))
    return constrain_rows(array, 0) if rows > 1 and len(shape) > 1 and shape[0] % rows == 0 else array


def keeping_rows_sharded(known: Mapping[Value, Any], rows: int) -> Evaluator:
    """An evaluator under which XLA moves the weights of a product or a look-up, and not its activations."""

    def finish(op: Op, result: Any) -> Any:
        reads_weights = not all(value.uses_batch for value in op.inputs[:2]) and op.outputs[0].uses_batch
        return shard_by_rows(result, rows) if reads_weights and op.name in (*PRODUCTS, "gather") else result

    return Evaluator(known, finish)


def gather_weight(value: Value, weight: jax.Array, params: ParamSpecs) -> jax.Array:
    """All-gathers a `weight` over the ZeRO group. If it has the dims of a parameter, it keeps their tensor split."""
    alike = (params[source.path] for source in sorted(value.sources, key=str))
    dims = next((x.dims[-weight.ndim :] for x in alike if x.shape[-weight.ndim :] == weight.shape), ())
    return constrain(weight, *dims)


def is_trained(value: Value, params: ParamSpecs) -> bool:
    def is_source_trained(path: str, index: int | None) -> bool:
        update = params[path].update
        by_layer = update.is_per_layer and index is not None and value.producer and value.producer.inputs[0].param
        return update.trainable and bool(not by_layer or update.scales[index].any())

    return any(is_source_trained(source.path, source.index) for source in value.sources)


def group_into_scans(pieces: list[Piece], params: ParamSpecs) -> Iterator[list[Piece]]:
    """Groups consecutive pieces that one scan can run. Frozen layers are apart, so they may need no backward pass."""

    def kind(piece: Piece) -> Hashable:
        return piece.repeat, piece.signature, tuple(is_trained(value, params) for value in piece.inputs)

    for _, group in itertools.groupby(pieces, key=kind):
        equal = list(group)
        weights = [values for values in zip(*(piece.inputs for piece in equal), strict=True) if values[0].sources]
        if _carried(equal) is not None and all(_can_be_stacked(values, params) for values in weights):
            scans = math.ceil(sum(_bytes_to_stack(values, params) for values in weights) / _LARGEST_STACK)
            length = math.ceil(len(equal) / max(scans, 1))
            yield from (equal[start : start + length] for start in range(0, len(equal), length))
        else:
            yield from ([piece] for piece in equal)


def _bytes_to_stack(values: tuple[Value, ...], params: ParamSpecs) -> int:
    """On each device."""
    if sliced_from(values) or are_the_same(values):
        return 0
    held = (params[source.path].placements for value in values for source in value.sources)
    return sum((each.working or each.master).bytes_per_device(values[0].aval.dtype) for each in held)


def _can_be_stacked(values: tuple[Value, ...], params: ParamSpecs) -> bool:
    """Stacking copies the weights, which is cheap only for shards that are on the devices."""
    if sliced_from(values) or are_the_same(values):
        return True
    held = [params[source.path].placements for value in values for source in value.sources]
    if any(each.master.host and not each.working for each in held):
        return False
    return all(any((each.working or each.master).axes) or not any(each.update.axes) for each in held) and (
        held[0].master.sharding.mesh.size > 1
    )


def _is_whole_with_a_sharded_gradient(param: ParamSpec) -> bool:
    held = param.placements
    return param.update.trainable and not any((held.working or held.master).axes) and any(held.accumulator.axes)


def _carried(pieces: list[Piece]) -> dict[int, int] | None:
    """For each input that comes from the piece before, its position there. None if values pass in any other way."""
    made, carried = set().union(*(piece.made for piece in pieces)), {}
    for slot, values in enumerate(zip(*(piece.inputs for piece in pieces), strict=True)):
        if not made.isdisjoint(values):
            positions = {earlier.made.get(value) for earlier, value in zip(pieces, values[1:], strict=False)}
            if len(positions) > 1 or (position := positions.pop()) is None:
                return None
            carried[slot] = position
    return carried


def _stacked_results(pieces: list[Piece], carried: set[int]) -> list[int]:
    """The positions of the results that a scan must keep from every trip, such as skips and batch statistics."""
    inside = {op for piece in pieces for op in piece.ops}

    def is_only_carried(piece: Piece, value: Value) -> bool:
        stays_inside = inside.issuperset(value.consumers) and not value.is_output
        return piece.made[value] in carried and (stays_inside or piece is pieces[-1])

    return sorted({piece.made[x] for piece in pieces for x in piece.results if not is_only_carried(piece, x)})


@dataclasses.dataclass(frozen=True)
class LayerRunner:
    """Runs pieces for a microbatch of `rows` rows. `masters` are read if the weights are in host memory."""

    config: LayersConfig
    params: ParamSpecs
    masters: Arrays
    compute_dtype: np.dtype
    rows: int

    def run(self, graph: Graph, pieces: list[Piece], known: Mapping[Value, Any]) -> PyTree:
        """The graph's outputs, from the arrays for its inputs."""
        evaluator = keeping_rows_sharded(known, self.rows)
        group_of = {op: group for group in group_into_scans(pieces, self.params) for p in group for op in p.ops}
        done: set[Piece] = set()
        for op in (op for op in graph.ops if op.is_anchored):
            if (group := group_of.get(op)) is None:
                evaluator.run(op)
            elif group[0] not in done:
                done.add(group[0])
                evaluator.known |= self._scan(group, evaluator) if len(group) > 1 else self._alone(group[0], evaluator)
        return evaluator(graph.outputs)

    def _alone(self, piece: Piece, outer: Evaluator) -> dict[Value, Any]:
        flowing = [value for value in piece.inputs if value.is_activation and value.uses_weights]
        on_host = [value.param for value in piece.inputs if value.param and self._is_on_host(value)]

        def layer(arrays: list[Any]) -> list[jax.Array]:
            inputs, masters = dict(zip(piece.inputs, arrays, strict=True)), {x: self.masters[x] for x in on_host}
            activations = [layer_input(inputs[value], self.config.offload) for value in flowing]
            if masters:  # or XLA would start all the layers' transfers at the beginning of the step
                masters, activations = jax.lax.optimization_barrier((masters, activations))
            inputs |= zip(flowing, activations, strict=True)
            inputs |= {value: self._own_copy(value, x, masters) for value, x in inputs.items() if value.sources}
            if masters:  # transposed, this makes XLA finish a layer's weight gradients before it goes to the next layer
                tied = flowing + [
                    value for value in inputs if value.param in masters and is_trained(value, self.params)
                ]
                inputs |= zip(tied, jax.lax.optimization_barrier([inputs[value] for value in tied]), strict=True)
            return self._run(piece, inputs, [piece.made[value] for value in piece.results])

        results = jax.checkpoint(layer, policy=self._policy(piece))(outer(piece.inputs))
        return dict(zip(piece.results, results, strict=True))

    def _own_copy(self, value: Value, weight: jax.Array, on_host: Arrays) -> jax.Array:
        """Without the barrier, the partitioner gathers the weight once, outside the checkpoint, and keeps it."""
        if value.param:
            param = self.params[value.param]
            if value.param not in on_host and _is_whole_with_a_sharded_gradient(param):
                return weight  # behind a barrier, its gradient would be all-reduced and then sliced
            if value.param in on_host:
                weight = with_grad_sink(param.cast(on_host[value.param], self.compute_dtype), weight)
            weight = (param.placements.working or param.placements.master).constrain(weight)
        return jax.lax.optimization_barrier(weight)

    def _scan(self, pieces: list[Piece], outer: Evaluator) -> dict[Value, Any]:
        first, last, carried = pieces[0], pieces[-1], _carried(pieces) or {}
        by_slot = dict(enumerate(zip(*(piece.inputs for piece in pieces), strict=True)))
        shared = {slot: outer(x[0]) for slot, x in by_slot.items() if slot not in carried and are_the_same(x)}
        stacked = {slot: self._stack(x, outer) for slot, x in by_slot.items() if slot not in carried | shared}
        read_layer = self._stack_reader({slot: by_slot[slot] for slot in stacked})

        kept = _stacked_results(pieces, set(carried.values()))

        @functools.partial(jax.checkpoint, policy=self._policy(first), prevent_cse=False)
        def layer(carry: list[jax.Array], own: tuple[dict[int, Any], jax.Array]) -> tuple[list[Any], list[Any]]:
            arrays = shared | read_layer(*own)
            arrays |= {slot: layer_input(x, self.config.offload) for slot, x in zip(carried, carry, strict=True)}
            inputs = {first.inputs[slot]: array for slot, array in arrays.items()}
            results = self._run(first, inputs, [*carried.values(), *kept])
            return results[: len(carried)], results[len(carried) :]

        # On GPUs, XLA peels the first layer's backward pass off the loop. Fused into an embedding's gradient, it would
        # keep all the layers' inputs alive beside that gradient.
        start = [jax.lax.optimization_barrier(shard_by_rows(outer(first.inputs[slot]), self.rows)) for slot in carried]
        carry, stacks = jax.lax.scan(layer, start, (stacked, jnp.arange(len(pieces))))
        finals, by_position = dict(zip(carried.values(), carry, strict=True)), dict(zip(kept, stacks, strict=True))
        results = {value: finals[last.made[value]] for value in last.results if last.made[value] in finals}
        for index, piece in enumerate(pieces):
            wanted = (value for value in piece.results if piece.made[value] in by_position and value not in results)
            results |= {value: by_position[piece.made[value]][index] for value in wanted}
        return results

    def _stack(self, values: tuple[Value, ...], outer: Evaluator) -> jax.Array:
        stack = outer.stack(values)
        if path := values[0].param:
            held = self.params[path].placements.working or self.params[path].placements.master
            stack = held.stacked(stack.shape).constrain(stack)
        return jax.lax.stop_gradient(stack) if values[0].sources and not is_trained(values[0], self.params) else stack

    def _stack_reader(self, stacked: dict[int, tuple[Value, ...]]) -> Any:
        """From a trip's slices and number to its inputs, with the model's own stacks read from host memory."""
        on_host = {
            slot: (whole[0].param, whole[1])
            for slot, values in stacked.items()
            if (whole := sliced_from(values)) and whole[0].param and self._is_on_host(whole[0])
        }

        def read(arrays: dict[int, Any], trip: jax.Array) -> dict[int, Any]:
            for slot, (path, start) in on_host.items():
                if reader := layer_reader({path: self.params[path]}, self.masters, self.compute_dtype):
                    arrays = arrays | {slot: reader({path: arrays[slot]}, start + trip)[path]}
            return arrays

        return read

    def _run(self, piece: Piece, inputs: dict[Value, Any], positions: list[int]) -> list[jax.Array]:
        inputs = {value: gather_weight(value, x, self.params) if value.sources else x for value, x in inputs.items()}
        made, results = list(piece.made), piece.run(keeping_rows_sharded(inputs, self.rows), positions)
        return [
            shard_by_rows(result, self.rows) if made[position].uses_batch else result
            for position, result in zip(positions, results, strict=True)
        ]

    def _is_on_host(self, value: Value) -> bool:
        held = (self.params[source.path].placements for source in value.sources)
        return any(each.master.host and not each.working for each in held)

    def _policy(self, piece: Piece) -> Any:
        # With `none`, the backward pass would keep every layer that was read from the host.
        is_fetched = self.config.remat == "none" and any(map(self._is_on_host, piece.inputs))
        return remat_policy("dots" if is_fetched else self.config.remat, self.config.offload)
