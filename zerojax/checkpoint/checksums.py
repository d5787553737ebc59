"""Checksums of arrays, which each process computes from its own shards and any layout can verify.

An array is divided into blocks: the shards that it was saved in, cut along the first dim if they are large. Its
checksum is the sum of the blocks' XXH3 hashes, each seeded with the block's position, so the processes add up theirs.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import xxhash

from zerojax.checkpoint.manifest import ArrayRecord
from zerojax.sharding.transfer import Region

_BLOCK_ELEMENTS = 2**23  # a part of the format


def blocks_starting_in(regions: Iterable[Region], record: ArrayRecord) -> Iterator[Region]:
    """The blocks whose first element lies in one of `regions`."""
    if record.shard is None or not math.prod(record.shape):
        return
    rows = max(1, _BLOCK_ELEMENTS // math.prod(record.shard[1:]))
    cuts = []
    for dim, (size, shard) in enumerate(zip(record.shape, record.shard, strict=True)):
        length = shard if dim else rows
        shards = [(first, min(first + shard, size)) for first in range(0, size, shard)]
        cuts.append([(start, min(start + length, end)) for first, end in shards for start in range(first, end, length)])
    for region in regions:
        yield from itertools.product(
            *([cut for cut in own if start <= cut[0] < stop] for own, (start, stop) in zip(cuts, region, strict=True))
        )


def is_covered(block: Region, regions: Iterable[Region]) -> bool:
    """Whether `regions`, which do not overlap, hold all of `block`."""
    return sum(_size(_overlap(block, region)) for region in regions) == _size(block)


def hash_blocks(blocks: Iterable[Region], values: Mapping[Region, np.ndarray]) -> int:
    """The part of an array's checksum that comes from `blocks`, which `values` cover."""

    def hash_block(block: Region) -> int:
        position = np.array([start for start, _ in block], "<u8")
        contents = _assemble(block, values).reshape(-1).view(np.uint8)
        return xxhash.xxh3_64_intdigest(contents.data, xxhash.xxh3_64_intdigest(position.tobytes()))

    return sum(map(hash_block, blocks))


def sum_of_bits(pieces: Iterable[np.ndarray]) -> int:
    """The part of a checksum of format version 1 that comes from `pieces`."""
    words = (np.ascontiguousarray(piece).view(f"u{min(piece.itemsize, 8)}") for piece in pieces)
    return sum(int(each.sum(dtype=np.uint32)) for each in words)


def combine(parts: Iterable[int], record: ArrayRecord) -> int:
    return sum(parts) % 2 ** (32 if record.shard is None else 64)


def _assemble(block: Region, values: Mapping[Region, np.ndarray]) -> np.ndarray:
    """It is a view, if one region holds the block in contiguous memory."""
    overlaps = {region: overlap for region in values if _size(overlap := _overlap(block, region))}
    parts = {overlap: values[region][_within(overlap, region)] for region, overlap in overlaps.items()}
    if block in parts:
        return np.ascontiguousarray(parts[block])
    whole = np.empty([stop - start for start, stop in block], next(iter(parts.values())).dtype)
    for overlap, part in parts.items():
        whole[_within(overlap, block)] = part
    return whole


def _overlap(one: Region, other: Region) -> Region:
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))


def _size(region: Region) -> int:
    return math.prod(max(0, stop - start) for start, stop in region)


def _within(inner: Region, outer: Region) -> tuple[slice, ...]:
    return tuple(slice(start - first, stop - first) for (start, stop), (first, _) in zip(inner, outer, strict=True))
