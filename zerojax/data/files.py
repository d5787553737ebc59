"""Reads the data's files as bytes or text, whether or not they are compressed."""

import bz2
import contextlib
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from zerojax.data.remote import DataFile
from zerojax.errors import ConfigError
from zerojax.files.text import decode, detect_encoding

LONGEST_LINE = 2**26  # characters
_BLOCK = 2**16
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *PARQUET_SUFFIXES, ".arrow", ".arrows", ".feather", ".ipc")
TOKEN_SUFFIXES = (".bin", ".npy")
STRUCTURED_SUFFIXES = (*RECORD_SUFFIXES, *TABLE_SUFFIXES, *TOKEN_SUFFIXES)
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by a pattern for the file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame to skip
}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP file; unpack it, or if it is a spreadsheet save it as CSV",
    b"PAR1\x15": "a Parquet file; end its name in .parquet",
    b"ARROW1\0": "an Arrow file; end its name in .arrow",
}


def suffix(path: DataFile) -> str:
    """The suffix that gives the format, which comes before that of a compression."""
    return Path(without_compression(path.name)).suffix


def without_compression(name: str) -> str:
    """A file's name in lower case, without a suffix such as `.gz`."""
    return re.sub(r"\.(gz|gzip|bz2|xz|zstd?)$", "", name.lower())


def is_structured(path: DataFile) -> bool:
    """Whether the file has records or tokens, as opposed to plain text."""
    return suffix(path) in STRUCTURED_SUFFIXES


@contextlib.contextmanager
def open_bytes(path: DataFile) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yields the decompressed contents, and the file itself, whose position tells how much has been read."""
    with path.open("rb") as file:
        head = file.read(16)
        file.seek(0)
        yield next((unpack(file) for magic, unpack in _DECOMPRESSORS.items() if re.match(magic, head)), file), file


def read_bytes(path: DataFile) -> Iterator[bytes]:
    """Yields the file as it is stored, in blocks."""
    try:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(_BLOCK), b"")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error}; make it readable, or name other files") from None


def _encoding_of(path: DataFile, or_windows: bool) -> str:
    try:
        with open_bytes(path) as (stream, file):
            head = file.peek(16) if stream is file else b""  # type: ignore[attr-defined]
            if kind := next((name for magic, name in _NOT_TEXT.items() if head.startswith(magic)), None):
                raise ConfigError(f"{path} is not text but {kind}")
            return detect_encoding(stream, str(path), or_windows=or_windows)
    except READ_ERRORS as error:
        raise ConfigError(f"cannot read {path}: {error}; replace the file") from None


def read_blocks(path: DataFile, advance: Callable[[int], None]) -> Iterator[str]:
    """Yields the text in blocks, with `\\n` for every line end. Calls `advance` with the bytes read for each."""
    return _read(path, advance, lambda text: text.read(_BLOCK))


def read_lines(path: DataFile, advance: Callable[[int], None], *, or_windows: bool = False) -> Iterator[str]:
    return _read(path, advance, lambda text: text.readline(LONGEST_LINE + 1), or_windows)


def _read(
    path: DataFile, advance: Callable[[int], None], read_piece: Callable[[TextIO], str], or_windows: bool = False
) -> Iterator[str]:
    line, position, encoding = 1, 0, _encoding_of(path, or_windows)
    try:
        with open_bytes(path) as (stream, file):
            for piece in decode(stream, str(path), read_piece, encoding):
                if len(piece) > LONGEST_LINE:
                    raise ConfigError(f"{path}, line {line}: longer than {LONGEST_LINE:,} characters; split the record")
                line += piece.count("\n")
                advance(file.tell() - position)
                position = file.tell()
                yield piece
    except READ_ERRORS as error:
        raise ConfigError(f"cannot read {path}, near line {line}: {error}; replace the file") from None
