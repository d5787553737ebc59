"""Follows all the axes of attention's scores at once, by name."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from zerojax.graph.dims import is_reshape
from zerojax.graph.graph import Op, Value
from zerojax.graph.moves import moved_from
from zerojax.graph.rows import Digit

ROWS, QUERIES, KEYS, WIDTH = "rows", "queries", "keys", "width"  # any other axis is one of heads


class Unproven(Exception):
    """Its message says what stands between a region and the fused kernel."""


class Placed(NamedTuple):
    """A value, and where it has each axis. It is the same all along those that it lacks."""

    value: Value
    axes: Mapping[Hashable, Digit]

    def operands(self) -> list["Placed"]:
        op = self.value.producer
        assert op
        found = {name: moved_from(op, self.value, digit) for name, digit in self.axes.items()}
        if any(digits is None for digits in found.values()):
            raise Unproven(f"{op.name} rearranges its arrays")
        return [
            Placed(value, {name: digit for name, digits in found.items() if digits and (digit := digits[index])})
            for index, value in enumerate(op.inputs)
        ]

    def origin(self) -> "Placed":
        """Back through the operations that only move or repeat elements, as far as the axes can be followed."""
        placed = self
        while only_moves(placed.value.producer):
            try:
                (placed,) = placed.operands()
            except Unproven:
                break
        return placed

    def arranged(self, array: jax.Array, *dims: Sequence[Hashable]) -> jax.Array:
        """The value's `array` with one dim for each of these groups of axes."""
        order = self._order()
        array = jnp.reshape(array, [self.axes[name].count for name in order])
        array = array.transpose([order.index(name) for group in dims for name in group if name in order])
        return array.reshape([math.prod(self.axes[name].count for name in group if name in order) for group in dims])

    def restored(self, array: jax.Array, names: Sequence[Hashable]) -> jax.Array:
        """The reverse, for an `array` whose elements run through the axes in the order of these `names`."""
        names = [name for name in names if name in self.axes]
        array = array.reshape([self.axes[name].count for name in names])
        return array.transpose([names.index(name) for name in self._order()]).reshape(self.value.shape)

    def _order(self) -> list[Hashable]:
        return sorted(self.axes, key=lambda name: (self.axes[name].dim, -self.axes[name].inner))


def only_moves(op: Op | None) -> bool:
    return op is not None and (is_reshape(op) or op.name in ("broadcast_in_dim", "transpose", "copy"))
