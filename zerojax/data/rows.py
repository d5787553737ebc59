"""Cuts a corpus into rows of next-token examples, and holds some of them out."""

import array
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zerojax.data.cache import cached
from zerojax.data.corpus import Corpus
from zerojax.data.sequences import BLOCK, STARTS_DOCUMENT, STARTS_REJECTED, Part, blocks
from zerojax.errors import ConfigError

Batch = dict[str, np.ndarray]


class Rows:
    """A corpus as rows of `length` tokens. Every token that the loss counts is a target in exactly one row.

    Plain text is split wherever a row ends. If the corpus has prompts, a document that does not fit starts the next
    row instead. A preference pair has a row to itself, with that length for each of its halves.
    """

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length = corpus, length
        self._packed = (
            _packed_rows(corpus, length) if corpus.has_prompts or (corpus.has_boundaries and not corpus.packs) else None
        )
        counts = [-(-(len(part) - 1) // length) for part in corpus.parts]
        if self._packed is not None:
            counts[0] = len(self._packed)
        self._first_rows = np.cumsum([0, *counts])
        if not len(self):
            cause = "; ".join(corpus.notes) or "give it some text"
            raise ConfigError(f"{corpus.name} is empty: it has no token to predict; {cause}")

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a row's tokens with its last target and without padding, and their flags."""
        part = int(np.searchsorted(self._first_rows, index, "right")) - 1
        if part == 0 and self._packed is not None:
            return self.corpus.parts[0].read(*self._packed[index])
        start = (index - self._first_rows[part]) * self.length
        return self.corpus.parts[part].read(start, start + self.length + 1)


def make_batch(source: Any, indices: np.ndarray, length: int, corpus: Corpus) -> Batch:
    """Returns `tokens`, `targets`, `mask` and perhaps `segments` for these rows of a `Subset` or a mixture.

    Indices past the end give rows of padding, which the loss ignores. For pairs, the arrays are [rows, 2, length].
    """
    tokens: np.ndarray = np.zeros((len(indices), 1 + corpus.has_pairs, length + 1), np.int32)
    flags: np.ndarray = np.full(tokens.shape, STARTS_DOCUMENT, np.uint8)
    for number in np.flatnonzero(np.less(indices, source.size)):
        ids, marks = source.row(indices[number])
        bounds = [0, *np.flatnonzero(marks & STARTS_REJECTED), len(ids)]
        for half, (start, stop) in enumerate(itertools.pairwise(bounds)):
            tokens[number, half, : stop - start] = ids[start:stop]
            flags[number, half, : stop - start] = marks[start:stop]
    if not corpus.has_pairs:
        tokens, flags = tokens[:, 0], flags[:, 0]
    # A document's first token is not a target, since it would be predicted from another document.
    batch = {"tokens": tokens[..., :-1], "targets": tokens[..., 1:], "mask": flags[..., 1:] == 0}
    if corpus.has_boundaries and corpus.packs and not corpus.has_pairs:
        batch["segments"] = np.cumsum(flags[:, :-1] & STARTS_DOCUMENT, axis=1, dtype=np.int32)
    return batch


class Subset(NamedTuple):
    """A subset of the rows. `pick` maps its indices, from 0 to `size`, to indices of `rows`."""

    rows: Rows
    size: int
    pick: Callable[[int], int] = int
    whole: Corpus | None = None  # the corpus, if `rows` are those of only some of its passages

    @property
    def corpus(self) -> Corpus:
        return self.whole or self.rows.corpus

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.row(self.pick(index))

    def read(self, indices: np.ndarray) -> Batch:
        return make_batch(self, indices, self.rows.length, self.rows.corpus)


def hold_out(rows: Rows, count: int) -> tuple[Subset, Subset]:
    """Returns the training rows, and `count` evenly spaced held-out rows. `count` may be up to half of the rows."""
    stride = len(rows) // max(count, 1)
    kept = Subset(rows, len(rows) - count, lambda index: index + min(index // max(stride - 1, 1), count))
    return kept, Subset(rows, count, lambda index: (index + 1) * stride - 1)


def _packed_rows(corpus: Corpus, length: int) -> np.ndarray:
    """Returns the start and stop of each row of the corpus's text, as an array [rows, 2]. Packing is cached."""

    def build(draft: Path) -> None:
        (draft / "bounds").write_bytes(
            _documents(corpus.parts[0]) if corpus.has_pairs else _pack(corpus.parts[0], length, corpus.packs)
        )

    assert corpus.cache
    entry = corpus.cache.parent
    folder, _ = cached(str(entry.parent), ["rows", entry.name, length, corpus.packs], corpus.cache.name, build)
    return np.fromfile(folder / "bounds", np.int64).reshape(-1, 2)


def _documents(part: Part) -> array.array:
    """Returns the start and stop of each."""
    starts = (np.flatnonzero(flags & STARTS_DOCUMENT) for _, flags in blocks(part, 0, len(part)))
    bounds = [int(start) + BLOCK * number for number, some in enumerate(starts) for start in some]
    return array.array("q", itertools.chain.from_iterable(itertools.pairwise([*bounds, len(part)])))


def _pack(part: Part, length: int, shares_rows: bool) -> array.array:
    """Returns the start and stop of each row.

    Only plain text that is longer than a row is split. Rows with no token in the loss are dropped.
    """
    bounds, start = array.array("q"), 0
    while start < len(part) - 1:
        flags = part.read(start, start + length + 2)[1]
        later_starts = (np.flatnonzero(flags[1:] & STARTS_DOCUMENT) + 1).tolist()
        ends_document = len(flags) <= length + 1 or later_starts
        size = len(flags) if len(flags) <= length + 1 else later_starts[-1] if later_starts else length + 1
        size = size if shares_rows or not later_starts else later_starts[0]
        if not flags[1:size].all():
            bounds.extend((start, start + size))
        # A split document's next row starts with this row's last target.
        start += size if ends_document else length
    return bounds
