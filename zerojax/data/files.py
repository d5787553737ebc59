"""Reads the data's files as text, whether or not they are compressed."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from zerojax.decoding import decode
from zerojax.errors import ConfigError

LONGEST_LINE = 2**26  # characters
_BLOCK = 2**16
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
TOKEN_SUFFIXES = (".bin", ".npy")
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by a pattern for the file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_UNREADABLE = {b"\x28\xb5\x2f\xfd": "Zstandard", b"PK\x03\x04": "ZIP", b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow"}


def suffix(path: Path) -> str:
    """The suffix that gives the format, which comes before that of a compression."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix


def read_blocks(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    """Yields the text in blocks, with `\\n` for every line end. Calls `advance` with the bytes read for each."""
    return _read(path, advance, lambda text: text.read(_BLOCK))


def read_lines(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    return _read(path, advance, lambda text: text.readline(LONGEST_LINE + 1))


def _read(path: Path, advance: Callable[[int], None], read_piece: Callable[[TextIO], str]) -> Iterator[str]:
    line, position = 1, 0
    try:
        with path.open("rb") as file:
            head = file.peek(16)
            if kind := next((name for magic, name in _UNREADABLE.items() if head.startswith(magic)), None):
                raise ConfigError(f"{path} is not text but a {kind} file; save it as JSON Lines, plain or gzipped")
            stream = next((unpack(file) for magic, unpack in _DECOMPRESSORS.items() if re.match(magic, head)), file)
            for piece in decode(stream, str(path), read_piece):
                if len(piece) > LONGEST_LINE:
                    raise ConfigError(f"{path}, line {line}: longer than {LONGEST_LINE:,} characters; split the record")
                line += piece.count("\n")
                advance(file.tell() - position)
                position = file.tell()
                yield piece
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ConfigError(f"cannot read {path}, near line {line}: {error}; replace the file") from None
