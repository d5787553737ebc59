"""Runs a region on one tile of its long axis at a time.

The backward pass computes each tile again, unless the region has a `total`; see `zerojax.passes.summed_tiles`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.fusion.random_bits import bits_at, can_draw_in_part
from zerojax.fusion.regions import Region
from zerojax.graph.graph import Op, Value
from zerojax.graph.moves import elementwise_function, indexed_dims, move, moved_from
from zerojax.graph.operations import SUMMED_TILES
from zerojax.graph.picks import pick, picks_one_each
from zerojax.graph.rows import Digit

# Elements on a device. Tiles of logits are larger, since each reduces a gradient of the head across the devices.
_SCORES_AT_ONCE, _LOGITS_AT_ONCE = 2**26, 2**28
_FEWEST_TILES = 4
_FINISH: dict[str, Callable[..., jax.Array]] = {"reduce_sum": jnp.sum, "reduce_max": jnp.max, "reduce_min": jnp.min}


class Part(NamedTuple):
    """A tile's part of a value. The tile's position 0 is `offset` along the `axis`. Without one, it is all of it."""

    value: Value
    axis: Digit | None = None
    offset: int = 0


class Tiles:
    """The plan of one tile's work.

    Attributes:
        inputs: the values that `run` takes.
        obstacle: why the region cannot run in tiles, if it cannot.
    """

    def __init__(self, region: Region, shards: int, devices: int) -> None:
        """The long axis lies on so many `shards`, and a tile takes the same stretch of each, so that nothing moves."""
        self._region, self._shards, self.obstacle = region, shards, region.obstacle
        self._operands: dict[Part, list[Part]] = {}  # of what a tile computes, in order
        self._leaves: dict[Part, None] = {}
        self._results = [] if self.obstacle else [self._result(value) for value in region.exits]
        for part in self._results:
            self._plan(part)
        self.inputs = list({part.value: None for part in self._leaves})
        each = -(-max((part.axis.count for part in self._results if part.axis), default=1) // shards)
        size = max(op.outputs[0].size for op in region.products)
        at_once = devices * (_LOGITS_AT_ONCE if region.is_of_weights else _SCORES_AT_ONCE)
        fewest = min(each, max(_FEWEST_TILES, -(-size // at_once)))
        self.count = next((count for count in range(fewest, 2 * fewest) if each % count == 0), fewest)
        self._length = shards * -(-each // self.count)  # of a tile

    def run(self, arrays: Mapping[Value, Any], gather: Callable[[Value, Any], Any]) -> list[jax.Array]:
        """The region's exits. `gather` makes an array that every tile reads as whole as it has to be."""
        whole = {x: _reader(gather(x.value, arrays[x.value]), arrays[x.value]) for x in self._leaves if not x.axis}
        stacks = [self._stacked(part, arrays[part.value]) for part in self._leaves if part.axis]
        positions = self._stacked(
            Part(Value((), None), Digit(0, 1, self.count * self._length)), jnp.arange(self.count * self._length)
        )

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def on_a_tile(tile: tuple[jax.Array, list[jax.Array]]) -> list[jax.Array]:
            positions, pieces = jax.lax.optimization_barrier(tile)  # or JAX makes all the tiles' masks beforehand
            known = {part: read() for part, read in whole.items()}
            known |= zip((part for part in self._leaves if part.axis), pieces, strict=True)
            for part, operands in self._operands.items():
                known[part] = self._apply(part, operands, [known[each] for each in operands], positions)
            return [
                self._reduced(*each, known[each[1]]) for each in zip(self._region.exits, self._results, strict=True)
            ]

        if self._region.total:
            return self._summed(self._region.total, on_a_tile, (positions, stacks))
        results = jax.lax.map(on_a_tile, (positions, stacks))
        return list(map(self._joined, self._region.exits, self._results, results))

    def _summed(self, total: Value, on_a_tile: Callable[[Any], list[jax.Array]], tiles: Any) -> list[jax.Array]:
        """The exits of a region with a `total`, which the scan carries."""
        parts = dict(zip(self._region.exits, self._results, strict=True))
        axis = parts[total].axis
        assert axis

        def trip(so_far: jax.Array, tile: Any) -> tuple[jax.Array, list[jax.Array]]:
            results = dict(zip(parts, on_a_tile(tile), strict=True))
            terms = jnp.where(tile[0] < axis.count, results.pop(total).reshape(-1, self._length), 0)
            return so_far + terms.sum(), [*results.values()]

        with jax.named_scope(SUMMED_TILES):
            summed, stacks = jax.lax.scan(trip, jnp.zeros((), jnp.promote_types(total.dtype, jnp.float32)), tiles)
        others = map(jax.lax.stop_gradient, stacks)
        return [summed.astype(x.dtype) if x is total else self._joined(x, parts[x], next(others)) for x in parts]

    def _result(self, value: Value) -> Part:
        """A tile hands over a value itself, or if that has no long axis, its share of the array that is reduced."""
        if axis := self._region.reduced[value]:
            return Part(value, axis)
        assert value.producer
        source = value.producer.inputs[0]
        return Part(source, self._region.reduced.get(source) or self._region.axes[source][0])

    def _plan(self, part: Part) -> None:
        if part in self._operands or part in self._leaves:
            return
        value, op, region = part.value, part.value.producer, self._region
        is_inside = op and part.axis and (value in region.inner or value in region.axes)
        if op and not part.axis and value not in region.inner and _is_a_widened_view(value):
            self._plan(source := Part(op.inputs[0]))
            self._operands[part] = [source]
        elif op and is_inside and (operands := _operands(op, part)) is not None:
            for each in operands:
                self._plan(each)
            self._operands[part] = operands
        elif value in region.inner:
            self.obstacle = self.obstacle or f"{op and op.name} may combine its positions"
        else:
            self._leaves[part] = None

    def _stacked(self, part: Part, array: jax.Array) -> jax.Array:
        """With a first dim of tiles. The last position pads, since a function may have no derivative at zeros."""
        assert part.axis
        (dim, inner, count), padded = part.axis, self.count * self._length
        before, after = array.shape[:dim], array.shape[dim + 1 :]
        array = jax.lax.slice_in_dim(
            array.reshape(*before, -1, count, inner, *after),
            part.offset,
            min(count, part.offset + padded),
            axis=dim + 1,
        )
        if missing := padded - array.shape[dim + 1]:
            last = jax.lax.stop_gradient(jax.lax.slice_in_dim(array, -1, None, axis=dim + 1))
            array = jnp.concatenate([array, jnp.repeat(last, missing, dim + 1)], dim + 1)
        array = array.reshape(*array.shape[: dim + 1], self._shards, self.count, -1, *after)
        return jnp.moveaxis(array, dim + 2, 0).reshape(self.count, *before, -1, *after)

    def _joined(self, value: Value, part: Part, stack: jax.Array) -> jax.Array:
        assert part.axis and value.producer
        is_finished = part.value is value
        dim, inner = (part.axis.dim, part.axis.inner) if is_finished else (stack.ndim - 2, 1)
        before, after = stack.shape[1 : dim + 1], stack.shape[dim + 2 :]
        array = stack.reshape(self.count, *before, -1, self._shards, self._length // self._shards * inner, *after)
        array = jnp.moveaxis(array, 0, dim + 2).reshape(*before, -1, self.count * self._length, inner, *after)
        array = jax.lax.slice_in_dim(array, 0, part.axis.count, axis=dim + 1)
        return (
            array.reshape(value.shape)
            if is_finished
            else _FINISH[value.producer.name](array, (-3, -2, -1)).astype(value.dtype)
        )

    def _reduced(self, value: Value, part: Part, array: jax.Array) -> jax.Array:
        """Takes a reduction as far as the dim with the long axis, which goes last."""
        if part.value is value:
            return array
        assert part.axis and value.producer
        axes, (dim, inner, _) = value.producer.params["axes"], part.axis
        array = array.astype(jnp.promote_types(array.dtype, jnp.float32)) if value.is_float else array
        array = _FINISH[value.producer.name](array, [x for x in axes if x != dim], keepdims=True)
        array = jnp.moveaxis(array, dim, -1).reshape(*value.shape, -1, inner)
        return _FINISH[value.producer.name](array, -1)

    def _shape(self, part: Part) -> tuple[int, ...]:
        assert part.axis
        shape, (dim, _, count) = part.value.shape, part.axis
        return (*shape[:dim], shape[dim] // count * self._length, *shape[dim + 1 :])

    def _apply(self, part: Part, operands: list[Part], arrays: list[Any], positions: jax.Array) -> jax.Array:
        op, axis = part.value.producer, part.axis
        assert op
        if axis is None:
            return op.apply(*arrays)[0]
        shape = self._shape(part)
        if op.name == "gather" and picks_one_each(op) and operands[0].axis:
            return pick(op, *arrays).reshape(shape)

        def indices(dim: int) -> jax.Array:
            """Along one dim of the whole value, for each element of the part."""
            along = jnp.arange(shape[dim]) + 0 * positions[0]  # or JAX would keep it, whole, outside the loop
            if dim == axis.dim:
                starts = jnp.arange(0, part.value.shape[dim], axis.count * axis.inner)[:, None, None]
                taken = jnp.minimum(positions + part.offset, axis.count - 1)[:, None]
                along = (starts + taken * axis.inner + jnp.arange(axis.inner)).ravel()
            return jax.lax.broadcast_in_dim(along, shape, (dim,))

        if op.name == "iota":
            return indices(op.params["dimension"]).astype(part.value.dtype)
        if op.name == "random_bits":
            return bits_at(op, arrays[0], indices)
        if function := elementwise_function(op):
            return function(*arrays)
        if op.name in ("reduce_max", "reduce_min") and _has_derivative(part.value):
            # It finds the extreme's place by equality, which two fusions that round differently would miss.
            arrays = jax.lax.optimization_barrier(arrays)
        params, source = dict(op.params), operands[0].axis
        params |= {name: shape for name in ("shape", "new_sizes") if name in params}
        for name in ("start_indices", "limit_indices", "slice_sizes"):
            if source and name in params and not (op.name == "gather" and source.dim not in _sliced_dims(op)):
                size = 0 if name == "start_indices" else arrays[0].shape[source.dim]
                params[name] = (*params[name][: source.dim], size, *params[name][source.dim + 1 :])
        if source and source.dim in indexed_dims(op) and (ids := operands[1].axis):  # as in x[arange(len(x)), labels]
            in_tile = jax.lax.broadcasted_iota(arrays[1].dtype, arrays[1].shape[:-1], ids.dim)
            arrays[1] = arrays[1].at[..., indexed_dims(op).index(source.dim)].set(in_tile)
        return dataclasses.replace(op, params=params).apply(*arrays)[op.outputs.index(part.value)]


def _operands(op: Op, part: Part) -> list[Part] | None:
    """The parts of its inputs from which `op` computes a part of its result, if it can."""
    assert part.axis
    if op.name == "random_bits" and not can_draw_in_part(op):
        return None
    if (axes := moved_from(op, part.value, part.axis)) is None:
        return None
    if axes and axes[0] and axes[0].dim in indexed_dims(op):
        whole = Digit(axes[0].dim, 1, op.inputs[0].shape[axes[0].dim])
        if not (axes[1] and isinstance(move(op, 0, (whole,), part.value)[0], Digit)):
            return None
    offset = part.offset + (op.params["start_indices"][part.axis.dim] if op.name == "slice" else 0)
    return [Part(value, axis, offset) if axis else Part(value) for value, axis in zip(op.inputs, axes, strict=True)]


def _is_a_widened_view(value: Value) -> bool:
    """Whether it is a cast of a narrower array, which each tile can take for itself so that no wide copy is made."""
    while (op := value.producer) and op.name == "transpose":
        value = op.inputs[0]
    is_cast = op is not None and op.name == "convert_element_type" and op.inputs[0].is_float
    return bool(op and is_cast and op.inputs[0].nbytes < value.nbytes)


def _has_derivative(value: Value, depth: int = 4) -> bool:
    """False if a `stop_gradient` soon follows on every path."""
    readers = [op for op in value.consumers if op.name != "stop_gradient"]
    later = (_has_derivative(out, depth - 1) for op in readers for out in op.outputs)
    return value.is_float and (value.is_output or not depth or any(later))


def _sliced_dims(gather: Op) -> list[int]:
    numbers = gather.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return [dim for dim in range(gather.inputs[0].ndim) if dim not in dropped]


def _reader(gathered: Any, array: Any) -> Callable[[], jax.Array]:
    """Reads `gathered` within a tile. The tiles' gradients add up in float32, sharded as `array` is."""
    if not jnp.issubdtype(jnp.result_type(array), jnp.floating) or not jnp.ndim(array):
        return lambda: gathered
    wide = jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))  # which is never computed
    return functools.partial(_with_gradient_of, jax.lax.stop_gradient(gathered), wide)


@jax.custom_jvp
def _with_gradient_of(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    return narrow


_with_gradient_of.defjvp(lambda primals, tangents: (primals[0], tangents[1].astype(primals[0].dtype)))
