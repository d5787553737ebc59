"""Calls the fused attention kernel in place of a region that `read_scores` has proved to be attention."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.errors import divisors
from zerojax.fusion.axes import KEYS, QUERIES, ROWS, WIDTH, Placed, Unproven
from zerojax.fusion.masks import Band, Segments, Valid, is_the_same_array
from zerojax.fusion.scores import Scores
from zerojax.graph.constants import computed
from zerojax.graph.graph import Value
from zerojax.graph.rows import Digit
from zerojax.kernels import attention_bias
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import shard_count

_COPIES = "copies"  # the axis along which key heads are repeated
_FAR = 2.0**10  # its square hides a key, and it fits float16


class Fused:
    """Raises `Unproven` if the kernel does not take the scores' axes or masks.

    Attributes:
        inputs: the values that `run` takes.
        is_checked: whether the kernel is right only for some of the masks' values, which the step then looks at.
    """

    def __init__(self, scores: Scores, narrow_dtype: Any) -> None:
        self._scores, self._scale = scores, scores.scale
        key_heads = [name for name in scores.keys.axes if name not in (ROWS, KEYS, WIDTH)]
        self._heads = [*key_heads, *(x for x in scores.queries.axes if x not in (*scores.keys.axes, QUERIES))]
        if scores.keys.axes.keys() != scores.values.axes.keys() or ROWS in self._heads:
            raise Unproven("its queries, keys and values do not have the same rows")
        if not scores.keys.axes.keys() - {KEYS} <= scores.queries.axes.keys():
            raise Unproven("it has fewer query heads than key heads")
        self._queries = self._unscaled(scores.queries)
        keys, self._values = _without_copies(scores.keys, scores.values, key_heads)
        self._keys = self._unscaled(keys)
        self._dtype = jnp.result_type(*(each.value.dtype for each in (self._queries, self._keys, self._values)))
        self._dtype = narrow_dtype if narrow_dtype and self._dtype == jnp.float32 else self._dtype
        self._length, self._key_length = scores.queries.axes[QUERIES].count, scores.keys.axes[KEYS].count
        if self._length % shard_count(Dim.LENGTH):
            raise Unproven("mesh.context does not divide its length")
        self._mask = _positional([x for x in scores.conditions if isinstance(x, Band)], self._length, self._key_length)
        self._mask = self._mask._replace(soft_cap=scores.soft_cap)
        self._read_flags()
        self._width = max(each.axes[WIDTH].count for each in (self._queries, self._values)) + 8 * self._widens
        self._check_bias()
        placed = [
            self._queries,
            self._keys,
            self._values,
            *self._ids,
            *filter(None, [scores.bias]),
            *(each.flags for each in self._flags),
        ]
        self.inputs = [*(each.value for each in placed), *(value for value, _ in scores.factors)]

    def _read_flags(self) -> None:
        conditions = self._scores.conditions
        self._ids = [each.ids for each in conditions if isinstance(each, Segments)]
        self._flags = [each for each in conditions if isinstance(each, Valid)]
        if any(not _is_alike(ids, self._ids[0]) for ids in self._ids):
            raise Unproven("its mask compares several kinds of ids")
        of_keys = [each for each in self._flags if KEYS in each.flags.axes]
        of_queries = [each for each in self._flags if QUERIES in each.flags.axes]
        # Padding that hides queries and keys alike is a segment of its own. Otherwise an extra feature hides keys.
        self._widens = not all(
            any(x.wanted == each.wanted and is_the_same_array(x.flags, each.flags) for x in of_queries)
            for each in of_keys
        )
        if self._widens and self._scores.soft_cap:
            raise Unproven("it has both a soft cap and padding of the keys alone")
        are_booleans = all(each.flags.value.dtype == bool for each in self._flags)
        self.is_checked = bool(self._flags) and not (are_booleans and self._scores.averages_if_all_are_hidden)

    def _check_bias(self) -> None:
        """The kernel takes a bias in its own dtype, which must not round it."""
        if (bias := self._scores.bias) is None:
            return

        def like(placed: Placed, axis: str) -> jax.ShapeDtypeStruct:
            heads = math.prod(placed.axes[name].count for name in self._heads if name in placed.axes)
            return jax.ShapeDtypeStruct((self._rows, placed.axes[axis].count, heads, self._width), self._dtype)

        shapes = like(self._queries, QUERIES), like(self._keys, KEYS)
        if self._has_segments or bias.value.dtype != self._dtype or not attention_bias.takes(*shapes, self._mask):
            raise Unproven("it adds a bias to its scores that no kernel takes")

    @property
    def _has_segments(self) -> bool:
        return bool(self._ids) or (any(KEYS in each.flags.axes for each in self._flags) and not self._widens)

    def __str__(self) -> str:
        mask = self._mask
        has: dict[str, Any] = {"causal": mask.is_causal, f"a window of {mask.window}": mask.window}
        has |= {"segments": self._ids, "padding": self._flags, "a soft cap": mask.soft_cap, "a bias": self._scores.bias}
        return ", ".join(name for name, applies in has.items() if applies) or "no mask"

    def run(self, arrays: Mapping[Value, Any], otherwise: Callable[[], jax.Array]) -> jax.Array:
        """The region's result. `otherwise` gives it too, whatever the masks hold."""
        if not self.is_checked:
            return self._attend(arrays)
        numbers = [arrays[each.flags.value] for each in self._flags]
        is_right = jnp.stack([((array == 0) | (array == 1)).all() for array in numbers]).all()
        if not self._scores.averages_if_all_are_hidden:
            is_right &= self._all_see_a_key(arrays)
        return jax.lax.cond(is_right, functools.partial(self._attend, arrays), otherwise)

    def _unscaled(self, placed: Placed) -> Placed:
        """Back through casts to wider types and constant factors, which the kernel's own scale takes over."""
        while (op := (placed := _whole_origin(placed)).value.producer) and op.name in (
            "mul",
            "div",
            "convert_element_type",
        ):
            if op.name == "convert_element_type":
                if not op.inputs[0].is_float or op.inputs[0].dtype.itemsize > placed.value.dtype.itemsize:
                    break
            elif op.inputs[1].size == 1 and (number := computed(op.inputs[1])) is not None and number.item():
                self._scale *= float(number.item()) ** (1 if op.name == "mul" else -1)
            else:
                break
            placed = placed._replace(value=op.inputs[0])
        return placed

    def _valid(self, arrays: Mapping[Value, Any], axis: str) -> jax.Array:
        """Booleans [rows, length]."""
        valid = jnp.ones((self._rows, self._length if axis == QUERIES else self._key_length), bool)
        for flags, wanted in (each for each in self._flags if axis in each.flags.axes):
            valid &= (flags.arranged(arrays[flags.value], [ROWS], [axis]) != 0) == wanted
        return valid

    @property
    def _rows(self) -> int:
        return self._queries.axes[ROWS].count if ROWS in self._queries.axes else 1

    def _all_see_a_key(self, arrays: Mapping[Value, Any]) -> jax.Array:
        """It may be false though they do."""
        of_keys, mask = self._valid(arrays, KEYS), self._mask
        sees = of_keys[:, mask.start : mask.start + self._length].all(1)
        if not (self._ids or mask.window):
            sees = of_keys[:, : mask.start + 1 if mask.is_causal else None].any(1)
        return sees.all() & self._valid(arrays, QUERIES).all()

    def _dense_bias(self, arrays: Mapping[Value, Any]) -> jax.Array:
        bias = self._scores.bias
        assert bias
        names, axes = [*self._heads, QUERIES, KEYS], {**self._scores.keys.axes, **self._scores.queries.axes}
        array = bias.arranged(arrays[bias.value], *([name] for name in names))
        return jnp.broadcast_to(array, [axes[name].count for name in names]).reshape(-1, self._length, self._key_length)

    def _attend(self, arrays: Mapping[Value, Any]) -> jax.Array:
        queries, keys, values = (
            each.arranged(arrays[each.value], [ROWS], [axis], self._heads, [WIDTH]).astype(self._dtype)
            for each, axis in ((self._queries, QUERIES), (self._keys, KEYS), (self._values, KEYS))
        )
        of_keys, mask, value_width = self._valid(arrays, KEYS), self._mask, values.shape[3]
        width = self._width
        scale = math.prod(
            (arrays[x].reshape(()).astype(jnp.float32) ** n for x, n in self._scores.factors),
            start=self._scale * width**0.5,
        )
        if self._scores.factors or abs(scale - 1) > jnp.finfo(self._dtype).eps / 2:
            queries = (queries.astype(jnp.float32) * scale).astype(self._dtype)
        is_valid = of_keys[:, :, None, None]
        last = (_FAR, jnp.where(is_valid, 0, -_FAR), is_valid) if self._widens else (0, 0, 0)
        queries, keys, wide_values = map(_widened, (queries, keys, values), [width] * 3, last)
        if self._has_segments:
            ids = self._ids[0].arranged(arrays[self._ids[0].value], [ROWS], [KEYS]) if self._ids else 0
            ids = jnp.broadcast_to(ids, of_keys.shape).astype(jnp.int32)
            ids = ids if self._widens or not self._flags else jnp.where(of_keys, ids, ids.max() + 1)
            mask = mask._replace(segments=(ids, ids))
        if self._scores.bias:
            result = attention_bias.attend(queries, keys, wide_values, self._dense_bias(arrays), mask)
        else:
            result = causal_attention(queries, keys, wide_values, mask)
        if self._flags:
            sees = self._valid(arrays, QUERIES)[:, :, None, None] & (result[..., -1:] > 0.5 if self._widens else True)
            mean = jnp.repeat(values.mean(1, keepdims=True), queries.shape[2] // values.shape[2], 2)
            result = jnp.where(sees, result[..., :value_width], mean)
        placed = self._scores.result
        return placed.restored(result[..., :value_width], [ROWS, QUERIES, *self._heads, WIDTH]).astype(
            placed.value.dtype
        )


def _widened(array: jax.Array, width: int, feature: Any) -> jax.Array:
    """With zeros up to `width`, the last of which is `feature`."""
    if array.shape[3] == width:
        return array
    more = jnp.broadcast_to(jnp.arange(array.shape[3], width) == width - 1, (*array.shape[:3], width - array.shape[3]))
    return jnp.concatenate([array, jnp.where(more, feature, 0).astype(array.dtype)], 3)


def _positional(bands: list[Band], length: int, key_length: int) -> AttentionMask:
    least, most = max([-math.inf, *(x.least for x in bands)]), min([math.inf, *(x.most for x in bands)])
    hides_later, hides_earlier = least > 1 - key_length, most < length - 1
    if not (hides_later or hides_earlier):
        return AttentionMask(is_causal=False)
    if length - key_length <= least <= 0 and least <= most:
        return AttentionMask(int(-least), window=int(most - least + 1) if hides_earlier else None)
    if length == key_length and least == -most and most > 0:
        return AttentionMask(window=int(most + 1), is_causal=False)
    raise Unproven("its mask is a band that is neither causal nor a window")


def _is_alike(one: Placed, other: Placed) -> bool:
    return one.value is other.value and one.axes == other.axes


def _whole_origin(placed: Placed) -> Placed:
    origin = placed.origin()
    return origin if origin.axes.keys() == placed.axes.keys() else placed


def _without_copies(keys: Placed, values: Placed, heads: list[Hashable]) -> tuple[Placed, Placed]:
    """The keys and values before their heads were repeated for groups of queries."""

    def before(placed: Placed, copies: int) -> Placed | None:
        dim, inner, count = placed.axes[heads[-1]]
        axes = {
            **placed.axes,
            _COPIES: Digit(dim, inner, copies),
            heads[-1]: Digit(dim, inner * copies, count // copies),
        }
        axes = {name: digit for name, digit in axes.items() if digit.count > 1}
        origin = Placed(placed.value, axes).origin()
        return origin if origin.axes.keys() == axes.keys() - {_COPIES} else None

    for copies in sorted(divisors(keys.axes[heads[-1]].count), reverse=True)[:-1] if heads else ():
        if (fewer_keys := before(keys, copies)) and (fewer_values := before(values, copies)):
            return fewer_keys, fewer_values
    return keys, values
