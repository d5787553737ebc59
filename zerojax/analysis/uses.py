"""How a loss uses each parameter: as a table, as a matrix, or as a stack that it scans over."""

from collections.abc import Iterator

from zerojax.graph.builder import bodies, carried_inputs
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Op, Value
from zerojax.graph.products import DOTS, PRODUCTS
from zerojax.params.spec import Matrix

_INDEXING = ("gather", "dynamic_slice", "slice")
_SAME_DIMS = ("convert_element_type", "copy", "sharding_constraint", "name", "pass", "unstack")
_LARGE = 2**20  # bytes


def find_tables(flow: Dataflow) -> frozenset[str]:
    """The matrices whose rows the loss looks up by the batch's ids, or indexes and never multiplies by."""
    factors = (x for op in flow.ops if op.name in PRODUCTS or bodies(op) for x in op.inputs if x.sources)
    multiplied = frozenset().union(*(value.sources for value in factors))

    def is_table(param: Value) -> bool:
        indexing = [
            op for value, op in _uses(flow, param) if op.name in _INDEXING and op.inputs[0] is value and value.ndim == 2
        ]
        is_looked_up = any(op.name == "gather" and op.inputs[1].uses_batch for op in indexing)
        return is_looked_up or (bool(indexing) and param.param not in multiplied)

    return frozenset(path for path, param in flow.graph.inputs.params.items() if param.ndim == 2 and is_table(param))


def find_matrix(flow: Dataflow, param: Value) -> Matrix | None:
    """The dims of a parameter that a product sums over and those that it keeps, if one reads the parameter as it is."""
    for value, op in _uses(flow, param):
        side, numbers = op.inputs.index(value), op.params.get("dimension_numbers", ())
        if op.name in DOTS:
            summed, batched = (dims[side] for dims in numbers)
            kept = [dim for dim in range(value.ndim) if dim not in (*summed, *batched)]
        elif op.name == "conv_general_dilated" and side == 1 and op.params["feature_group_count"] == 1:
            kept, summed = numbers.rhs_spec[:1], numbers.rhs_spec[1:]
        else:
            continue
        if summed and kept:
            return Matrix(*(tuple(sorted(param.ndim - value.ndim + dim for dim in dims)) for dims in (summed, kept)))
    return None


def scanned_inputs(op: Op) -> list[Value]:
    """The inputs that `op` slices, if it is a scan of several trips."""
    return op.inputs[carried_inputs(op).stop :] if op.name == "scan" and op.params["length"] > 1 else []


def large_constants(flow: Dataflow) -> list[Value]:
    """The large arrays that the loss closes over. They are compiled into the step, whole on every device."""
    read = (value for op in flow.ops for value in op.inputs if value.constant is not None and value.nbytes >= _LARGE)
    return list({id(value.constant): value for value in read}.values())


def _uses(flow: Dataflow, weight: Value) -> Iterator[tuple[Value, Op]]:
    """The operations that read `weight`, or a cast of it, or one layer of it."""
    for op in flow.readers[weight]:
        if op.name not in _SAME_DIMS:
            yield weight, op
        elif op.outputs[0].sources:
            yield from _uses(flow, op.outputs[0])
