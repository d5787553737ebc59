"""The two ways in which a graph uses a matrix of weights: in a product, and as a table to look rows up in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from zerojax.graph.graph import Op, Value

DOTS = ("dot_general", "float8_dot")
PRODUCTS = (*DOTS, "conv_general_dilated", "ragged_dot_general")
RANKINGS = ("top_k", "approx_top_k", "argmax", "argmin", "sort")


class Product(NamedTuple):
    """A dot of an activation, `x`, and a weight."""

    op: Op
    side: int  # of the weight

    @property
    def weight(self) -> Value:
        return self.op.inputs[self.side]

    @property
    def x(self) -> Value:
        return self.op.inputs[1 - self.side]

    @property
    def result(self) -> Value:
        return self.op.outputs[0]

    @property
    def summed(self) -> dict[int, int]:
        """From each dim of the weight that is summed over, to that of `x`."""
        dims = self.op.params["dimension_numbers"][0]
        return dict(zip(dims[self.side], dims[1 - self.side], strict=True))

    @property
    def columns(self) -> dict[int, int]:
        """From each dim that the weight alone gives to the result, to the result's."""
        return free_dims(self.op)[self.side]

    @property
    def tokens(self) -> dict[int, int]:
        """The same for `x`."""
        return free_dims(self.op)[1 - self.side]


def product_of(op: Op | None) -> Product | None:
    """The parts of `op`, if it multiplies an activation by a weight."""
    if op and op.name in DOTS and all(value.size for value in op.inputs):
        for side in (0, 1):
            if op.inputs[side].sources and op.inputs[1 - side].is_activation:
                return Product(op, side)
    return None


def is_look_up(op: Op | None) -> bool:
    """Whether `op` takes whole rows of a table of weights, by ids that are not constants."""
    if not (op and op.name == "gather" and op.inputs[0].sources and op.inputs[1].is_activation):
        return False
    (table, ids), numbers = op.inputs, op.params["dimension_numbers"]
    takes_rows = table.ndim == 2 and tuple(op.params["slice_sizes"]) == (1, table.shape[1])
    by_first_dim = numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
    return takes_rows and by_first_dim and numbers.offset_dims == (ids.ndim - 1,)


def free_dims(dot: Op) -> list[dict[int, int]]:
    """For each operand of a dot, from the dims that it alone gives to the result, to the result's."""
    summed, batched = dot.params["dimension_numbers"]
    found, start = [], len(batched[0])
    for side, operand in enumerate(dot.inputs):
        free = [dim for dim in range(operand.ndim) if dim not in (*summed[side], *batched[side])]
        found.append({dim: start + index for index, dim in enumerate(free)})
        start += len(free)
    return found


def asks_for_precision(params: Mapping[str, Any]) -> bool:
    """Whether a product with these parameters asks for the highest precision, or names an algorithm."""
    precision = params["precision"]
    return precision is not None and (type(precision) is not tuple or jax.lax.Precision.HIGHEST in precision)
