"""A region begins with a large product, and ends where all that is made of it has been reduced along one axis.

That axis is the *wide* one, such as the keys or the vocabulary. Along the *long* one, such as the queries or the
tokens, the region treats each position alone.
"""

import dataclasses
import heapq
import math
from collections.abc import Iterator, Mapping

import jax

from zerojax.graph.dims import is_reshape
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.moves import Fate, move, moved_from
from zerojax.graph.products import PRODUCTS, free_dims, product_of
from zerojax.graph.rows import Digit, Rows

LEAST_SIZE = 2**24  # elements
_MOST_PARTS = 16  # of a fused projection, such as one of queries, keys and values. Taking a part reduces nothing
FINISHED_OUTSIDE = ("reduce_sum", "reduce_max", "reduce_min")  # these may reduce the long axis along with the wide one


@dataclasses.dataclass(eq=False)
class Region:
    """The arrays that follow from some large `products`.

    Attributes:
        axes: the long and the wide axis of each array that has both. Those upstream, such as masks, are among them.
        reduced: the long axis of each value in which the wide one ends, or None if both end there.
        inner: the values that depend on the products and lead to an array of the region, or to a `reduced` value.
        exits: those `reduced` values that the rest of the graph reads.
        total: the exit through which all of the gradient comes back, if that is one sum over all positions.
        obstacle: why it cannot run in tiles, if it cannot.
    """

    products: list[Op]
    axes: dict[Value, tuple[Digit, Digit]]
    reduced: dict[Value, Digit | None] = dataclasses.field(default_factory=dict)
    inner: set[Value] = dataclasses.field(default_factory=set)
    ops: list[Op] = dataclasses.field(default_factory=list)  # those that make the `inner` values, in order
    exits: list[Value] = dataclasses.field(default_factory=list)
    total: Value | None = None
    obstacle: str | None = None

    @property
    def is_of_weights(self) -> bool:
        """Whether the wide axis comes from a matrix that all the rows share, as that of logits does."""
        product, wide = self.products[0], self.axes[self.products[0].outputs[0]][1]
        return not product.inputs[wide.dim in free_dims(product)[1].values()].uses_batch


def is_large_product(op: Op) -> bool:
    return op.name == "dot_general" and op.outputs[0].size >= LEAST_SIZE and op.outputs[0].is_float


def find_regions(graph: Graph, rows: Rows) -> Iterator[Region]:
    """Those among the graph's own operations, and not inside its calls."""
    position, taken = {op: index for index, op in enumerate(graph.ops)}, set[Op]()
    for product in filter(is_large_product, graph.ops):
        ways = () if product in taken else _orientations(product, rows)
        found = [region for axes in ways if (region := _region(graph, position, {product: axes}))]
        if found:
            yield (region := min(found, key=lambda each: each.obstacle is not None))
            taken.update(region.ops)


def _orientations(product: Op, rows: Rows) -> Iterator[tuple[Digit, Digit]]:
    """The long and wide axes that the result may have. They come from different operands."""
    (out,), by_side = product.outputs, [list(dims.values()) for dims in free_dims(product)]
    summed = _input_width(product)
    of_rows = {digit.dim: digit for digit in rows.digits.get(out, ())}

    def positions(dim: int) -> Digit:
        return Digit(dim, 1, of_rows[dim].inner if dim in of_rows and of_rows[dim].inner > 1 else out.shape[dim])

    for side in (0, 1) if all(by_side) else ():
        longs = [positions(dim) for dim in by_side[side]]
        long = max([x for x in longs if x not in of_rows.values() and x.count > 8] or longs, key=lambda x: x.count)
        wide = max((Digit(dim, 1, out.shape[dim]) for dim in by_side[1 - side]), key=lambda x: x.count)
        if product.inputs[side].uses_batch and wide.count >= summed * (1 if product.inputs[1 - side].uses_batch else 2):
            yield long, wide


def _input_width(product: Op) -> int:
    """How many features it sums over. After a bottleneck, as in a LoRA adapter, they are those before that."""
    widths = [math.prod(product.inputs[0].shape[dim] for dim in product.params["dimension_numbers"][0][0])]
    op = found.x.producer if (found := product_of(product)) else None
    while op and op.name == "mul" and not op.inputs[1].shape:
        op = op.inputs[0].producer
    if (before := product_of(op)) and before.result.shape[-1] == widths[0]:
        widths.append(math.prod(before.weight.shape[dim] for dim in before.summed))
    return max(widths)


def _region(graph: Graph, position: Mapping[Op, int], products: dict[Op, tuple[Digit, Digit]]) -> Region | None:
    """None if the product only widens an activation on its way to other weights, as in an MLP."""
    region = Region(sorted(products, key=position.__getitem__), {op.outputs[0]: axes for op, axes in products.items()})
    pending = sorted({position[reader] for op in products for reader in op.outputs[0].consumers})
    seen = set(pending)
    while pending:
        op = graph.ops[heapq.heappop(pending)]
        if not _follow(region, op):
            return None
        for index in {position[x] for out in op.outputs if out in region.axes for x in out.consumers} - seen:
            seen.add(index)
            heapq.heappush(pending, index)
    made = set(region.axes)
    if more := {op: axes for op, axes in _follow_upstream(region).items() if op not in products}:
        return _region(graph, position, products | more)
    between = graph.ops[position[region.products[0]] : max(seen, default=0) + 1]
    _close(region, graph, between, made)
    return region


