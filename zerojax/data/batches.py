"""Shuffled batches of next-token examples. The batch of a step depends only on the seed and the sizes."""

import grain
import numpy as np

_PREFETCH = 4  # batches
_ENDLESS = 2**52  # rows; Grain divides lengths as floats, and its own endless length overflows with one row a batch


def batches(
    tokens: np.ndarray,
    *,
    rows: int,
    length: int,
    seed: int,
    first_row: int = 0,
    local_rows: np.ndarray | None = None,
) -> grain.DatasetIterator:
    """An endless, prefetched stream of `{"tokens", "targets"}`, each [rows, length].

    The text is cut into windows, and each pass over it visits every window once, in a new order.

    Args:
        first_row: how many rows of the stream were consumed already.
        local_rows: which rows of each batch this process reads; by default all.
    """

    def read(windows: np.ndarray) -> dict[str, np.ndarray]:
        starts = length * (windows if local_rows is None else windows[local_rows])
        text = np.asarray(tokens[starts[:, None] + np.arange(length + 1)], np.int32)
        return {"tokens": text[:, :-1], "targets": text[:, 1:]}

    order = grain.MapDataset.range((len(tokens) - 1) // length).shuffle(seed).repeat()
    stream = order[first_row:_ENDLESS].batch(rows).map(read)
    return iter(stream.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCH)))
