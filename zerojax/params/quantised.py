"""Stores a frozen matrix in 4 or 8 bits a value, with a float32 scale for each block of 64 values.

The stored array is of bytes, and has the matrix's rank, so it is stacked and sharded like any other parameter. Its
blocks lie along the first input dim, each as its codes and then the four bytes of its scale. The same code runs on
NumPy's arrays and on JAX's.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.sharding.axes import Dims
from zerojax.sharding.transfer import Region, Streamed, slices

Code = Literal["nf4", "int8"]

BLOCK = 64
# NormalFloat4, from "QLoRA: Efficient Finetuning of Quantized LLMs" (Dettmers and others, 2023).
_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_SCALE_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Quantised:
    """The stored form of a matrix of this `shape`. An array may have more dims in front, for a stack of matrices.

    A block is 64 consecutive inputs of one output. As in bitsandbytes, if the inputs do not divide into blocks, a
    block runs on into the next output.
    """

    code: Code
    shape: tuple[int, ...]
    in_dims: tuple[int, ...]

    @classmethod
    def of(cls, code: Code, shape: tuple[int, ...], in_dims: tuple[int, ...], out_dims: tuple[int, ...]) -> Self:
        first = min(in_dims + out_dims)
        return cls(code, shape[first:], tuple(dim - first for dim in in_dims))

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = dict.fromkeys(self._blocked, 1) | {self.in_dims[0]: self._blocks * self._block_bytes}
        return *shape[: -len(self.shape)], *(sizes.get(dim, size) for dim, size in enumerate(self.shape))

    def logical_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return *stored[: -len(self.shape)], *self.shape

    def stored_dims(self, dims: Dims, parts: int) -> Dims:
        """The tensor axis, of so many `parts`, splits the inputs only if each device then has whole blocks."""
        whole = set(self._blocked) - ({self.in_dims[0]} if self._is_aligned and not self._blocks % parts else set())
        return tuple(None if index in whole else dim for index, dim in enumerate(dims, len(self.shape) - len(dims)))

    def pack(self, weight: Any) -> Any:
        xp, at = _library(weight), weight.ndim - len(self.shape)
        values = self._in_order(weight.astype(np.float32))
        padding = [(0, -size % BLOCK if dim == at else 0) for dim, size in enumerate(values.shape)]
        values = _cut(xp.pad(values, padding) if padding[at][1] else values, at, BLOCK)
        scales = xp.abs(values).max(at + 1, keepdims=True)
        values = values * (np.float32(1) / xp.maximum(scales, np.finfo(np.float32).tiny))
        if self.code == "int8":
            codes = (xp.rint(values * np.float32(127)) + 128).astype(np.uint8)
        else:
            midpoints = (_LEVELS[:-1] + _LEVELS[1:]) / 2
            codes = functools.reduce(xp.add, ((values > point).astype(np.uint8) for point in midpoints))
            high, low = xp.split(codes, 2, at + 1)
            codes = high << 4 | low
        scale_bytes = [(scales.view(np.uint32) >> 8 * byte).astype(np.uint8) for byte in range(_SCALE_BYTES)]
        blocks = xp.concatenate([codes, *scale_bytes], at + 1)
        sizes = [*blocks.shape[:at], *[1] * len(self._blocked), *blocks.shape[at + 2 :]]
        sizes[at + self._blocked.index(self.in_dims[0])] = blocks.shape[at] * blocks.shape[at + 1]
        return self._in_place(blocks.reshape(sizes))

    def expand(self, stored: Any) -> Any:
        """In float32."""
        xp, at = _library(stored), stored.ndim - len(self.shape)
        blocks = _cut(self._in_order(stored), at, self._block_bytes)
        codes, *scale_bytes = xp.split(blocks, [*range(self._block_bytes - _SCALE_BYTES, self._block_bytes)], at + 1)
        bits = functools.reduce(xp.bitwise_or, (x.astype(np.uint32) << 8 * i for i, x in enumerate(scale_bytes)))
        if self.code == "int8":
            levels = (codes.astype(np.float32) - 128) * np.float32(1 / 127)
        else:
            levels = _look_up(xp.concatenate([codes >> 4, codes & 15], at + 1))
        outer, inner, sizes = blocks.shape[:at], blocks.shape[at + 2 :], [self.shape[dim] for dim in self._blocked]
        values = (levels * bits.view(np.float32)).reshape(*outer, -1, *inner)
        return self._in_place(values[(slice(None),) * at + (slice(math.prod(sizes)),)].reshape(*outer, *sizes, *inner))

    def streamed(self, weight: Any) -> Streamed:
        """The stored form of an array on the host or in a file. It reads and packs one matrix at a time."""
        host = weight if isinstance(weight, Streamed) else np.asarray(weight)
        read = host.read if isinstance(host, Streamed) else lambda region: host[slices(region)]
        at, packed = len(weight.shape) - len(self.shape), self.in_dims[0]

        def read_stored(region: Region) -> np.ndarray:
            stored = np.empty([stop - start for start, stop in region], np.uint8)
            wanted = [(0, self.shape[dim]) if dim in self._blocked else span for dim, span in enumerate(region[at:])]
            (start, stop), first = region[at + packed], 0
            if self._blocked == (packed,):  # only the blocks that the region touches
                first = start // self._block_bytes
                wanted[packed] = (first * BLOCK, -(-stop // self._block_bytes) * BLOCK)
            form = dataclasses.replace(self, shape=tuple(end - begin for begin, end in wanted))
            rows = np.arange(start, stop) - first * self._block_bytes
            for index in itertools.product(*map(range, stored.shape[:at])) if stored.size else ():
                place = [(begin + i, begin + i + 1) for i, (begin, _) in zip(index, region, strict=False)]
                stored[index] = form.pack(read((*place, *wanted)).reshape(form.shape)).take(rows, packed)
            return stored

        return Streamed(self.stored_shape(weight.shape), np.dtype(np.uint8), read_stored)

    @property
    def _is_aligned(self) -> bool:
        return math.prod(self.shape[dim] for dim in self.in_dims) % BLOCK == 0

    @property
    def _out_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim in range(len(self.shape)) if dim not in self.in_dims)

    @property
    def _blocked(self) -> tuple[int, ...]:
        """The dims that are flattened and cut into blocks."""
        return self.in_dims if self._is_aligned else self._out_dims + self.in_dims

    @property
    def _blocks(self) -> int:
        return -(-math.prod(self.shape[dim] for dim in self._blocked) // BLOCK)

    @property
    def _block_bytes(self) -> int:
        return (BLOCK // 2 if self.code == "nf4" else BLOCK) + _SCALE_BYTES

    def _order(self, ndim: int) -> list[int]:
        at, others = ndim - len(self.shape), self._out_dims if self._is_aligned else ()
        return [*range(at), *(at + dim for dim in self._blocked + others)]

    def _in_order(self, array: Any) -> Any:
        """As [stack ..., blocked, other dims ...]."""
        moved, at = array.transpose(self._order(array.ndim)), array.ndim - len(self.shape)
        return moved.reshape(*moved.shape[:at], -1, *moved.shape[at + len(self._blocked) :])

    def _in_place(self, array: Any) -> Any:
        return array.transpose(np.argsort(self._order(array.ndim)).tolist())


def _library(array: Any) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def _cut(array: Any, dim: int, size: int) -> Any:
    return array.reshape(*array.shape[:dim], -1, size, *array.shape[dim + 1 :])


def _look_up(codes: Any) -> Any:
    """On a device it selects, since a TPU's gather is slow."""
    if isinstance(codes, np.ndarray):
        return _LEVELS[codes]
    return jax.lax.select_n(codes.astype(jnp.int32), *(jnp.full(codes.shape, level) for level in _LEVELS))
