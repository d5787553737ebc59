"""Reads the bytes of a config or data file as text, in any Unicode encoding."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import IO, TextIO

import chardet

from zerojax.errors import ConfigError

# No code page is among these, since the same bytes are valid text in many of them.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")

# Bytes that do not decode become NUL, which no text contains, so that the error can name their line.
codecs.register_error("zerojax.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def detect_encoding(stream: IO[bytes], name: str) -> str:
    """Returns the encoding of `stream`, or raises a `ConfigError` if it looks like binary data."""
    sample = stream.read(chardet.DEFAULT_MAX_BYTES).replace(b"\x1b", b" ")  # a coloured log is not binary data
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
    if encoding is None:
        raise ConfigError(
            f"{name} is not text, or its encoding is unclear; if it is text, save it as UTF-8 with a byte-order mark"
        )
    return encoding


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
