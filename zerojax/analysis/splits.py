"""Chooses the dim of each weight that the tensor axis splits, by Megatron's scheme.

The dim that a product sums over is followed back to the products that made it. If it lives only from those to this one,
as heads and an MLP's hidden width do, they are split by columns and this one by rows. The residual stream is told
apart by being written again after it is read. The channels of a state-space mixer are too, but only on a detour
through small matrices.
"""

import math
from collections.abc import Mapping

from zerojax.analysis.regions import Cut, Region, follow, is_summed_between_activations, whole_cut
from zerojax.analysis.roles import (
    find_detours,
    has_heads,
    is_a_low_rank,
    shared_keys,
    writers_and_readers,
)
from zerojax.errors import format_list
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import Place, constrained_over, split_over
from zerojax.graph.graph import Value
from zerojax.graph.products import PRODUCTS, Product, is_look_up, product_of
from zerojax.params.spec import split_dim, split_dims
from zerojax.sharding.axes import REPLICA, TENSOR, Dim, Dims
from zerojax.shared import rows_in


class Splits:
    """The splits of a `flow` over `parts` devices. The `given` parameters keep their dims.

    Attributes:
        dims: for each parameter that is given or split, the meanings of its dims.
        cuts: for each weight and activation that is split, how.
        shared: the small results that every device needs whole, such as a mixer's rates or too few keys.
        indivisible: the weights that would be split by rows, if `parts` divided the heads or the width that they read.
    """

    def __init__(self, flow: Dataflow, given: Mapping[str, Dims], parts: int) -> None:
        self.dims, self._flow, self._given, self._parts = dict(given), flow, given, parts
        self.cuts: dict[Value, Cut] = {}
        self.shared: set[Value] = set()
        self.indivisible: set[str] = set()
        self.products = list(filter(None, map(product_of, flow.ops)))
        if parts == 1:
            return
        self._split_pairs()
        for op in flow.ops:
            if is_look_up(op):
                self._split_weight(op.inputs[0], 0, Dim.VOCABULARY)
            elif op.name == "shard_map":  # which says itself how it wants its weights
                for value, dim in split_over(TENSOR, op):
                    self._split_weight(value, dim, Dim.HIDDEN)
        feeding = flow.upstream(product.x for product in self.products)
        for product in self.products:
            if product.columns and product.result not in self.cuts:
                self._split_alone(product, is_last=product.result not in feeding)
        for op in flow.ops:  # the engine's own constraints on activations name the replica axis
            if (hinted := constrained_over(TENSOR, op)) is not None and constrained_over(REPLICA, op) is None:
                self._split_as_constrained(op.inputs[0], hinted)
        for path, value in flow.graph.inputs.params.items():
            if (own := split_dim(self.dims.get(path, ()))) is not None:
                self.cuts = self._follow(value, own).cuts | self.cuts

    def shortfall(self) -> str | None:
        """What the user should know, if the devices will repeat much of each other's work."""
        parts, whole = self._parts, sorted(x for x in self.indivisible if split_dim(self.dims.get(x, ())) is None)
        if whole:
            sizes = sorted(range(2, 2 * parts + 1), key=lambda size: abs(size - parts))
            nearest = next((size for size in sizes if not Splits(self._flow, self._given, size).indivisible), None)
            return (
                f"tensor: mesh.tensor {parts} does not divide the heads or the width before {format_list(whole, 3)}, "
                "so those layers are not split. The result is the same"
                + (f"; to split them, try mesh.tensor {nearest}" if nearest else "")
            )
        if all(split_dim(dims) is None for dims in self.dims.values()):
            return (
                f"tensor: the loss has no matrix product that mesh.tensor {parts} can split, and the result is the "
                "same; set mesh.tensor to 1, or name dims with the key tensor in optimizer.rules"
            )
        return None

    def _split_pairs(self) -> None:
        """Splits the products that make a dim by columns, and those that sum over it by rows.

        The widest dims come first, so that an adapter follows its projection.
        """
        seeds = [(product, dim) for product in self.products if (dim := self._dim_to_follow(product)) is not None]
        seen: set[Place] = set()
        for product, dim in sorted(seeds, key=lambda seed: -seed[0].x.shape[seed[1]]):
            value = product.x
            if (value, dim) in seen or value in self.cuts:
                continue
            region = self._follow(value, dim)
            seen.update((each, cut.dim) for each, cut in region.cuts.items())
            writers, readers = writers_and_readers(region.cuts)
            readers = readers if product in readers else [*readers, product]
            detours = find_detours(self._flow, region.cuts, writers, readers)
            if detours is None or is_a_low_rank(region.cuts, writers, readers):
                continue
            divides = value.shape[dim] % self._parts == 0
            if divides and all(any(p.weight in region.cuts for p in each) for each in (writers, readers)):
                self._accept(region, Dim.HEADS if has_heads(region.cuts) else Dim.HIDDEN)
                self.shared.update(each.result for each in detours + shared_keys(self._flow, region.cuts))
            elif (writers and not divides) or (not writers and region.is_blocked):  # the width, or the heads
                self.indivisible.update(path for reader in readers for path in reader.weight.sources)

    def _dim_to_follow(self, product: Product) -> int | None:
        """Of the dims that a product sums over, the one along which the most work before it is independent.

        That tells heads from their width, which the scores lack. Heads that each have a product of their own count too.
        """
        x, batched = product.x, product.op.params["dimension_numbers"][1][1 - product.side]
        dims = [dim for dim in (*product.summed.values(), *batched) if x.shape[dim] > 1] if product.summed else []
        if len(dims) < 2:
            return dims[0] if dims and dims[0] not in batched else None

        def merit(dim: int) -> tuple[int, ...]:
            cuts = self._follow(x, dim, parts=x.shape[dim]).cuts  # whether the devices divide it is another matter
            size = sum(value.size for value in cuts if value.is_activation)
            is_apart = not is_summed_between_activations(cuts)
            is_heads, divides = has_heads(cuts), x.shape[dim] % self._parts == 0
            return product.weight in cuts, is_apart, is_heads or dim not in batched, is_heads or divides, size

        return max(dims, key=merit)

    def _split_as_constrained(self, value: Value, dim: int) -> None:
        """Follows the model's own hint, unless that is for the positions or the residual stream's width."""
        if value in self.cuts:
            return
        region = self._follow(value, dim)
        ops = (each.producer for each in region.cuts if each.producer and each.producer.name in PRODUCTS)
        is_written = any(operand.sources and operand in region.cuts for op in ops for operand in op.inputs)
        is_stream = find_detours(self._flow, region.cuts, *writers_and_readers(region.cuts)) is None
        if value.sources or (is_written and not is_stream):
            self._accept(region, Dim.HIDDEN)

    def _split_weight(self, value: Value, dim: int, meaning: Dim) -> None:
        if value.sources and value.shape[dim] >= self._parts:
            self._accept(self._follow(value, dim), meaning)

    def _split_alone(self, product: Product, *, is_last: bool) -> None:
        """A head keeps its logits split. A product with one result a row, as in adaLN, has little to gather."""
        dim, result_dim = next(iter(product.columns.items()))
        size, weight = product.weight.shape[dim], product.weight
        is_chosen = weight.sources <= self.dims.keys()
        tokens = math.prod(product.x.shape[x] for x in product.tokens)
        if is_last and (is_chosen or size >= max(self._parts, math.prod(weight.shape) // size)):
            if weight in (region := self._follow(product.result, result_dim)).cuts:
                self._accept(region, Dim.VOCABULARY)
        elif tokens <= rows_in(self._flow.graph.inputs.batch) and size % self._parts == 0:
            self._accept(self._follow(weight, dim), Dim.HIDDEN)

    def _follow(self, value: Value, dim: int, parts: int | None = None) -> Region:
        """Without the weights that are already known to be split in another way, or not at all."""
        region = follow(self._flow, value, whole_cut(value, dim), parts or self._parts, self.cuts)
        reached = {each.param: cut.dim for each, cut in region.cuts.items() if each.param}
        agree = {path for path, own in reached.items() if path not in self.dims or split_dim(self.dims[path]) == own}
        return region._replace(cuts={x: cut for x, cut in region.cuts.items() if x.is_activation or x.sources & agree})

    def _accept(self, region: Region, meaning: Dim) -> None:
        for value, cut in region.cuts.items():
            self.cuts.setdefault(value, cut)
            if value.param:
                self.dims.setdefault(value.param, split_dims(value.ndim, cut.dim, meaning))
