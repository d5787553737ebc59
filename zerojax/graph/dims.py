"""The one table of rules that say which dims of an operation's inputs and outputs are the same dim."""

import itertools
from collections.abc import Callable

from zerojax.graph.graph import Op, Value
from zerojax.graph.operations import ATTENTION
from zerojax.graph.products import DOTS, free_dims
from zerojax.sharding.axes import DATA, TENSOR, axes_by_dim
from zerojax.sharding.names import names_by_dim

Place = tuple[Value, int]
"""A dim of a value."""
Groups = list[list[Place]]

CUDNN_ATTENTION = ("dot_product_attention_fwd", "dot_product_attention_fwd_wrapper")
FUSED_ATTENTION = (ATTENTION, *CUDNN_ATTENTION)
REDUCTIONS = (*(f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or", "xor")), "argmax", "argmin")


def same_dims(op: Op) -> Groups:
    """The groups of dims that run along the same thing. Their sizes may differ, as around a slice or a broadcast.

    A reshape has none, since it may merge or divide a dim.
    """
    return _RULES.get(op.name, _elementwise)(op) if op.inputs and op.outputs else []


def is_reshape(op: Op) -> bool:
    return op.name == "squeeze" or (op.name == "reshape" and op.params["dimensions"] is None)


def ranges_taken(op: Op, dim: int) -> list[tuple[int, int]]:
    """The range of `dim` that each output holds, if `op` takes that dim apart."""
    if op.name == "split" and op.params["axis"] == dim:
        return list(itertools.pairwise([0, *itertools.accumulate(map(int, op.params["sizes"]))]))
    if op.name == "slice" and op.outputs[0].shape[dim] != op.inputs[0].shape[dim]:
        start, stop = (op.params[name][dim] for name in ("start_indices", "limit_indices"))
        return [(start, stop)] if stop - start == op.outputs[0].shape[dim] else []
    return []


def split_over(axis: str, shard_map: Op) -> list[Place]:
    """The dims of its inputs and outputs that a `shard_map` splits over a mesh axis."""
    specs = [*shard_map.params["in_specs"], *shard_map.params["out_specs"]]
    return [
        (value, dim)
        for value, spec in zip(shard_map.inputs + shard_map.outputs, specs, strict=True)
        for dim, axes in enumerate(axes_by_dim(spec, value.ndim))
        if axis in axes
    ]


def constrained_over(axis: str, op: Op) -> int | None:
    """The dim that `op` shards over a mesh axis, if it is a sharding constraint."""
    spec = getattr(op.params["sharding"], "spec", None) if op.name == "sharding_constraint" else None
    return None if spec is None else next((dim for dim, axes in enumerate(names_by_dim(spec)) if axis in axes), None)


def _elementwise(op: Op) -> Groups:
    """It is also the guess for a primitive without a rule, where a wrong guess only costs a transfer or a warning."""
    ndim = op.outputs[0].ndim
    return [[(value, dim) for value in op.inputs + op.outputs if value.ndim == ndim] for dim in range(ndim)]


def _passed(op: Op) -> Groups:
    (source,), (target,) = op.inputs, op.outputs
    return [
        [(source, source.ndim - 1 - x), (target, target.ndim - 1 - x)] for x in range(min(source.ndim, target.ndim))
    ]


def _dot(op: Op) -> Groups:
    (left, right), (out,) = op.inputs, op.outputs
    pairs = (zip(*dims, strict=True) for dims in op.params["dimension_numbers"])
    summed, batched = ([[(left, one), (right, other)] for one, other in each] for each in pairs)
    free = zip(op.inputs, free_dims(op), strict=True)
    kept = [[(operand, dim), (out, new)] for operand, dims in free for dim, new in dims.items()]
    return summed + kept + [[*same, (out, dim)] for dim, same in enumerate(batched)]


def _convolution(op: Op) -> Groups:
    """The channels go through only if each has a filter of its own. Otherwise they are summed over, as in a dot."""
    (x, kernel), (out,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
    pairs = zip(numbers.lhs_spec, numbers.out_spec, strict=True)
    rows, (read, written), *positions = ([(x, old), (out, new)] for old, new in pairs)
    filters, filtered = ((kernel, dim) for dim in numbers.rhs_spec[:2])
    groups = op.params["feature_group_count"]
    if groups == x.shape[read[1]] == out.shape[written[1]]:
        channels = [[read, filters, written]]
    else:
        channels = [[filters, written], [read, filtered]] if groups == 1 else [[filters, written]]
    return [rows, *channels, *positions] if op.params["batch_group_count"] == 1 else [*channels, *positions]


def _transpose(op: Op) -> Groups:
    return [[(op.inputs[0], old), (op.outputs[0], new)] for new, old in enumerate(op.params["permutation"])]


def _broadcast(op: Op) -> Groups:
    return [[(op.inputs[0], old), (op.outputs[0], new)] for old, new in enumerate(op.params["broadcast_dimensions"])]


def _gather(op: Op) -> Groups:
    (source, ids), (out,), numbers = op.inputs, op.outputs, op.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = (dim for dim in range(source.ndim) if dim not in dropped)
    by_id = [[(ids, i), (out, x)] for i, x in enumerate(x for x in range(out.ndim) if x not in numbers.offset_dims)]
    for dim, id_dim in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        by_id[id_dim].insert(0, (source, dim))
    return [[(source, old), (out, new)] for old, new in zip(sliced, numbers.offset_dims, strict=True)] + by_id


def _without_dims(op: Op) -> Groups:
    """For an operation on one side of which some dims are missing."""
    values = op.inputs + op.outputs
    gone, rank = op.params.get("axes", [op.params.get("axis")]), max(value.ndim for value in values)
    remaining = enumerate(dim for dim in range(rank) if dim not in gone)
    return [[(value, old if value.ndim == rank else new) for value in values] for new, old in remaining]


def _attention(op: Op) -> Groups:
    """The rows and the heads of [rows, length, heads, head_width]."""
    return [[(value, dim) for value in (*op.inputs[:3], op.outputs[0]) if value.ndim == 4] for dim in (0, 2)]


_RULES: dict[str, Callable[[Op], Groups]] = {
    **dict.fromkeys(DOTS, _dot),
    **dict.fromkeys([*REDUCTIONS, "stack", "unstack"], _without_dims),
    **dict.fromkeys(FUSED_ATTENTION, _attention),
    **dict.fromkeys(["reshape", "squeeze"], lambda op: []),
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "pass": _passed,
    "shard_map": lambda op: [split_over(DATA, op), split_over(TENSOR, op)],
    "transpose": _transpose,
}
