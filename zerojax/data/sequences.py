"""The parts of a corpus: sequences of tokens, with flags for those that start a document or are not in the loss."""

import dataclasses
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from zerojax.data.documents import Span
from zerojax.errors import DataError

STARTS_DOCUMENT, NOT_IN_LOSS, STARTS_REJECTED = 1, 2, 4
BLOCK = 2**20  # tokens that are read at a time in a pass over a whole part


class Part(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens from `start` to `stop`, and their flags."""


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of a text, in memory."""

    tokens: np.ndarray
    flags: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self.tokens[start:stop], self.flags[start:stop]


class CachedText:
    """The tokens of all the text files of a corpus, concatenated in a folder of the cache.

    Its files are held open, so that a run goes on if another run replaces the entry.
    """

    def __init__(self, folder: Path, dtype: np.dtype) -> None:
        self._folder, self._dtype = folder, dtype
        self._descriptors = {name: os.open(folder / name, os.O_RDONLY) for name in ("tokens", "flags")}
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)
        self._length = os.fstat(self._descriptors["flags"]).st_size

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        count = max(0, min(stop, self._length) - start)
        return self._read("tokens", self._dtype, start, count), self._read("flags", np.dtype(np.uint8), start, count)

    def _read(self, name: str, dtype: np.dtype, start: int, count: int) -> np.ndarray:
        try:
            contents = os.pread(self._descriptors[name], count * dtype.itemsize, start * dtype.itemsize)
            if len(contents) == count * dtype.itemsize:
                return np.frombuffer(contents, dtype)
            fault = "was truncated"
        except OSError as error:
            fault = f"became unreadable ({error.strerror})"
        raise DataError(
            f"the token cache's file {self._folder / name} {fault} during the run; delete its folder, and start the "
            "run again"
        )


class Summary(NamedTuple):
    """What one pass over some tokens finds. The range of ids includes 0."""

    smallest: int
    largest: int
    checksum: str


def blocks(part: Part, start: int, stop: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return (part.read(first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))


def summarize(blocks: Iterable[Sequence[np.ndarray]]) -> Summary:
    """Each block is an array of ids, followed by their flags if those are stored too."""
    smallest = largest = count = checksum = 0
    for ids, *flags in blocks:
        smallest, largest, count = min(smallest, int(ids.min())), max(largest, int(ids.max())), count + len(ids)
        for array in (ids, *flags):
            checksum = zlib.crc32(array.data, checksum)
    return Summary(smallest, largest, f"{count}:{checksum:08x}")


def write_spans(spans: Iterable[Span], dtype: np.dtype, tokens: BinaryIO, flags: BinaryIO) -> dict[str, Any]:
    """Writes the tokens and their flags.

    Returns:
        The numbers of `documents`, `pairs`, `chats` and `uncounted` tokens, the chats' `stop_tokens`, and the
        `file_starts`.
    """
    documents, pairs, chats, uncounted, starts = 0, 0, 0, 0, False
    stop_tokens: set[int] = set()
    file_starts = []
    for span in spans:
        if span.starts_file:
            file_starts.append(flags.tell())
        starts |= span.starts_document
        if isinstance(span.loss_mask, np.ndarray):
            chats, stop_tokens = chats + 1, stop_tokens | span.stop_tokens
        if size := len(span.content):
            span_flags = bytearray(size)
            if span.loss_mask is not True:
                np.frombuffer(span_flags, np.uint8)[:] = np.where(span.loss_mask, 0, NOT_IN_LOSS)
                uncounted += span_flags.count(NOT_IN_LOSS)
            span_flags[0] |= STARTS_DOCUMENT * starts | STARTS_REJECTED * span.starts_rejected
            tokens.write(np.asarray(span.content, dtype).tobytes())
            flags.write(span_flags)
            documents, pairs, starts = documents + starts, pairs + span.starts_rejected, False
    counts = {"documents": documents, "pairs": pairs, "chats": chats, "uncounted": uncounted}
    return counts | {"stop_tokens": sorted(stop_tokens), "file_starts": file_starts}
