"""Shuffled batches of next-token examples. The batch of a step depends only on the seed, sizes and weights."""

from collections.abc import Iterator
from typing import Any, Protocol

import grain
import numpy as np

from zerojax.data.mixture import Mixture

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
    """Returns an endless, prefetched stream of batches, whose rows come in `row_order`.

    Args:
        first_row: how many rows of the stream were consumed already.
        local_rows: which rows of each batch this process reads.
    """
    order = row_order(source, seed)
    stream = order[first_row:_STREAM_LENGTH].batch(rows).map(lambda indices: source.read(indices[local_rows]))
    return iter(stream.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCH)))


def row_order(source: RowSource, seed: int) -> grain.MapDataset:
    """Returns the endless sequence of the indices that training visits.

    Each epoch visits every row once, in a new order. In a mixture, each source goes through epochs of its own. A
    source with an `order` method decides for itself.
    """
    if hasattr(source, "order"):
        return source.order(seed)
    if not isinstance(source, Mixture):
        return grain.MapDataset.range(source.size).shuffle(seed).repeat()
    seeds = np.random.SeedSequence(seed).generate_state(len(source.sources)).tolist()
    orders = list(map(row_order, source.sources, seeds))

    def index_at(position: int) -> int:
        number, drawn = source.draw(position)
        return source.first_rows[number] + orders[number][drawn]

    return grain.MapDataset.range(_STREAM_LENGTH).map(index_at)


def one_pass(source: RowSource, *, rows: int, local_rows: np.ndarray) -> Iterator[Any]:
    """Yields every row once, in order. The last batch is padded to the shape of the others."""
    return (source.read(first + local_rows) for first in range(0, source.size, rows))
