"""Finds the data's files, and reads them as text, whether or not they are gzipped."""

import glob
import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from zerojax.decoding import decode
from zerojax.errors import ConfigError

LONGEST_LINE = 2**26  # characters
_BLOCK = 2**16
_GZIP_MAGIC = b"\x1f\x8b"


def find_files(patterns: str | Sequence[str], key: str) -> list[Path]:
    """Expands paths, folders and globs into a list of distinct files. Hidden files in folders are skipped."""
    found: dict[Path, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for match in matches for file in _files_under(match)]
        if not files:
            cause = "it holds no file" if matches else "nothing matches it"
            raise ConfigError(f"cannot read {key} {pattern}: {cause}; give a file, a folder or a glob")
        found |= dict.fromkeys(file.absolute() for file in files)
    return list(found)


def _files_under(path: Path) -> list[Path]:
    if path.is_dir():
        return [
            file for child in sorted(path.iterdir()) if not child.name.startswith(".") for file in _files_under(child)
        ]
    if not path.is_file():
        raise ConfigError(f"{path} is a pipe, a device or a broken link; the data must be in files")
    return [path]


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_blocks(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    """Yields the text in blocks, with `\\n` for every line end. Calls `advance` with the bytes read for each."""
    return _read(path, advance, lambda text: text.read(_BLOCK))


def read_lines(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    return _read(path, advance, lambda text: text.readline(LONGEST_LINE + 1))


def _read(path: Path, advance: Callable[[int], None], read_piece: Callable[[TextIO], str]) -> Iterator[str]:
    line, position = 1, 0
    try:
        with path.open("rb") as file:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            for piece in decode(stream, str(path), read_piece):
                if len(piece) > LONGEST_LINE:
                    raise ConfigError(f"{path}, line {line}: longer than {LONGEST_LINE:,} characters; split the record")
                line += piece.count("\n")
                advance(file.tell() - position)
                position = file.tell()
                yield piece
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}, near line {line}: {error}; replace the file") from None
