"""Finds the parameters that a loss multiplies by, the matrices that they form, and which of those are hidden."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from zerojax.analysis.gradient_flow import GradientFlow
from zerojax.analysis.views import View, Views, contracts
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.products import DOTS
from zerojax.params.spec import Matrix, Role

_KERNELS = ("pallas_call", "ffi_call", "custom_partitioning")  # which may multiply, and do not show how
_ADDS = ("add", "add_any")


class _Use(NamedTuple):
    """An operation that multiplies `x` by `weight`."""

    op: Op
    weight: Value
    x: Value
    summed: tuple[int, ...] = ()  # dims of the weight
    kept: tuple[int, ...] = ()  # those that it alone gives to the result

    @property
    def closeness(self) -> int:
        """A layer's own product, with the batch, says more than one in a penalty or in a spectral norm."""
        return self.x.is_activation + self.x.uses_batch


def find_roles(graph: Graph) -> dict[str, Role]:
    """The role of each parameter that is a weight of a product on the way to the loss.

    A product is hidden if its result goes on to another product with a weight, be that frozen or tied, or is added to
    the residual stream from which its input came. Any other is an output head. Tables are left out. Only its name can
    show that an input layer is an embedding, and DeepSpeed's users expect that it does.
    """
    flow = GradientFlow(graph)
    views, live = Views(flow), flow.to_the_loss()
    uses = [use for op in flow.ops if not live.isdisjoint(op.outputs) for use in _uses(op, views)]
    inner = flow.upstream([use.x for use in uses])
    last = [use for use in uses if inner.isdisjoint(use.op.outputs)]
    residuals = [result for use in last if _is_residual(use, uses, flow) for result in use.op.outputs]
    inner |= flow.upstream(residuals)

    by_path: dict[str, list[tuple[_Use, View]]] = collections.defaultdict(list)
    for use in uses:
        for view in views.of(use.weight):
            by_path[view.path].append((use, view))
    roles = {}
    for path, found in sorted(by_path.items()):
        closest = max(use.closeness for use, _ in found)
        if path in views.tables or (not closest and _is_added(graph.inputs.params[path], flow)):
            continue
        is_hidden: dict[Matrix | None, bool] = collections.defaultdict(bool)
        for use, view in found:
            if use.closeness == closest:
                is_hidden[_matrix(use, view, views)] |= not inner.isdisjoint(use.op.outputs)
        matrix = max(filter(None, is_hidden), key=lambda each: len(each.dims), default=None)
        # A layer that runs many times stays hidden though its last run ends the model. Its transpose there is a head.
        is_embedding = "embed" in path.lower() and all(use.x.uses_batch and not use.x.uses_weights for use, _ in found)
        roles[path] = Role(matrix, all(is_hidden.values()) and not is_embedding)
    return roles


def _uses(op: Op, views: Views) -> Iterator[_Use]:
    if op.name in _KERNELS:
        activations = [x for x in op.inputs if x.is_activation and not views.of(x)]
        yield from (_Use(op, weight, x) for weight in op.inputs if views.of(weight) for x in activations)
    elif contracts(op):
        for side in (0, 1) if op.name in DOTS else (1,):
            weight, x = op.inputs[side], op.inputs[1 - side]
            # Rows that were looked up, or learned queries in a loop's carry, are the input of the other weight.
            is_input = weight.is_activation and bool(x.sources)
            if views.is_weight(weight) and not is_input and not views.is_look_up(op, side):
                yield _Use(op, weight, x, *_sides(op, side))


def _sides(product: Op, side: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The dims of an operand that a product sums over, and those that the operand alone gives to the result."""
    if product.name == "conv_general_dilated":
        out, *others = product.params["dimension_numbers"].rhs_spec
        is_grouped = product.params["feature_group_count"] > 1  # and so many small unrelated filters
        return ((), ()) if is_grouped else (tuple(others), (out,))
    if ragged := product.params.get("ragged_dot_dimension_numbers"):
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        numbers, groups = product.params["dimension_numbers"], ()
    summed, batched = (tuple(dims[side]) for dims in numbers)
    return summed, tuple(dim for dim in range(product.inputs[side].ndim) if dim not in (*summed, *batched, *groups))


def _matrix(use: _Use, view: View, views: Views) -> Matrix | None:
    """None if the weight is a vector there, or if one of the parameter's dims was reshaped into both sides."""
    summed, kept = view.along(use.summed), view.along(use.kept)
    if not summed or not kept or summed & kept:
        return None
    sides = [tuple(sorted(summed)), tuple(sorted(kept))]
    # Of two parameters that are multiplied together, as LoRA's may be, neither is the other's input.
    is_factor = use.x.sources and views.of(use.x)
    return Matrix(*sorted(sides) if is_factor else sides)


def _is_residual(use: _Use, uses: list[_Use], flow: GradientFlow) -> bool:
    """Whether the result is added to a stream from which `x` was computed."""

    def keeps_the_size(op: Op) -> bool:
        is_smaller = any(x.size > y.size for x in op.inputs for y in op.outputs)
        return flow.has_gradient(op) and not contracts(op) and not is_smaller

    after, before = flow.downstream(use.op.outputs), flow.upstream([use.x])
    streams = set()
    for op in (op for value in after for op in flow.readers[value] if op.name in _ADDS and value.shape):
        terms = flow.upstream([x for x in op.inputs if x not in after], keeps_the_size)
        streams |= {x for x in terms & before if x.is_activation and x.size == op.outputs[0].size}
    if not streams or any(x.uses_weights for x in streams):
        return bool(streams)
    # The stream is the data itself. A block is two products deep, and more is a whole model, as in a denoiser.
    earlier = [each for each in uses if not before.isdisjoint(each.op.outputs)]
    inputs = flow.upstream([each.x for each in earlier])
    return all(inputs.isdisjoint(each.op.outputs) for each in earlier)


def _is_added(param: Value, flow: GradientFlow) -> bool:
    """Whether it joins the activations itself, as learned queries do, or a position table that is resized."""

    def meets_only_constants(op: Op) -> bool:
        is_layer = contracts(op) and all(x.uses_weights for x in op.inputs)
        return not is_layer and not any(x.is_activation for x in op.inputs)

    readers = (op for value in flow.downstream([param], meets_only_constants) for op in flow.readers[value])
    return any(op.name in (*_ADDS, "concatenate") and any(x.uses_batch for x in op.inputs) for op in readers)