def _follow(region: Region, op: Op) -> bool:
    """Adds the results of an operation that reads one of the region's arrays. False if this is no region."""
    index = next(index for index, value in enumerate(op.inputs) if value in region.axes)
    source, (long, wide) = op.inputs[index], region.axes[op.inputs[index]]
    if op.name in PRODUCTS and not all(value.uses_batch for value in op.inputs[:2]) and op.inputs[1 - index].ndim > 1:
        return False
    if op.effects:
        region.obstacle = region.obstacle or f"{op.name} reads it"
    for out in op.outputs:
        (new_long, *rest), (new_wide, *more) = (move(op, index, (digit,), out) for digit in (long, wide))
        if is_reshape(op) and (more or not isinstance(new_wide, Digit)):
            return False
        if (
            op.name == "slice"
            and source.shape[long.dim] == long.count
            and not any(x != 1 for x in op.params["strides"] or ())
        ):
            new_long = Digit(long.dim, 1, out.shape[long.dim])
        if isinstance(new_wide, Fate) and new_wide is not Fate.REDUCED and 2 * out.size > source.size:
            if out.ndim != source.ndim:
                return False
            new_wide = Digit(wide.dim, 1, out.shape[wide.dim])
        if isinstance(new_wide, Fate) and op.name in ("slice", "split") and _MOST_PARTS * out.size >= source.size:
            return False
        if new_long is new_wide is Fate.REDUCED and op.name in FINISHED_OUTSIDE:
            region.reduced[out] = None
            continue
        if rest or not isinstance(new_long, Digit):
            region.obstacle = region.obstacle or f"{_named(op)} may combine its positions"
            new_long = long
        if isinstance(new_wide, Digit) and max(new_long.dim, new_wide.dim) < out.ndim:
            region.axes[out] = new_long, new_wide
        else:
            region.reduced[out] = new_long
    return True


def _follow_upstream(region: Region) -> dict[Op, tuple[Digit, Digit]]:
    """Adds the arrays with both axes that come from elsewhere. Returns the products among them, such as a teacher's."""
    pending, products = list(region.axes), {}
    while pending:
        value = pending.pop()
        if (op := value.producer) is None:
            continue
        longs, wides = (moved_from(op, value, digit) or [None] * len(op.inputs) for digit in region.axes[value])
        both = {x: (long, wide) for x, long, wide in zip(op.inputs, longs, wides, strict=True) if long and wide}
        if op.name == "dot_general" and not both and any(longs) and any(wides):
            products[op] = region.axes[value]
        for source, axes in both.items():
            is_activation = source.producer and source.producer.name in PRODUCTS and not _is_outer(source, axes)
            if source not in region.axes and not is_activation:
                region.axes[source] = axes
                pending.append(source)
    return products


def _is_outer(value: Value, axes: tuple[Digit, Digit]) -> bool:
    """Whether the two axes of a product's result come from different operands."""
    assert value.producer
    sides = free_dims(value.producer) if value.producer.name == "dot_general" else []
    return all(sum(digit.dim in dims.values() for digit in axes) == 1 for dims in sides) and bool(sides)


def _close(region: Region, graph: Graph, between: list[Op], made: set[Value]) -> None:
    """Finds the small values inside the region, such as a softmax's sums, and those that leave it."""
    later = downstream(made, between)
    region.inner = made | region.reduced.keys()
    for op in reversed(between):
        region.inner.update(() if region.inner.isdisjoint(op.outputs) else later.intersection(op.inputs))
    region.ops = [op for op in between if not region.inner.isdisjoint(op.outputs)]
    read = read_outside(region, graph)
    region.exits = [value for value in region.reduced if value in read]
    if not read.isdisjoint(made):
        region.obstacle = region.obstacle or "the whole array is a result"


def downstream(values: set[Value], ops: list[Op]) -> set[Value]:
    """`values`, and all that these operations compute from them."""
    found = set(values)
    for op in ops:
        found.update(() if found.isdisjoint(op.inputs) else op.outputs)
    return found


def read_outside(region: Region, graph: Graph) -> set[Value]:
    """The values that the graph still needs once the region's `reduced` values are given."""
    read = set(jax.tree.leaves(graph.outputs))
    for op in reversed(graph.ops):
        if op.effects or any(value in read and value not in region.reduced for value in op.outputs):
            read.update(op.inputs)
    return read


def _named(op: Op) -> str:
    return f"the custom derivative of {op.params.get('name', 'a function')}" if "custom" in op.name else op.name
