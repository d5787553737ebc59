"""Where one operation takes an axis of its inputs, such as the rows. Unlike `graph.rows`, it never guesses."""

import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.graph.constants import computed
from zerojax.graph.dims import FUSED_ATTENTION, REDUCTIONS, is_reshape, ranges_taken, same_dims
from zerojax.graph.graph import Op, Value, is_in_a_library
from zerojax.graph.products import DOTS
from zerojax.graph.rows import Digit, Digits, reshaped

TRIP = -1  # stands for a dim, in the body of a scan that takes other rows on each trip

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt ceil
    clamp complex conj convert_element_type copy cos cosh device_put digamma div eq erf erf_inv erfc exp exp2 expm1
    floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p logistic lt max min mul name ne neg
    nextafter not or polygamma pow real reduce_precision rem reshard round rsqrt select_n sharding_constraint
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
_WITH_CUSTOM_DERIVATIVES: dict[str, Callable[..., jax.Array]] = {
    "relu": jax.nn.relu,
    "logaddexp": jnp.logaddexp,
    "xlogy": jax.scipy.special.xlogy,
}
_BY_THE_TABLE = (*DOTS, *REDUCTIONS, *FUSED_ATTENTION, "broadcast_in_dim", "transpose", "stack", "unstack")
_LINEAR_ALGEBRA = ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve")

# The dims along which an operation combines or moves elements. It keeps all others in their places.
_ALONG: dict[str, Callable[[Op], Sequence[int]]] = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], lambda op: [op.params["axis"]]),
    **dict.fromkeys(_LINEAR_ALGEBRA, lambda op: range(op.inputs[0].ndim)[-2:]),
    **dict.fromkeys(["random_bits", "random_fold_in", "random_split", "random_wrap", "random_unwrap"], lambda op: []),
    **dict.fromkeys(["slice", "split", "concatenate", "dynamic_slice", "dynamic_update_slice", "tile"], lambda op: []),
    **dict.fromkeys(
        ["reduce_window_sum", "reduce_window_max", "reduce_window_min"],
        lambda op: [dim for dim, size in enumerate(op.params["window_dimensions"]) if size > 1],
    ),
    "fft": lambda op: range(op.inputs[0].ndim)[-len(op.params["fft_lengths"]) :],
    "pad": lambda op: [dim for dim, amounts in enumerate(op.params["padding_config"]) if any(amounts)],
    "rev": lambda op: op.params["dimensions"],
    "sort": lambda op: [op.params["dimension"]],
    "top_k": lambda op: [op.params.get("axis", op.inputs[0].ndim - 1)],
}


class Fate(enum.Enum):
    """What becomes of rows that do not keep a dim of their own."""

    REDUCED = enum.auto()
    REORDERED = enum.auto()  # by a pattern that no weight decides, so that they may meet other rows
    LOST = enum.auto()


def move(op: Op, position: int, digits: Digits, out: Value) -> list[Digit | Fate]:
    """What each of the digits of the input at `position` becomes in `out`."""
    source, trips = op.inputs[position], [digit for digit in digits if digit.dim == TRIP]
    rest = tuple(digit for digit in digits if digit.dim != TRIP)
    if is_reshape(op) and rest:
        return [*trips, *(reshaped(rest, source.shape, out.shape) or [Fate.LOST])]
    return [*trips, *(_move(op, position, digit, out) for digit in rest)]


def _move(op: Op, position: int, digit: Digit, out: Value) -> Digit | Fate:
    source = op.inputs[position]
    if op.name in ELEMENTWISE or elementwise_function(op):
        return digit
    if op.name == "gather":
        return _gathered(op, position, digit)
    if op.name.startswith("scatter"):
        return _scattered(op, position, digit)
    if op.name == "conv_general_dilated":
        numbers = op.params["dimension_numbers"]
        is_batch = position == 0 and digit.dim == numbers.lhs_spec[0] and op.params["batch_group_count"] == 1
        return digit._replace(dim=numbers.out_spec[0]) if is_batch else Fate.LOST
    if op.name in _BY_THE_TABLE:
        for same in same_dims(op):
            if (source, digit.dim) in same and (dims := [dim for value, dim in same if value is out]):
                return digit._replace(dim=dims[0]) if op.inputs.count(source) == 1 else _in_dot(op, position, digit)
        return Fate.REDUCED if op.name in (*DOTS, *REDUCTIONS) else Fate.REORDERED if "stack" in op.name else Fate.LOST
    if op.name not in _ALONG or digit.dim >= out.ndim:
        return Fate.LOST
    if digit.dim in _ALONG[op.name](op):
        return Fate.REORDERED if op.name == "rev" else Fate.LOST
    return digit if source.shape[digit.dim] == out.shape[digit.dim] else _resized(op, source, digit, out)


def _in_dot(op: Op, position: int, digit: Digit) -> Digit | Fate:
    """For an operation that reads one value twice, as `x @ x.T` may. Copies tell its two uses apart."""
    copies = [Value(value.shape, value.dtype) for value in op.inputs]
    return _move(Op(op.name, copies, op.outputs, op.params), position, digit, op.outputs[0])


