"""Follows the rows through a loss, and says of each value how it depends on them.

The model is whatever leads to a product with weights. There, statistics of the rows and operations that cannot be
followed, such as a sort by experts, are left to each microbatch. Anywhere else, what cannot be followed is `MIXED`,
which may cost time and is never wrong.
"""

from collections.abc import Sequence

import jax

from zerojax.graph.builder import bodies
from zerojax.graph.constants import is_known
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.dims import is_reshape
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.graph.moves import ELEMENTWISE, TRIP, Fate, indexed_dims, move
from zerojax.graph.operations import EXPERTS, PREFIX, ROW_SUM
from zerojax.graph.products import DOTS, PRODUCTS
from zerojax.graph.rows import Digit
from zerojax.microbatches.calls import through_call
from zerojax.microbatches.counterparts import Counterparts
from zerojax.microbatches.sums import POOLED, Dependence, Role, growth, ratio_of_constants, ratio_of_sums
from zerojax.shared import rows_of

EXTREMES = ("reduce_max", "reduce_min", "reduce_or", "reduce_and")
_SAME, _LOST, _MIXED = Dependence(Role.SAME), Dependence(Role.ROWS, None), Dependence(Role.MIXED)


def multiplies_by_weights(op: Op) -> bool:
    """A shared model's arrays count as weights, and a call that stays whole counts as a product."""
    is_product = op.name in (*PRODUCTS, "shard_map", "pallas_call", EXPERTS)
    return is_product and any(x.ndim and not x.uses_batch and (x.uses_weights or x.uses_state) for x in op.inputs)


def values_in_model(flow: Dataflow) -> set[Value]:
    return flow.upstream(value for op in flow.ops if multiplies_by_weights(op) for value in op.inputs)


