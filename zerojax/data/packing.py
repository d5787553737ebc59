"""Packs whole documents into rows, once for each corpus and row length."""

import array
from pathlib import Path

import numpy as np

from zerojax.data.cache import cached
from zerojax.data.corpus import Corpus
from zerojax.data.sequences import STARTS_DOCUMENT, Part


def packed_rows(corpus: Corpus, length: int) -> np.ndarray:
    """Returns the start and stop of each row of the corpus's text, as an array [rows, 2]."""

    def build(draft: Path) -> None:
        (draft / "bounds").write_bytes(_pack(corpus.parts[0], length))

    assert corpus.cache
    entry = corpus.cache.parent
    folder, _ = cached(str(entry.parent), ["rows", entry.name, length], corpus.cache.name, build)
    return np.fromfile(folder / "bounds", np.int64).reshape(-1, 2)


def _pack(part: Part, length: int) -> array.array:
    """Returns the start and stop of each row.

    Only plain text that is longer than a row is split. Rows with no token in the loss are dropped.
    """
    bounds, start = array.array("q"), 0
    while start < len(part) - 1:
        flags = part.read(start, start + length + 2)[1]
        later_starts = (np.flatnonzero(flags[1:] & STARTS_DOCUMENT) + 1).tolist()
        ends_document = len(flags) <= length + 1 or len(later_starts)
        size = len(flags) if len(flags) <= length + 1 else later_starts[-1] if len(later_starts) else length + 1
        if not flags[1:size].all():
            bounds.extend((start, start + size))
        # A split document's next row starts with this row's last target.
        start += size if ends_document else length
    return bounds
