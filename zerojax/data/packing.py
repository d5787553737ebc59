"""Packs whole documents into rows, once for each corpus and row length."""

import array
import warnings
from pathlib import Path

import numpy as np

from zerojax.data.cache import cached, read_facts, write_facts
from zerojax.data.corpus import Corpus
from zerojax.data.parts import STARTS_DOCUMENT, Part


def packed_rows(corpus: Corpus, length: int) -> np.ndarray:
    """Returns the start and stop of each row of the corpus's text, as an array [rows, 2]."""

    def build(draft: Path) -> None:
        bounds, split_count = _pack(corpus.parts[0], length)
        (draft / "bounds").write_bytes(bounds)
        write_facts(draft, {"split": split_count})

    assert corpus.cache
    folder = cached(
        str(corpus.cache.parent.parent), ["rows", corpus.cache.parent.name, length], corpus.cache.name, build
    )
    if split_count := read_facts(folder)["split"]:
        warnings.warn(
            f"{split_count:,} examples are longer than data.sequence_length {length}, so their ends are trained on "
            "without their beginnings; raise it to keep them whole",
            stacklevel=2,
        )
    return np.fromfile(folder / "bounds", np.int64).reshape(-1, 2)


def _pack(part: Part, length: int) -> tuple[array.array, int]:
    """Returns the start and stop of each row, and how many documents were split.

    Only a document that is longer than a row is split. Rows with no token in the loss are dropped.
    """
    bounds, start, split_count = array.array("q"), 0, 0
    while start < len(part) - 1:
        flags = part.read(start, start + length + 2)[1]
        later_starts = (np.flatnonzero(flags[1:] & STARTS_DOCUMENT) + 1).tolist()
        ends_document = len(flags) <= length + 1 or len(later_starts)
        size = len(flags) if len(flags) <= length + 1 else later_starts[-1] if len(later_starts) else length + 1
        split_count += int(not ends_document and flags[0] & STARTS_DOCUMENT)
        if not flags[1:size].all():
            bounds.extend((start, start + size))
        # A split document's next row starts with this row's last target.
        start += size if ends_document else length
    return bounds, split_count
