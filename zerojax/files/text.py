"""Reads the bytes of a config or data file as text."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import IO, TextIO

import chardet

from zerojax.errors import ConfigError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Excel saves western languages in Windows-1252. The other code pages are here so that they are not taken for it.
_CODE_PAGES = (*(f"cp{number}" for number in (874, 932, 949, *range(1250, 1258))), "gb18030", "big5", "mac-roman")

# Bytes that do not decode become NUL, which no text contains, so that the error can name their line.
codecs.register_error("zerojax.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def detect_encoding(stream: IO[bytes], name: str, *, or_windows: bool = False) -> str:
    """Returns the Unicode encoding of `stream`, or with `or_windows` perhaps Windows-1252.

    Raises:
        ConfigError: if it looks like binary data.
    """
    sample = stream.read(chardet.DEFAULT_MAX_BYTES).replace(b"\x1b", b" ")  # a coloured log is not binary data
    has_no_utf_8 = not sample[: chardet.DEFAULT_MAX_BYTES - 3].isascii() and sample.decode(errors="ignore").isascii()
    choices = _ENCODINGS + _CODE_PAGES if or_windows and has_no_utf_8 else _ENCODINGS
    encoding = chardet.detect(sample, include_encodings=choices, no_match_encoding="utf-8")["encoding"]
    if encoding is None:
        raise ConfigError(
            f"{name} is not text, or its encoding is unclear; if it is text, save it as UTF-8 with a byte-order mark"
        )
    return encoding if encoding.lower().startswith(("utf", "windows-1252")) else "utf-8"  # which `decode` then refuses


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
