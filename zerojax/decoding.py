"""Reads the bytes of a config or data file as text, in whichever encoding it was saved."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import IO, TextIO

import chardet

from zerojax.errors import ConfigError

WINDOWS = "Windows-1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")

# Bytes that do not decode become NUL, which no text contains, so that the error can name their line.
codecs.register_error("zerojax.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def detect_encoding(stream: IO[bytes], name: str, *, or_windows: bool = False) -> str:
    """Returns the Unicode encoding of `stream`, or with `or_windows` perhaps that in which Excel saves a CSV file.

    Raises:
        ConfigError: if chardet takes the stream for binary data.
    """
    sample = stream.read(chardet.DEFAULT_MAX_BYTES)
    while or_windows and sample.isascii() and b"\0" not in sample and (block := stream.read(2**16)):
        sample = block  # only the bytes beyond ASCII tell the two apart
    # The added bytes complete a last character. chardet would take the escape codes of a coloured log for binary data.
    sample = (sample + stream.read(4)).replace(b"\x1b", b" ")
    choices = (*_ENCODINGS, WINDOWS) if or_windows and not sample.isascii() else _ENCODINGS
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=choices, no_match_encoding="utf-8")
    if found["encoding"] is None:
        raise ConfigError(
            f"{name} is not text, or its encoding is unclear; if it is text, save it as UTF-8 with a byte-order mark"
        )
    return found["encoding"]


def decode(
    stream: IO[bytes], name: str, read_piece: Callable[[TextIO], str] = lambda f: f.read(), encoding: str | None = None
) -> Iterator[str]:
    """Yields the text of `stream`, with `\\n` for every line end, and then closes the stream.

    Args:
        name: what an error calls the stream.
        read_piece: reads the next piece to yield, such as a line. By default the whole text is one piece.
        encoding: by default it is detected, for which the stream must be seekable.

    Raises:
        ConfigError: if chardet takes the stream for binary data, or naming the first line that is not text.
    """
    if encoding is None:
        encoding = detect_encoding(stream, name)
        stream.seek(0)
    line = 1
    with io.TextIOWrapper(stream, encoding, "zerojax.nul") as text:
        while piece := read_piece(text):
            if "\0" in piece:
                line += piece.count("\n", 0, piece.index("\0"))
                raise ConfigError(f"{name}, line {line}: not text in {encoding.upper()}; save it as UTF-8")
            line += piece.count("\n")
            yield piece