def _resized(op: Op, source: Value, digit: Digit, out: Value) -> Digit | Fate:
    before, after, period = source.shape[digit.dim], out.shape[digit.dim], digit.inner * digit.count
    if op.name in ("concatenate", "tile"):
        return digit if all(x.shape[digit.dim] % period == 0 for x in op.inputs) else Fate.REORDERED
    if op.name not in ("slice", "split"):
        return Fate.LOST
    if ranges := ranges_taken(op, digit.dim):
        return digit if all(bound % period == 0 for bound in ranges[op.outputs.index(out)]) else Fate.REORDERED
    stride, start = op.params["strides"][digit.dim], op.params["start_indices"][digit.dim]
    keeps_groups = after * stride == before and digit.inner % stride == 0 and start < stride
    return digit._replace(inner=digit.inner // stride) if keeps_groups else Fate.REORDERED


def _gathered(op: Op, position: int, digit: Digit) -> Digit | Fate:
    (source, ids), (out,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
    by_id = [dim for dim in range(out.ndim) if dim not in numbers.offset_dims]
    if position == 1:
        return digit._replace(dim=by_id[digit.dim]) if digit.dim < len(by_id) else Fate.LOST
    if digit.dim in numbers.collapsed_slice_dims and digit.dim in numbers.start_index_map:
        picks = _component(ids, numbers.start_index_map.index(digit.dim))
        if picks is not None and (found := _in_step(picks, source.shape[digit.dim])) and found.inner == 1:
            return digit._replace(dim=by_id[found.dim])
        if picks is not None and (found := _in_step(picks // digit.inner % digit.count, digit.count)):
            return found._replace(dim=by_id[found.dim])
        return Fate.LOST if ids.uses_weights else Fate.REORDERED
    for same in same_dims(op):
        if (source, digit.dim) in same and out.shape[same[-1][1]] == source.shape[digit.dim]:
            return digit._replace(dim=same[-1][1])
    return Fate.LOST


def _scattered(op: Op, position: int, digit: Digit) -> Digit | Fate:
    (target, ids, updates), numbers = op.inputs, op.params["dimension_numbers"]
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    for index, dim in enumerate(numbers.scatter_dims_to_operand_dims):  # as in x.at[jnp.arange(len(x)), labels]
        picks = _component(ids, index)
        if picks is not None and (found := _in_step(picks, target.shape[dim])) and found.inner == 1:
            paired[found.dim] = dim
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = dict(zip(numbers.update_window_dims, (x for x in range(target.ndim) if x not in dropped), strict=True))
    whole = {old: new for old, new in windows.items() if updates.shape[old] == target.shape[new]}
    if position == 0:
        return digit if digit.dim in (*paired.values(), *whole.values()) else Fate.LOST
    if position == 2 and digit.dim in windows:
        return digit._replace(dim=whole[digit.dim]) if digit.dim in whole else Fate.LOST
    id_dim = digit.dim if position == 1 else sum(dim not in windows for dim in range(digit.dim))
    if id_dim in paired:
        return digit._replace(dim=paired[id_dim])
    return Fate.REDUCED if op.name == "scatter-add" else Fate.LOST


def _in_step(groups: np.ndarray, count: int) -> Digit | None:
    """The digit by which an array of group numbers goes through all `count` of them in order."""
    for dim, size in enumerate(groups.shape):
        if size % count == 0 and (np.moveaxis(groups, dim, -1) == np.arange(size) // (size // count)).all():
            return Digit(dim, size // count, count)
    return None


def _component(ids: Value, index: int) -> np.ndarray | None:
    """`ids[..., index]`, if constants decide it."""
    op = ids.producer
    if op and op.name == "concatenate" and len(op.inputs) == ids.shape[-1] and op.params["dimension"] == ids.ndim - 1:
        ids, index = op.inputs[index], 0
    array = computed(ids)
    return None if array is None else array[..., index]


def moved_from(op: Op, out: Value, digit: Digit) -> list[Digit | None] | None:
    """Where each input has an axis of `out`, if the operation treats each position along it alone."""
    source = op.inputs[0] if op.inputs else None
    if source and is_reshape(op):
        found = reshaped((digit,), out.shape, source.shape)
        return list(found) if found and len(found) == 1 else None
    if source and op.name == "slice" and digit.count == out.shape[digit.dim]:
        is_strided = op.params["strides"] and op.params["strides"][digit.dim] > 1
        return None if is_strided else [Digit(digit.dim, 1, source.shape[digit.dim])]

    def in_input(position: int) -> Digit | None:
        dims = (dim for dim, size in enumerate(op.inputs[position].shape) if size == out.shape[digit.dim])
        return next(
            (x for x in (digit._replace(dim=dim) for dim in dims) if move(op, position, (x,), out) == [digit]), None
        )

    digits = [in_input(position) for position in range(len(op.inputs))]
    return digits if any(digits) or op.name in ("broadcast_in_dim", "iota", "random_bits") else None


def indexed_dims(op: Op) -> tuple[int, ...]:
    """The dims of its first input into which the indices of a gather or a scatter point."""
    if op.name != "gather" and not op.name.startswith("scatter"):
        return ()
    numbers = op.params["dimension_numbers"]
    return numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims


def library_function(op: Op) -> str | None:
    """The name of the function of JAX or Optax that has a custom derivative, if `op` calls one."""
    info = (
        getattr(op.params["call_jaxpr"], "jaxpr", op.params["call_jaxpr"]).debug_info
        if op.name == "custom_jvp_call"
        else None
    )
    return info.func_name if info and is_in_a_library(info.func_filename) else None


def elementwise_function(op: Op) -> Callable[..., jax.Array] | None:
    """What computes `op` on arrays of any shape, if it is an elementwise function with a custom derivative."""
    return _WITH_CUSTOM_DERIVATIVES.get(library_function(op) or "")
