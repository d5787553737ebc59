"""One process's part of an array, in host memory and without padding."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from zerojax.sharding.transfer import Region


@dataclasses.dataclass(frozen=True)
class Pieces:
    shape: tuple[int, ...]
    dtype: np.dtype
    shard_shape: tuple[int, ...]  # of the grid that the pieces of all processes lie on
    values: Mapping[Region, np.ndarray]


def checksum(pieces: Iterable[np.ndarray]) -> int:
    """The sum of the elements' bits. Unlike a CRC it adds up over pieces, however the array was cut."""
    return sum(int(piece.view(f"u{min(piece.itemsize, 8)}").sum(dtype=np.uint32)) for piece in pieces) % 2**32


def add_up(checksums: Iterable[Mapping[str, Mapping[str, int]]], item: str, name: str) -> int:
    """An array's checksum, from what each process found for its own pieces."""
    return sum(part[item][name] for part in checksums) % 2**32
