"""Divides a corpus into passages that are known by their tokens, and makes a corpus of some of them.

A passage is a document, or a row's length of a long one, counted from its start.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from zerojax.data.cache import cached
from zerojax.data.corpus import Corpus
from zerojax.data.sequences import BLOCK, STARTS_DOCUMENT, Part, blocks

# A passage that ends inside a document has the next one's first token as its last target, so those two overlap.
PASSAGE = np.dtype(
    [("hash", "<u8"), ("part", "<u4"), ("start", "<i8"), ("stop", "<i8"), ("follows", "?"), ("continues", "?")]
)


def passages(corpus: Corpus, length: int, longest: int) -> np.ndarray:
    """A `PASSAGE` for each that has a token in the loss, in order. Finding them reads the corpus, so it is cached."""
    if corpus.cache is None:
        return np.concatenate([np.empty(0, PASSAGE), *_tables(corpus, length, longest)])

    def build(draft: Path) -> None:
        with (draft / "passages").open("wb") as file:
            file.writelines(table.tobytes() for table in _tables(corpus, length, longest))

    entry, version = corpus.cache.parent, [corpus.cache.name, corpus.checksums]
    folder, facts = cached(str(entry.parent), ["passages", entry.name, length, longest], version, build)
    return np.memmap(folder / "passages", PASSAGE, "r") if facts["sizes"]["passages"] else np.empty(0, PASSAGE)


def divide(corpus: Corpus, chosen: np.ndarray) -> tuple[Corpus, Corpus]:
    """The corpus without the `chosen` passages, and one of only those. Each target is in exactly one of the two."""
    rest, taken = [], []
    for number, part in enumerate(corpus.parts):
        in_part = chosen[chosen["part"] == number]
        starts = np.append(0, in_part["stop"] - in_part["continues"])
        stops = np.append(in_part["start"] + in_part["follows"], len(part))
        rest.append(np.stack([starts, stops], axis=1)[stops - starts > 1])
        taken.append(np.stack([in_part["start"], in_part["stop"]], axis=1))
    digest = xxhash.xxh3_64_hexdigest(np.sort(chosen["hash"]).tobytes())
    held_out = _excerpt(corpus, "chosen", digest, taken)._replace(checksums=[digest])
    return _excerpt(corpus, "rest", digest, rest), held_out


class Excerpts:
    """Some stretches of a part, one after another. Each starts a document."""

    def __init__(self, part: Part, bounds: np.ndarray) -> None:
        self._part, self._starts = part, bounds[:, 0]
        self._offsets = np.append(0, np.cumsum(bounds[:, 1] - bounds[:, 0]))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        stop, tokens, flags = min(stop, len(self)), [], []
        for index in range(np.searchsorted(self._offsets, start, "right") - 1, np.searchsorted(self._offsets, stop)):
            first, end = self._offsets[index : index + 2].tolist()
            shift = int(self._starts[index]) - first
            ids, marks = self._part.read(max(start, first) + shift, min(stop, end) + shift)
            tokens.append(ids)
            flags.append(marks.copy())
            flags[-1][0] |= STARTS_DOCUMENT * (first >= start)
        return np.concatenate(tokens), np.concatenate(flags)


def _excerpt(corpus: Corpus, name: str, digest: str, bounds: list[np.ndarray]) -> Corpus:
    parts: list[Part] = []
    for number, (part, stretches) in enumerate(zip(corpus.parts, bounds, strict=True)):
        # A batch without segments cannot keep stretches apart, so there each is a part, which starts a row.
        is_joined = corpus.has_boundaries or (corpus.has_prompts and number == 0)
        parts += [Excerpts(part, some) for some in ([stretches] if is_joined else stretches[:, None]) if len(some)]
    # Packed rows are cached under the names in this path.
    cache = corpus.cache and Path(f"{corpus.cache.parent}-{name}", f"{corpus.cache.name}-{digest}")
    return corpus._replace(parts=parts, cache=cache, has_prompts=corpus.has_prompts and len(bounds[0]) > 0)


def _tables(corpus: Corpus, length: int, longest: int) -> Iterator[np.ndarray]:
    for number, part in enumerate(corpus.parts):
        bounds = _bounds(part, length, longest, has_prompts=corpus.has_prompts and number == 0)
        for _, nearby in itertools.groupby(bounds, lambda passage: passage[0] // BLOCK):
            group = list(nearby)
            first = group[0][0]
            tokens, flags = part.read(first, group[-1][1])
            ids, marks = tokens.astype("<u4").data, flags.tobytes()
            rows = [
                (xxhash.xxh3_64_intdigest(ids[start - first : stop - first]), number, start, stop, *joins)
                for start, stop, *joins in group
                if marks.find(0, start - first + 1, stop - first) >= 0  # a target has no flag
            ]
            yield np.array(rows, PASSAGE)


def _bounds(part: Part, length: int, longest: int, *, has_prompts: bool) -> Iterator[tuple[int, int, bool, bool]]:
    """Each passage's start and stop, and whether it follows and continues into another of its document."""
    for first, end in itertools.pairwise(itertools.chain([0], _later_starts(part), [len(part)])):
        if end - first <= longest + 1 or (has_prompts and _has_prompt(part, first, end)):
            yield first, end, False, False
            continue
        for start in range(first, end - 1, length):
            stop = min(start + length + 1, end)
            yield start, stop, start > first, stop < end


def _has_prompt(part: Part, start: int, stop: int) -> bool:
    return any(flags.max() > STARTS_DOCUMENT for _, flags in blocks(part, start, stop))


def _later_starts(part: Part) -> Iterator[int]:
    for first in range(0, len(part) - 1, BLOCK):
        flags = part.read(first, first + BLOCK + 1)[1]  # a token file tells a start from the token before it
        yield from (np.flatnonzero(flags[1:] & STARTS_DOCUMENT) + first + 1).tolist()
