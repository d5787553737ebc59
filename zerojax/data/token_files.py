"""Files of token ids, which are read in place."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from zerojax.config.schema import DataConfig
from zerojax.data.cache import cached, stamp
from zerojax.data.sequences import BLOCK, STARTS_DOCUMENT, Summary, summarize
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError, DataError

_LLMC_HEADERS = {20240520: "uint16", 20240801: "uint32"}  # by the first of the 256 int32s in an llm.c header
_LLMC_HEADER_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """A `.bin` or `.npy` file. A document starts at `bos`, after `eos`, and with each row of a 2D array.

    It is not mapped into memory, since a process that reads a mapped file which has shrunk is killed by SIGBUS.
    """

    path: Path
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    bos: int | None
    eos: int | None
    status: os.stat_result  # when it was opened

    @classmethod
    def open(cls, path: Path, config: DataConfig, vocab_size: int, tokenizer: Tokenizer) -> Self:
        try:
            status = path.stat()
            with path.open("rb") as file:
                head = file.read(4096)
            if path.suffix.lower() not in (".bin", ".npy"):
                raise ValueError("it is read in place, so it cannot be compressed")
            if head.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npy":
                dtype, offset, shape = _numpy_layout(path, status.st_size)
            else:
                usual = "uint16" if vocab_size <= 2**16 else "uint32"
                given = usual if config.token_dtype == "auto" else config.token_dtype
                dtype, offset, shape = _raw_layout(head, status.st_size, given)
        except (OSError, ValueError, EOFError) as error:
            raise ConfigError(f"cannot read the token file {path}: {error}") from None
        # One token that serves as both, like GPT-2's, counts as an end, so that the model learns to write it.
        bos = None if tokenizer.bos == tokenizer.eos else tokenizer.bos
        return cls(path, dtype, offset, shape, bos, tokenizer.eos, status)

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def has_boundaries(self) -> bool:
        return self.bos is not None or self.eos is not None or len(self.shape) > 1

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        tokens = self._read_ids(start, stop)
        starts = np.arange(start, start + len(tokens)) % self.shape[-1] == 0
        if self.eos is not None:
            starts[1:] |= tokens[:-1] == self.eos
        if self.bos is not None:
            starts |= tokens == self.bos
        return tokens, starts * np.uint8(STARTS_DOCUMENT)

    def summary(self, cache_dir: str | None, advance: Callable[[int], None]) -> Summary:
        """Reads the whole file, unless that was done since it last changed."""
        identity = ["token file", self.path, self.dtype]
        entry = cached(cache_dir, identity, stamp(self.path), lambda _: {"summary": summarize(self._blocks(advance))})
        return Summary(*entry.facts["summary"])

    def _blocks(self, advance: Callable[[int], None]) -> Iterator[tuple[np.ndarray]]:
        for start in range(0, len(self), BLOCK):
            block = self._read_ids(start, start + BLOCK)
            advance(block.nbytes)
            yield (block,)

    def _read_ids(self, start: int, stop: int) -> np.ndarray:
        size = max(0, min(stop, len(self)) - start) * self.dtype.itemsize
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start * self.dtype.itemsize)
                contents = file.read(size)
                fault = self._change(os.fstat(file.fileno())) or (len(contents) < size and "was cut short")
        except FileNotFoundError:
            fault = "was removed"
        except OSError as error:
            fault = f"became unreadable ({error.strerror})"
        if fault:
            raise DataError(f"the token file {self.path} {fault} during the run; restore it, and start the run again")
        return np.frombuffer(contents, self.dtype)

    def _change(self, now: os.stat_result) -> str | None:
        before = self.status
        if now.st_size != before.st_size:
            verb = "was truncated" if now.st_size < before.st_size else "grew"
            return f"{verb} from {before.st_size:,} to {now.st_size:,} bytes"
        # Either alone is harmless: chmod sets the ctime, and some network file systems renumber their inodes.
        is_another = now.st_ino != before.st_ino and now.st_ctime_ns != before.st_ctime_ns
        return "was replaced or rewritten" if is_another or now.st_mtime_ns != before.st_mtime_ns else None


def _numpy_layout(path: Path, size: int) -> tuple[np.dtype, int, tuple[int, ...]]:
    """Returns the dtype of the ids, the offset of the first, and their shape."""
    with path.open("rb") as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        (shape, is_fortran, dtype), offset = read_header(file), file.tell()
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or shape[1:] == (1,):
        raise ValueError(f"it holds {dtype} {shape}, not integers in one dim or in rows")
    if is_fortran and len(shape) > 1 and shape[0] > 1:
        raise ValueError("it is in Fortran order, so pass it through np.ascontiguousarray")
    _check_size(math.prod(shape), dtype, offset, size)
    return dtype, offset, shape


def _raw_layout(head: bytes, size: int, given_dtype: str) -> tuple[np.dtype, int, tuple[int, ...]]:
    declared = _LLMC_HEADERS.get(int.from_bytes(head[:4], "little"))
    dtype, offset = np.dtype(declared or given_dtype), _LLMC_HEADER_BYTES if declared else 0
    if declared:
        _check_size(int.from_bytes(head[8:12], "little"), dtype, offset, size)
    count, left_over = divmod(size - offset, dtype.itemsize)
    if left_over:
        raise ValueError(f"its size is no multiple of {dtype}'s, so it is cut short or data.token_dtype is wrong")
    first = np.frombuffer(head, dtype, len(head) // dtype.itemsize)[offset // dtype.itemsize :]
    if len(first) >= 16 and first.any() and not first[1::2].any():
        raise ValueError(f"read as {dtype}, every second id is 0, so data.token_dtype should be a wider type")
    return dtype, offset, (count,)


def _check_size(count: int, dtype: np.dtype, offset: int, size: int) -> None:
    if size != (expected := offset + count * dtype.itemsize):
        raise ValueError(
            f"its header gives {count:,} tokens, which make {expected:,} bytes, but it has {size:,}; "
            "copy or write it again"
        )