class Dependences:
    """Reads a loss's graph. The values that are `given` come from the whole batch, whatever a microbatch would compute.

    Attributes:
        of: the dependence of each value.
        fed: the inputs of operations that a microbatch must be given, since it would compute something else.
        wanted: the constants that should have been among those `given`.
    """

    def __init__(self, flow: Dataflow, other: Counterparts, group: int, microbatches: int, given: set[Value]) -> None:
        graph, self._other, self._microbatches, self._given = flow.graph, other, microbatches, given
        self._flow, self._in_model = flow, values_in_model(flow)
        self._kept = flow.upstream(jax.tree.leaves(graph.outputs[1:]), lambda op: not multiplies_by_weights(op))
        self._top, self._bodies = set(graph.ops), dict[tuple[object, ...], list[Dependence]]()
        self.of: dict[Value, Dependence] = {}
        self.fed: list[tuple[Op, int, Digit | None]] = []
        self.wanted: set[Value] = set()
        batch = jax.tree.leaves(rows_of(graph.inputs.batch))
        self.rows, self.groups = batch[0].shape[0], batch[0].shape[0] // group
        by_rows = Dependence(Role.ROWS, (Digit(0, group, self.groups),))
        inputs = jax.tree.leaves(graph.inputs)
        self._read(graph, [by_rows if x in batch else _SAME._replace(is_heavy=x.uses_weights) for x in inputs])

    def __call__(self, value: Value, reader: Op | None = None) -> Dependence:
        if value in self._given:
            return _MIXED._replace(is_heavy=value.uses_weights)
        if value.constant is None:
            return self.of.get(value, _SAME)
        ratio = self._other.ratio(value, reader, lambda x: self(x).role is Role.ROWS)
        is_zero = ratio == 1 and not value.shape and is_known(value) and value.constant == 0
        return _SAME._replace(ratio=0.0 if is_zero else ratio)

    def scaled_dim(self, value: Value) -> Digit | None:
        """The one dim that grows with the rows, if there is one, with the rows as its major part."""
        pairs = enumerate(zip(value.shape, self._other.shape(value) or value.shape, strict=True))
        match [(dim, whole, part) for dim, (whole, part) in pairs if whole != part]:
            case [(dim, whole, part)] if whole == part * self._microbatches and whole % self.groups == 0:
                return Digit(dim, whole // self.groups, self.groups)
        return None

    def _read(self, graph: Graph, inputs: Sequence[Dependence]) -> list[Dependence]:
        self.of.update(zip(jax.tree.leaves(graph.inputs), inputs, strict=True))
        for op in graph.ops:
            given = [self(value, op) for value in op.inputs]
            if op.name == "optimization_barrier":
                self.of.update(zip(op.outputs, given, strict=True))
                continue
            is_heavy, is_statistic = any(x.is_heavy for x in given), any(x.is_statistic for x in given)
            for value, new in zip(op.outputs, self._outputs(op, given), strict=True):
                new = new._replace(is_statistic=new.is_pooled and (is_statistic or new.is_statistic))
                self.of[value] = new._replace(is_heavy=True) if is_heavy else new
        return [self(value) for value in jax.tree.leaves(graph.outputs)]

    def _outputs(self, op: Op, inputs: list[Dependence]) -> list[Dependence]:
        roles = {each.role for each in inputs}
        if op.name == ROW_SUM:
            is_by_rows = all(each.role in (Role.ROWS, Role.SAME) and not each.is_unsettled for each in inputs[1:])
            return [Dependence(Role.SUM, is_heavy=True) if is_by_rows else inputs[0]]
        # Whatever the whole batch gives without the model goes back to the microbatches where it meets a product.
        meets_model = op.name in (*PRODUCTS, "gather") or any(x.is_heavy and x.role is Role.SAME for x in inputs)
        if Role.ROWS in roles or (meets_model and any(x.role is Role.MIXED and not x.is_heavy for x in inputs)):
            return self._by_rows(op, inputs)
        if roles <= {Role.SAME}:
            return self._call(op, inputs) if self._enters(op) else [self._same(op, inputs, x) for x in op.outputs]
        return [_MIXED if Role.MIXED in roles else self._pooled(op, inputs, value) for value in op.outputs]

    def _same(self, op: Op, inputs: list[Dependence], out: Value) -> Dependence:
        if op.name == "random_bits" and self._other.is_resized(out):
            return _LOST  # each microbatch draws for its own rows
        if out.dtype is None or jax.dtypes.issubdtype(out.dtype, jax.dtypes.prng_key):
            return _SAME
        is_resized = any(map(self._other.is_resized, (*op.inputs, out))) or not self._other.has(op)
        if is_resized and op.name == "reduce_sum" and inputs[0].ratio and (terms := self._other.terms(op)):
            return _SAME._replace(ratio=inputs[0].ratio * terms)  # as in jnp.ones_like(x).sum()
        return _SAME._replace(ratio=None if is_resized and not _keeps_elements(op) else ratio_of_constants(op, inputs))

    def _pooled(self, op: Op, inputs: list[Dependence], out: Value) -> Dependence:
        if inputs[0].role is Role.EXTREME and op.name in ("convert_element_type", "stop_gradient"):
            return inputs[0]
        left = {tuple(move(op, i, each.digits, out)) for i, each in enumerate(inputs) if each.digits}
        digits = tuple(x for moved in left for x in moved if isinstance(x, Digit))
        can_add = len(left) <= 1 and all(x is Fate.REDUCED or isinstance(x, Digit) for moved in left for x in moved)
        ratio = ratio_of_sums(op, inputs, self._microbatches) if can_add and self._other.has(op) else None
        if ratio is not None and (digits or self._fits(out, ())):
            return Dependence(Role.SUM, digits, ratio)
        return POOLED._replace(ratio=growth(op, inputs, self._microbatches))

    def _by_rows(self, op: Op, given: list[Dependence]) -> list[Dependence]:
        in_model = isinstance(op, Layer) or multiplies_by_weights(op) or not self._in_model.isdisjoint(op.outputs)
        is_heavy = multiplies_by_weights(op) or any(each.is_heavy or each.is_statistic for each in given)
        is_in_a_layer = in_model and (is_heavy or op not in self._top)
        is_local = is_in_a_layer or any(each.is_statistic for each in given)  # it is left to each microbatch
        inputs, fed = list(given), []
        for position, (value, each) in enumerate(zip(op.inputs, given, strict=True)):
            if each.is_statistic or (each.is_pooled and is_local and (each.is_heavy or op not in self._top)):
                inputs[position] = _SAME
            elif each.is_pooled or each.role is Role.MIXED:
                digit = self.scaled_dim(value)
                if each.is_heavy or not self._can_feed(op, position) or not (digit or self._is_fixed(value)):
                    return [_MIXED] * len(op.outputs)
                inputs[position] = Dependence(Role.ROWS, (digit,)) if digit else _SAME
                fed.append((op, position, digit))
            elif each.is_unsettled and not (is_local or self._enters(op) or (in_model and not value.is_float)):
                if self._numbers_rows(op, value):
                    continue
                if op not in self._top:
                    return [_MIXED] * len(op.outputs)
                self._want(value)
            elif each.digits is None and not (is_local or _keeps_elements(op)) and (digit := self.scaled_dim(value)):
                inputs[position] = each._replace(digits=(digit,), is_guessed=value.shape[digit.dim] != self.rows)
        if not any(each.role is Role.ROWS for each in inputs) or not (is_local or self._is_matched(op)):
            return [_MIXED] * len(op.outputs)
        if indexed_dims(op) and any(each.role is Role.MIXED for each in self._indices(op, of_rows=True)):
            return [_MIXED] * len(op.outputs)
        # Integers from the whole batch may be offsets into its arrays, which a microbatch's kernel must not get.
        is_local &= op.name == "gather" or all(op.inputs[i].is_float for _, i, digit in fed if digit)
        if self._enters(op):
            outputs = self._call(op, inputs, is_local=is_local)
        else:
            outputs = [self._moved(op, inputs, value, is_local=is_local) for value in op.outputs]
        self.fed += fed if any(each.role is not Role.MIXED for each in outputs) else []
        return [x._replace(is_heavy=True) if is_heavy and x.role is not Role.SAME else x for x in outputs]

    def _moved(self, op: Op, inputs: list[Dependence], out: Value, *, is_local: bool) -> Dependence:
        """The result of a primitive that reads rows."""
        by_rows = {position: each for position, each in enumerate(inputs) if each.role is Role.ROWS}
        moves = {tuple(move(op, position, each.digits, out)) for position, each in by_rows.items() if each.digits}
        fates = {x for moved in moves for x in moved if isinstance(x, Fate)}
        if not moves and op.name == "reduce_sum" and not out.shape and not is_local and op.inputs[0].shape:
            return Dependence(Role.SUM)
        if not moves or Fate.LOST in fates:
            return self._lost(out) if is_local or (not moves and _keeps_elements(op)) else _MIXED
        digits, *others = {tuple(sorted(x for x in moved if isinstance(x, Digit))) for moved in moves}
        joins_rows = op.name == "concatenate" and op.params["dimension"] in (digit.dim for digit in digits)
        if Fate.REORDERED in fates or others or (joins_rows and len(by_rows) < len(inputs) and not is_local):
            return _MIXED
        if not (is_local or self._fits(out, digits)):
            return _MIXED if digits else POOLED
        if not fates:
            return Dependence(Role.ROWS, digits, is_guessed=all(x.is_guessed for x in by_rows.values() if x.digits))
        if op.name in ("reduce_sum", *DOTS) or (op.name == "scatter-add" and inputs[0] == _SAME._replace(ratio=0)):
            pooled = Dependence(Role.SUM, digits) if self._fits(out, digits) else POOLED
        else:
            pooled = Dependence(Role.EXTREME, reduction=op.name) if op.name in EXTREMES and not digits else POOLED
        return pooled._replace(is_statistic=out in self._kept and out.ndim > 0)

    def _lost(self, out: Value) -> Dependence:
        return POOLED if out not in self._in_model and self._is_fixed(out) else _LOST

    def _call(self, op: Op, inputs: list[Dependence], *, is_local: bool = False) -> list[Dependence]:
        """What the layers pool inside a call, such as a balance loss in a scan, is a statistic of each microbatch.

        So is whatever a `Pipeline`'s block does with its rows.
        """

        def settled(each: Dependence, out: Value) -> Dependence:
            if isinstance(op, Layer) and each.role in (Role.POOLED, Role.MIXED):
                return _LOST
            if each.role is not Role.POOLED:
                return each
            if is_local and out in self._in_model:
                return _LOST
            if is_local and each.ratio and out.is_float and not self._in_model.isdisjoint(op.outputs):
                return Dependence(Role.SUM, ratio=each.ratio / self._microbatches)
            return each if self._is_fixed(out) else _MIXED

        return list(map(settled, through_call(op, inputs, self._read_body, self), op.outputs))

    def _read_body(self, body: Graph, inputs: Sequence[Dependence]) -> list[Dependence]:
        """Layers may share a body."""
        if (key := (body, *inputs)) not in self._bodies:
            self._bodies[key] = self._read(body, inputs)
        return self._bodies[key]

    def _want(self, value: Value) -> None:
        """Notes the constants that make `value` change with the number of rows."""

        def has_causes(op: Op | None) -> bool:
            return op is not None and any(self(each, op).is_unsettled for each in op.inputs)

        before = self._flow.upstream([value], has_causes)
        self.wanted |= {x for x in before if (x is value or self(x).is_unsettled) and not has_causes(x.producer)}

    def _numbers_rows(self, op: Op, value: Value) -> bool:
        """Whether `value` only picks rows of its own microbatch, as the first index of `x[arange(len(x)), labels]`."""
        ids = op.outputs[0] if op.name == "concatenate" else value
        return bool(ids.consumers) and all(
            is_index_of(reader, ids) and not any(x.is_unsettled for x in self._indices(reader, of_rows=False))
            for reader in ids.consumers
        )

    def _indices(self, op: Op, *, of_rows: bool) -> list[Dependence]:
        """Those of a gather's or a scatter's indices that go into the dims with rows, or into the others."""
        (source, ids, *_), dims = op.inputs, indexed_dims(op)
        is_joined = ids.producer and ids.producer.name == "concatenate" and len(ids.producer.inputs) == len(dims)
        parts = ids.producer.inputs if ids.producer and is_joined else [ids] * len(dims)
        row_dims = [digit.dim for digit in self(source).digits or [self.scaled_dim(source)] if digit]
        return [self(part) for dim, part in zip(dims, parts, strict=True) if (dim in row_dims) == of_rows]

    def _enters(self, op: Op) -> bool:
        return op.name != "shard_map" and not op.name.startswith(PREFIX) and bool(bodies(op))

    def _can_feed(self, op: Op, position: int) -> bool:
        return op in self._top and self._other.has(op) and self._other.shape(op.inputs[position]) is not None

    def _is_matched(self, op: Op) -> bool:
        return self._other.has(op) or is_reshape(op) or op.name in ("broadcast_in_dim", "convert_element_type")

    def _is_fixed(self, value: Value) -> bool:
        return self._other.shape(value) == value.shape

    def _fits(self, value: Value, digits: Sequence[Digit]) -> bool:
        """Whether only the dims that hold the rows are smaller in a microbatch."""
        shape, dims = self._other.shape(value) or value.shape, {digit.dim for digit in digits}
        return TRIP in dims or all(dim in dims or size == value.shape[dim] for dim, size in enumerate(shape))


def is_index_of(op: Op, value: Value) -> bool:
    return bool(indexed_dims(op)) and op.inputs[1] is value


def _keeps_elements(op: Op) -> bool:
    return op.name in ELEMENTWISE or op.name in ("broadcast_in_dim", "transpose") or is_reshape(op)
