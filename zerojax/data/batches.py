"""Shuffled batches of next-token examples. The batch of a step depends only on the seed and the sizes."""

from collections.abc import Iterator
from typing import Any, Protocol

import grain
import numpy as np

_PREFETCH = 4  # batches
# Grain divides lengths as floats, so its own infinite length overflows when a batch has one row.
_STREAM_LENGTH = 2**52


class RowSource(Protocol):
    """Numbered rows, from which batches are read."""

    @property
    def size(self) -> int:
        """The number of rows in one epoch."""

    def read(self, indices: np.ndarray) -> Any:
        """Returns these rows as a batch."""


def batches(
    source: RowSource, *, rows: int, seed: int, first_row: int, local_rows: np.ndarray
) -> grain.DatasetIterator:
    """Returns an endless, prefetched stream of batches. Each epoch visits every row once, in a new order.

    Args:
        first_row: how many rows of the stream were consumed already.
        local_rows: which rows of each batch this process reads.
    """
    order = row_order(source, seed)
    stream = order[first_row:_STREAM_LENGTH].batch(rows).map(lambda indices: source.read(indices[local_rows]))
    return iter(stream.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCH)))


def row_order(source: RowSource, seed: int) -> grain.MapDataset:
    """Returns the endless sequence of the indices that training visits."""
    if hasattr(source, "order"):
        return source.order(seed)
    return grain.MapDataset.range(source.size).shuffle(seed).repeat()


def one_pass(source: RowSource, *, rows: int, local_rows: np.ndarray) -> Iterator[Any]:
    """Yields every row once, in order. The last batch is padded to the shape of the others."""
    return (source.read(first + local_rows) for first in range(0, source.size, rows))
