"""Finds the data's files, and reads text however it was saved."""

import codecs
import contextlib
import glob
import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from zerojax.errors import ConfigError

LONGEST_LINE = 2**26  # characters
_BLOCK = 2**16
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}

codecs.register_error("zerojax.mark", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def find_files(patterns: str | Sequence[str], key: str) -> list[Path]:
    """The files that paths, folders and globs name, each once. A folder gives all below it that are not hidden."""
    found: dict[Path, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for match in matches for file in _below(match)]
        if not files:
            cause = "it holds no file" if matches else "nothing matches it"
            raise ConfigError(f"cannot read {key} {pattern}: {cause}; give a file, a folder or a glob")
        found |= dict.fromkeys(file.absolute() for file in files)
    return list(found)


def _below(path: Path) -> list[Path]:
    if path.is_dir():
        return [file for child in sorted(path.iterdir()) if not child.name.startswith(".") for file in _below(child)]
    if not path.is_file():
        raise ConfigError(f"{path} is a pipe, a device or a broken link; the data must be in files")
    return [path]


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_blocks(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    """The text in pieces, with `\\n` for every line end. `advance` hears how many of the file's bytes each took."""
    return _read(path, advance, lambda text: text.read(_BLOCK))


def read_lines(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    return _read(path, advance, lambda text: text.readline(LONGEST_LINE + 1))


def _read(path: Path, advance: Callable[[int], None], take: Callable[[TextIO], str]) -> Iterator[str]:
    line, position = 1, 0
    try:
        with path.open("rb") as raw, _decoded(raw) as text:
            while piece := take(text):
                if "\0" in piece:
                    line += piece.count("\n", 0, piece.index("\0"))
                    raise ConfigError(f"{path}, line {line}: not text in UTF-8 or UTF-16; save it as UTF-8, or move it")
                if len(piece) > LONGEST_LINE:
                    raise ConfigError(f"{path}, line {line}: longer than {LONGEST_LINE:,} characters; split the record")
                line += piece.count("\n")
                advance(raw.tell() - position)
                position = raw.tell()
                yield piece
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}, near line {line}: {error}; replace the file") from None


@contextlib.contextmanager
def _decoded(raw: Any) -> Iterator[TextIO]:
    stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    # Bytes that do not decode become NUL, which no text has, so that the caller can tell their line.
    with io.TextIOWrapper(stream, _encoding(stream.peek(4096)[:4096]), "zerojax.mark") as text:
        yield text


def _encoding(head: bytes) -> str:
    for encoding, marks in _MARKS.items():
        if head.startswith(marks):
            return encoding
    # UTF-16 without a mark shows in the zero bytes of its spaces and line ends.
    blanks = {order: sum(map(head.decode(order, "ignore").count, " \n")) for order in ("utf-16-le", "utf-16-be")}
    order = max(blanks, key=blanks.__getitem__)
    is_all_ascii = head and not any(head[order == "utf-16-le" :: 2])
    return order if b"\0" in head and (is_all_ascii or blanks[order] > len(head) / 400) else "utf-8-sig"
