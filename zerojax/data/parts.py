"""The parts of a corpus: sequences of tokens, with flags for those that start a document or are not in the loss."""

import array
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from zerojax.config.schema import DataConfig
from zerojax.data.documents import Span
from zerojax.errors import ConfigError

STARTS_DOCUMENT, NOT_IN_LOSS = 1, 2
TOKEN_SUFFIXES = (".bin", ".npy")
_BLOCK = 2**20  # tokens
_LLMC_HEADERS = {20240520: "uint16", 20240801: "uint32"}  # by the first of the 256 int32s in an llm.c header


class Part(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens from `start` to `stop`, and their flags."""


@dataclasses.dataclass(frozen=True)
class Tokenized:
    """The tokens of all the text files of a corpus, concatenated."""

    tokens: np.ndarray
    flags: np.ndarray

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        return self.tokens[start:stop], self.flags[start:stop]


def write_spans(spans: Iterable[Span], dtype: np.dtype, tokens: BinaryIO, flags: BinaryIO) -> dict[str, int]:
    """Writes the arrays of a `Tokenized`, and returns its numbers of `documents`, `chats` and `uncounted` tokens."""
    documents, chats, uncounted, starts = 0, 0, 0, False
    for span in spans:
        starts |= span.starts_document
        chats += isinstance(span.loss_mask, np.ndarray)
        if len(span.content):
            span_flags = np.zeros(len(span.content), np.uint8)
            if span.loss_mask is not True:
                span_flags[:] = np.where(span.loss_mask, 0, NOT_IN_LOSS)
                uncounted += int(np.count_nonzero(span_flags))
            span_flags[0] |= STARTS_DOCUMENT * starts
            tokens.write(np.asarray(span.content, dtype).tobytes())
            flags.write(span_flags.tobytes())
            documents, starts = documents + starts, False
    return {"documents": documents, "chats": chats, "uncounted": uncounted}


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """A `.bin` or `.npy` file of token ids, read in place. A document ends at `eos`, or with a row of a 2D array."""

    path: Path
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    eos: int | None
    modified: int  # part of the key of `_mapped`, so that a replaced file is mapped again

    @classmethod
    def open(cls, path: Path, config: DataConfig, vocab_size: int, eos: int | None) -> "TokenFile":
        try:
            modified = path.stat().st_ctime_ns
            with path.open("rb") as file:
                head = file.read(4096)
            if path.suffix.lower() == ".gz":
                raise ValueError("it is mapped into memory, so it cannot be compressed")
            if head.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
                mapped = np.lib.format.open_memmap(path, "r")
                if mapped.dtype.kind not in "iu" or mapped.ndim not in (1, 2) or mapped.shape[1:] == (1,):
                    raise ValueError(f"it holds {mapped.dtype} {mapped.shape}, not integers in one dim or in rows")
                if not mapped.flags.c_contiguous:
                    raise ValueError("it is in Fortran order, so pass it through np.ascontiguousarray")
                return cls(path, mapped.dtype, mapped.offset, mapped.shape, eos, modified)
            declared = _LLMC_HEADERS.get(int.from_bytes(head[:4], "little"))
            usual = "uint16" if vocab_size <= 2**16 else "uint32"
            dtype = np.dtype(declared or (usual if config.token_dtype == "auto" else config.token_dtype))
            offset = 1024 if declared else 0
            count, left_over = divmod(path.stat().st_size - offset, dtype.itemsize)
            if left_over:
                raise ValueError(
                    f"its size is no multiple of {dtype}'s, so it is cut short or data.token_dtype is wrong"
                )
            first = np.frombuffer(head, dtype, len(head) // dtype.itemsize)[offset // dtype.itemsize :]
            if len(first) >= 16 and first.any() and not first[1::2].any():
                raise ValueError(f"read as {dtype}, every second id is 0, so data.token_dtype should be a wider type")
            return cls(path, dtype, offset, (count,), eos, modified)
        except (OSError, ValueError, EOFError) as error:
            raise ConfigError(f"cannot read the token file {path}: {error}") from None

    def __len__(self) -> int:
        return self.shape[0] * (self.shape[1] if len(self.shape) > 1 else 1)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = _mapped(self)[start:stop]
        starts = np.arange(start, start + len(tokens)) % self.shape[-1] == 0
        if self.eos is not None:
            starts[1:] |= tokens[:-1] == self.eos
        return tokens, starts * np.uint8(STARTS_DOCUMENT)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the tokens in blocks. It avoids the memory map, whose pages would stay in this process's memory."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while len(block := np.fromfile(file, self.dtype, _BLOCK)):
                yield block


@functools.lru_cache(maxsize=128)  # each holds a file open
def _mapped(file: TokenFile) -> np.ndarray:
    return np.memmap(file.path, file.dtype, "r", file.offset, len(file))


def pack_documents(part: Part, length: int) -> np.ndarray:
    """Packs whole documents into rows, and returns the start and stop of each row as an array [rows, 2].

    Only a document that is longer than a row is split. Rows with no token in the loss are dropped.
    """
    bounds, start, split_count = array.array("q"), 0, 0
    while start < len(part) - 1:
        flags = part.read(start, start + length + 2)[1]
        later_starts = np.flatnonzero(flags[1:] & STARTS_DOCUMENT) + 1
        ends_document = len(flags) <= length + 1 or len(later_starts)
        size = len(flags) if len(flags) <= length + 1 else later_starts[-1] if len(later_starts) else length + 1
        split_count += int(not ends_document and flags[0] & STARTS_DOCUMENT)
        if not flags[1:size].all():
            bounds.extend((start, start + size))
        # A split document's next row starts with this row's last target.
        start += size if ends_document else length
    if split_count:
        warnings.warn(
            f"{split_count:,} examples are longer than data.sequence_length {length}, so their ends are trained on "
            "without their beginnings; raise it to keep them whole",
            stacklevel=2,
        )
    return np.reshape(bounds, (-1, 2))
