"""What a dim is for, by the products that make it and read it: heads, channels, a low rank or a residual stream."""

import math
from collections.abc import Mapping

from zerojax.analysis.regions import Cut
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import FUSED_ATTENTION
from zerojax.graph.graph import Value
from zerojax.graph.products import DOTS, Product, is_look_up, product_of

_MOST_READERS = 2  # a projection and its adapter. What more products read is an input of them all.
_LOW_RANK = 4  # how many times narrower than its input and its output


def writers_and_readers(cuts: Mapping[Value, Cut]) -> tuple[list[Product], list[Product]]:
    """The products whose weights give their results the dim, and those that sum over it."""
    writers, readers = [], []
    for value, cut in cuts.items():
        if (made := product_of(value.producer)) and cut.dim in made.columns.values():
            writers.append(made)
        products = filter(None, map(product_of, value.consumers))
        readers += [each for each in products if each.x is value and cut.dim in each.summed.values()]
    return writers, readers


def find_detours(
    flow: Dataflow, cuts: Mapping[Value, Cut], writers: list[Product], readers: list[Product]
) -> list[Product] | None:
    """The readers whose results come back into the dim. None if it is a residual stream's width, which stays whole.

    A stream's detours are its layers, which have most of its weights. Channels are widened by one product and narrowed
    by another, and those two outweigh all that lies between them.
    """
    if any(is_look_up(value.producer) for value in cuts):
        return None
    first_read = min((flow.position[reader.op] for reader in readers), default=len(flow.ops))
    first = [writer for writer in writers if flow.position[writer.op] < first_read]
    if first == writers and len({reader.weight.sources for reader in readers}) <= _MOST_READERS:
        return []
    last_written = max((flow.position[writer.op] for writer in writers), default=len(flow.ops))
    after = [reader for reader in readers if flow.position[reader.op] > last_written]
    if not (first and after):
        return None
    last = max(after, key=lambda reader: reader.weight.size)
    stop = flow.position[last.op]
    feeding = flow.upstream([last.x], lambda op: first_read <= flow.position[op] < stop)
    detours = [reader for reader in readers if reader.result in feeding]
    ends, between = {*first, last}, {*writers, *readers} - {*first, last}
    is_widest = all(writer.x.size <= writer.result.size for writer in first) and last.result.size <= last.x.size
    are_small = sum(each.weight.size for each in between) < sum(each.weight.size for each in ends)
    return detours if is_widest and are_small and len(readers) - len(detours) <= _MOST_READERS else None


def is_a_low_rank(cuts: Mapping[Value, Cut], writers: list[Product], readers: list[Product]) -> bool:
    """Whether it is the narrow middle of an adapter, which is not worth a gather and a reduction of its own."""
    weights = [product.weight for product in writers + readers if product.weight in cuts]
    are_narrow = (_LOW_RANK * weight.shape[cuts[weight].dim] ** 2 <= math.prod(weight.shape) for weight in weights)
    return bool(writers and weights) and all(are_narrow) and not has_heads(cuts)


def has_heads(cuts: Mapping[Value, Cut]) -> bool:
    """Whether activations are mixed with each other along the way."""
    ops = (value.producer for value in cuts if value.is_activation and value.producer)
    return any(op.name in (*DOTS, "shard_map", *FUSED_ATTENTION) and not product_of(op) for op in ops)


def shared_keys(flow: Dataflow, cuts: Mapping[Value, Cut]) -> list[Product]:
    """The products that make keys and values, if several devices' queries share each of their heads."""
    dots = (op for value, cut in cuts.items() if cut.spanned > 1 for op in value.consumers if op.name in DOTS)
    operands = [value for op in dots for value in op.inputs if value not in cuts]
    made = flow.upstream(operands, lambda op: op.name not in DOTS)
    return list(filter(None, (product_of(value.producer) for value in made if value not in cuts)))
