"""What a loss's graph says about the parameters: which are tables, and which dims of the others form a matrix."""

from collections.abc import Iterator

from zerojax.params.spec import Matrix
from zerojax.tracing.autocast import PRODUCTS
from zerojax.tracing.graph import Graph, Op, Value

_INDEXING = ("gather", "dynamic_slice", "slice")
_SAME_DIMS = ("convert_element_type", "copy", "sharding_constraint", "name", "index")
_LARGE = 2**20  # bytes


def find_tables(graph: Graph) -> frozenset[str]:
    """The matrices whose rows the loss looks up by the batch's ids, or indexes and never multiplies by."""

    def is_table(param: Value) -> bool:
        indexing = [op for value, op in _uses(param) if op.name in _INDEXING and op.inputs[0] is value]
        is_looked_up = any(op.name == "gather" and op.inputs[1].uses_batch for op in indexing)
        return is_looked_up or (bool(indexing) and not _may_be_multiplied(param))

    params: dict[str, Value] = graph.inputs[0].params
    return frozenset(path for path, param in params.items() if param.aval.ndim == 2 and is_table(param))


def find_matrix(param: Value) -> Matrix | None:
    """The dims of a parameter that a product sums over and those that it keeps, if one reads the parameter as it is."""
    for value, op in _uses(param):
        if op.name in PRODUCTS:
            side, stack = op.inputs.index(value), param.aval.ndim - value.aval.ndim
            if op.name == "dot_general":
                summed, batched = (dims[side] for dims in op.eqn.params["dimension_numbers"])
                kept = [dim for dim in range(value.aval.ndim) if dim not in (*summed, *batched)]
            elif side == 1 and op.eqn.params.get("feature_group_count") == 1:
                kept, summed = (
                    op.eqn.params["dimension_numbers"].rhs_spec[:1],
                    op.eqn.params["dimension_numbers"].rhs_spec[1:],
                )
            else:
                continue
            if summed and kept:
                return Matrix(*(tuple(sorted(stack + dim for dim in dims)) for dims in (summed, kept)))
    return None


def large_constants(graph: Graph) -> list[Value]:
    """The large arrays that the loss closes over. They are compiled into the step, whole on every device."""
    return [value for value in graph.constants if value.size * value.aval.dtype.itemsize >= _LARGE]


def _uses(value: Value) -> Iterator[tuple[Value, Op]]:
    """The operations that read `value`, or a cast of it, or one layer of it."""
    for op in value.consumers:
        if op.name in _SAME_DIMS:
            yield from _uses(op.outputs[0])
        else:
            yield value, op


def _may_be_multiplied(weight: Value) -> bool:
    """Whether a product, or a call that could hide one, reads `weight` or something that is made of it."""
    pending, seen = [weight], set()
    while pending:
        for op in pending.pop().consumers:
            if op.name in PRODUCTS or (op.eqn and any(name.endswith("jaxpr") for name in op.eqn.params)):
                return True
            pending += [value for value in op.outputs if value.sources and value not in seen]
            seen.update(op.outputs)
    return False
