"""A weight with a LoRA adapter, which follows the weight through casts, slices and reshapes to its products."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from zerojax.graph.deferred import Deferred, whole
from zerojax.graph.graph import Op
from zerojax.graph.products import free_dims

RANK, BITS = -1, -2
Labels = tuple[int, ...]
"""For each dim of an array, the dim of the weight that it runs along, or `RANK`, or `BITS` for those of a key."""

_EVERY_ARRAY = ("convert_element_type", "stop_gradient")
_BROADCAST = "broadcast_dimensions"
_BASE_ALONE = ("sharding_constraint", "name", "copy", "reduce_precision")


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["base", "parts"], meta_fields=["labels", "scale", "rate", "on_merge"]
)
@dataclasses.dataclass(frozen=True)
class LowRank(Deferred):
    """`base` + `scale` · A · B. The `parts` are A and B, and with a dropout `rate`, a key for each matrix."""

    base: Any
    parts: list[Any]
    labels: tuple[Labels, ...]
    scale: float
    rate: float
    on_merge: Callable[[], None]

    def whole(self) -> jax.Array:
        self.on_merge()
        dims = tuple(range(self.base.ndim))
        change, labels = _contract(self.parts[0] * self.scale, self.labels[0], self.parts[1], self.labels[1], dims)
        return self.base + _arranged(change, labels, dims, self.base.shape)

    def as_layers(self) -> Self | None:
        if any(labels[0] != 0 for labels in self.labels):
            return None
        return dataclasses.replace(self, labels=tuple(tuple(x - (x > 0) for x in each[1:]) for each in self.labels))

    def through(self, op: Op, position: int, operands: Sequence[Any]) -> Sequence[Any] | None:
        def on_base() -> Sequence[Any]:
            return op.apply(*(self.base if index == position else x for index, x in enumerate(operands)))

        if any(isinstance(x, Deferred) for x in operands[position + 1 :]):
            others = [x if index == position else whole(x) for index, x in enumerate(operands)]
            return self.through(op, position, others) if op.name == "dot_general" else None
        if op.name == "dot_general":
            return [on_base()[0] + self._dot(op, position, operands[1 - position])]
        if op.name == "conv_general_dilated" and position and self._is_a_filter(op):
            return [on_base()[0] + self._convolve(op, operands[0])]
        if op.name in _EVERY_ARRAY and op.outputs[0].is_float:
            return [self._with(on_base()[0], [op.apply(x)[0] for x in self.parts[:2]] + self.parts[2:])]
        if op.name in _BASE_ALONE:
            return [self._with(on_base()[0], self.parts)]
        if (op.name == "mul" or (op.name == "div" and not position)) and not op.inputs[1 - position].shape:
            scaled = op.apply(*(self.parts[1] if index == position else x for index, x in enumerate(operands)))[0]
            return [self._with(on_base()[0], [self.parts[0], scaled, *self.parts[2:]])]
        moved = self._moved(op, operands)
        return moved and [dataclasses.replace(x, base=base) for x, base in zip(moved, on_base(), strict=True)]

    def _with(self, base: jax.Array, parts: list[Any]) -> Self:
        return dataclasses.replace(self, base=base, parts=parts)

    def _dot(self, op: Op, side: int, x: jax.Array) -> jax.Array:
        (summed, batched), free, ndim = op.params["dimension_numbers"], free_dims(op), self.base.ndim
        shared = dict(zip((*summed[1 - side], *batched[1 - side]), (*summed[side], *batched[side]), strict=True))
        of_x = tuple(shared.get(dim, ndim + dim) for dim in range(x.ndim))
        by_place = {at: dim for dim, at in free[side].items()} | {at: of_x[dim] for dim, at in free[1 - side].items()}
        of_result = (*batched[side], *(by_place[place] for place in sorted(by_place)))
        first, second = sorted((0, 1), key=lambda factor: -len(set(summed[side]) & set(self.labels[factor])))
        kept, precision, dtype = (*of_result, *self.labels[second]), op.params["precision"], op.outputs[0].dtype
        thin, labels = _contract(self._dropped(x), of_x, self.parts[first], self.labels[first], kept, precision)
        thin *= jnp.asarray(self.scale, thin.dtype)
        y, labels = _contract(thin, labels, self.parts[second], self.labels[second], of_result, precision, dtype)
        return _arranged(y, labels, of_result, op.outputs[0].shape)

    def _is_a_filter(self, op: Op) -> bool:
        out, *others = op.params["dimension_numbers"].rhs_spec
        is_grouped = op.params["feature_group_count"] > 1 or op.params["batch_group_count"] > 1
        return not is_grouped and [*map(set, self.labels[:2])] == [{*others, RANK}, {out, RANK}]

    def _convolve(self, op: Op, x: jax.Array) -> jax.Array:
        """A is a filter with an output for each index of the rank, and B mixes those."""
        numbers, dims = op.params["dimension_numbers"], tuple(range(x.ndim))
        out, channels = numbers.rhs_spec[0], numbers.out_spec[1]
        filters = self.parts[0].transpose([self.labels[0].index(RANK if dim == out else dim) for dim in dims])
        thin = op.apply(self._dropped(x), filters)[0] * self.scale
        of_thin = tuple(RANK if dim == channels else dim for dim in dims)
        of_b = tuple(RANK if label == RANK else channels for label in self.labels[1])
        y, labels = _contract(thin, of_thin, self.parts[1], of_b, dims, op.params["precision"], thin.dtype)
        return _arranged(y, labels, dims, op.outputs[0].shape)

    def _dropped(self, x: jax.Array) -> jax.Array:
        if not self.rate:
            return x
        bits = jnp.moveaxis(self.parts[2], self.labels[2].index(BITS), -1)
        key = jax.random.wrap_key_data(bits[(0,) * (bits.ndim - 1)])
        return jnp.where(jax.random.bernoulli(key, 1 - self.rate, x.shape), x / (1 - self.rate), 0)

    def _moved(self, op: Op, operands: Sequence[Any]) -> list[Self] | None:
        """For each result of an operation that only moves elements, the parts that go with it."""
        params, before, after = op.params, op.inputs[0].shape, op.outputs[0].shape
        if op.name == "transpose":
            return [self._relabelled({old: new for new, old in enumerate(params["permutation"])})]
        if op.name == "broadcast_in_dim" and op.inputs[0].size == math.prod(after[i] for i in params[_BROADCAST]):
            return [self._relabelled(dict(enumerate(params[_BROADCAST])))]
        if op.name == "squeeze" or (op.name == "reshape" and params["dimensions"] is None):
            reshaped = self._reshaped(before, after)
            return [reshaped] if reshaped else None
        if op.name == "dynamic_slice":
            spans = zip(operands[1:], params["slice_sizes"], strict=True)
            cuts = [functools.partial(jax.lax.dynamic_slice_in_dim, start_index=i, slice_size=n) for i, n in spans]
            return [self._sliced({dim: cut for dim, cut in enumerate(cuts) if after[dim] < before[dim]})]
        if op.name == "slice":
            bounds = zip(
                params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(before), strict=True
            )
            return [self._sliced({dim: _cut(*span) for dim, span in enumerate(bounds) if after[dim] < before[dim]})]
        if op.name in ("split", "unstack"):
            dim = params["axis"]
            stops = itertools.accumulate(map(int, params.get("sizes") or [1] * before[dim]), initial=0)
            pieces = [self._sliced({dim: _cut(*span)}) for span in itertools.pairwise(stops)]
            one = (*before[:dim], 1, *before[dim + 1 :])
            return pieces if op.name == "split" else [piece._reshaped(one, after) or piece for piece in pieces]
        return None

    def _relabelled(self, new: dict[int, int]) -> Self:
        return dataclasses.replace(self, labels=tuple(tuple(new.get(x, x) for x in each) for each in self.labels))

    def _sliced(self, cuts: dict[int, Callable[..., jax.Array]]) -> Self:
        parts = list(self.parts)
        for (index, labels), (dim, cut) in itertools.product(enumerate(self.labels), cuts.items()):
            parts[index] = cut(parts[index], axis=labels.index(dim)) if dim in labels else parts[index]
        return self._with(self.base, parts)

    def _reshaped(self, before: tuple[int, ...], after: tuple[int, ...]) -> Self | None:
        """None if it joins dims of which a part has only some, as it would inputs and outputs."""
        groups, parts, all_labels = list(_groups(before, after)), [], []
        for part, labels in zip(self.parts, self.labels, strict=True):
            order, new = list[int](), list[int]()
            for label in labels:
                olds, news = next(((olds, news) for olds, news in groups if label in olds), ([label], [label]))
                if not set(olds) <= set(labels):
                    return None
                if label == olds[0]:
                    order += map(labels.index, olds)
                    new += news
            moved = part.transpose(order)
            ones = [dim for dim, old in enumerate(order) if labels[old] >= 0 and before[labels[old]] == 1]
            shape = [after[label] if label >= 0 else part.shape[labels.index(label)] for label in new]
            parts.append(jnp.squeeze(moved, ones).reshape(shape))
            all_labels.append(tuple(new))
        return dataclasses.replace(self, parts=parts, labels=tuple(all_labels))


def _cut(start: int, stop: int, stride: int = 1) -> Callable[..., jax.Array]:
    return functools.partial(jax.lax.slice_in_dim, start_index=start, limit_index=stop, stride=stride)


def _groups(before: tuple[int, ...], after: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of dims that hold the same elements in two shapes. A dim of size 1 becomes none."""
    yield from (([dim], []) for dim, size in enumerate(before) if size == 1)
    olds, news = ([dim for dim, size in enumerate(shape) if size > 1] for shape in (before, after))
    while olds:
        old, new = [olds.pop(0)], [news.pop(0)]
        while (excess := math.prod(before[dim] for dim in old) - math.prod(after[dim] for dim in new)) != 0:
            (new if excess > 0 else old).append((news if excess > 0 else olds).pop(0))
        yield old, new


def _contract(
    x: jax.Array, of_x: Labels, w: jax.Array, of_w: Labels, kept: Labels, precision: Any = None, dtype: Any = None
) -> tuple[jax.Array, Labels]:
    """Their product, summed over the dims that are not `kept`, and its labels."""
    if alone := [dim for dim, label in enumerate(of_x) if label not in (*of_w, *kept)]:
        x, of_x = x.sum(alone), tuple(label for label in of_x if label in (*of_w, *kept))
    summed, batched = ([label for label in of_x if label in of_w and (label in kept) == stays] for stays in (0, 1))
    numbers: Any = tuple(([*map(of_x.index, each)], [*map(of_w.index, each)]) for each in (summed, batched))
    y = jax.lax.dot_general(x, w, numbers, precision, dtype or jnp.result_type(x, w))
    return y, (*batched, *(label for label in of_x + of_w if label not in (*summed, *batched)))


def _arranged(array: jax.Array, labels: Labels, wanted: Labels, shape: tuple[int, ...]) -> jax.Array:
    """With the `wanted` dims, along some of which it may be constant."""
    places = sorted(map(wanted.index, labels))
    return jax.lax.broadcast_in_dim(array.transpose([labels.index(wanted[at]) for at in places]), shape, places)
