"""Cuts a corpus into rows of next-token examples, and holds some of them out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zerojax.data.corpus import Corpus
from zerojax.data.parts import STARTS, pack_whole
from zerojax.errors import ConfigError

Batch = dict[str, np.ndarray]
NO_ROW = -1


class Rows:
    """Every token that the loss counts is a target in exactly one row.

    Text is cut wherever a row ends. With prompts, a document that does not fit starts the next row instead.
    """

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length = corpus, length
        self._packed = pack_whole(corpus.parts[0], length) if corpus.has_prompts else None
        counts = [-(-(len(part) - 1) // length) for part in corpus.parts]
        if self._packed is not None:
            counts[0] = len(self._packed)
        self._firsts = np.cumsum([0, *counts])
        if not len(self):
            raise ConfigError(f"{corpus.name} is empty: it has no token to predict; give it some text")

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, indices: np.ndarray) -> Batch:
        """`tokens`, `targets` and `mask`, and `segments` if rows can hold several documents. `NO_ROW` is padding."""
        tokens = np.zeros((len(indices), self.length + 1), np.int32)
        flags = np.full(tokens.shape, STARTS, np.uint8)
        for row, index in enumerate(indices):
            if index != NO_ROW:
                ids, own = self._row(index)
                tokens[row, : len(ids)], flags[row, : len(ids)] = ids, own
        # A document's first token is no target, since only another document comes before it.
        batch = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "mask": flags[:, 1:] == 0}
        if self.corpus.has_boundaries:
            batch["segments"] = np.cumsum(flags[:, :-1] & STARTS, axis=1, dtype=np.int32)
        return batch

    def _row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        part = int(np.searchsorted(self._firsts, index, "right")) - 1
        if part == 0 and self._packed is not None:
            return self.corpus.parts[0].read(*self._packed[index])
        start = (index - self._firsts[part]) * self.length
        return self.corpus.parts[part].read(start, start + self.length + 1)


class Subset(NamedTuple):
    """Some of the rows, numbered from 0."""

    rows: Rows
    size: int
    pick: Callable[[np.ndarray], np.ndarray] = np.asarray

    def read(self, indices: np.ndarray) -> Batch:
        """Indices past the end give rows that count for nothing."""
        return self.rows.read(np.where(indices < self.size, self.pick(indices), NO_ROW))


def hold_out(rows: Rows, count: int) -> tuple[Subset, Subset]:
    """The rows to train on, and `count` others, at most half, spread evenly over the corpus."""
    stride = len(rows) // max(count, 1)
    kept = Subset(rows, len(rows) - count, lambda index: index + np.minimum(index // max(stride - 1, 1), count))
    return kept, Subset(rows, count, lambda index: (index + 1) * stride - 1)
