"""Computes in NumPy the values of a graph that constants decide, such as indices and masks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from zerojax.graph.graph import Op, Value


def is_known(value: Value) -> bool:
    """Whether it is a constant whose elements can be read here."""
    if isinstance(value.constant, jax.Array):
        is_data = not (
            isinstance(value.constant, jax.core.Tracer) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
        )
        return is_data and value.constant.is_fully_addressable
    return value.constant is not None


def computed(value: Value) -> np.ndarray | None:
    """Its elements, if simple operations make them from constants."""
    if is_known(value):
        return np.asarray(value.constant)
    op = value.producer
    if op is None or value.uses_weights or value.is_activation or not (op.name in _MOVES or op.name in ARITHMETIC):
        return None
    inputs = [computed(each) for each in op.inputs]
    if any(each is None for each in inputs):
        return None
    return np.broadcast_to(_MOVES[op.name](op, *inputs) if op.name in _MOVES else apply(op, *inputs), value.shape)


def apply(op: Op, *arrays: Any) -> np.ndarray:
    """The result of an operation that is in `ARITHMETIC`."""
    with np.errstate(all="ignore"):
        return np.asarray(ARITHMETIC[op.name](*arrays)).astype(op.outputs[0].dtype)


def _placed(op: Op, array: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    return np.expand_dims(array, [dim for dim in range(op.outputs[0].ndim) if dim not in dims])


def _sliced(op: Op, array: np.ndarray) -> np.ndarray:
    strides = op.params["strides"] or [1] * array.ndim
    return array[tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], strides))]


_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["reshape", "squeeze"], lambda op, array: array.reshape(op.outputs[0].shape)),
    "broadcast_in_dim": lambda op, array: _placed(op, array, op.params["broadcast_dimensions"]),
    "iota": lambda op: _placed(op, np.arange(op.outputs[0].shape[op.params["dimension"]]), [op.params["dimension"]]),
    "slice": _sliced,
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], lambda array: array),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "log": np.log, "sqrt": np.sqrt, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
    },
    "rsqrt": lambda array: 1 / np.sqrt(array),
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}
