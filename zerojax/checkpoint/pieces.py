"""The shards of an array that one process holds, in host memory and without padding, and their checksums."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from zerojax.sharding.transfer import Region


@dataclasses.dataclass(frozen=True)
class Pieces:
    """One process's shards of an array, keyed by the region of the whole array that each covers."""

    shape: tuple[int, ...]  # of the whole array
    dtype: np.dtype
    shard_shape: tuple[int, ...]  # of a full shard, which is the same on every process
    values: Mapping[Region, np.ndarray]


def checksum(pieces: Iterable[np.ndarray]) -> int:
    """Sums the elements' bit patterns modulo 2**32. Unlike a CRC, this does not depend on how the array is sharded."""
    return sum(int(_bits(piece).sum(dtype=np.uint32)) for piece in pieces) % 2**32


def _bits(piece: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(piece).view("u8") if piece.itemsize > 8 else piece.view(f"u{piece.itemsize}")


def combine_checksums(checksums: Iterable[Mapping[str, Mapping[str, int]]], item: str, name: str) -> int:
    """Returns an array's checksum, given the checksums that each process computed for its own shards."""
    return sum(part[item][name] for part in checksums) % 2**32
