"""Reads the bytes of a config or data file as text, in whichever Unicode encoding it was saved."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from typing import IO, TextIO

import chardet

from zerojax.errors import ConfigError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_BYTES = 4096
# Thai in UTF-16 is also valid UTF-8, in which every second character is the control code 0x0E.
_MISREAD_THAI = re.compile(rb"\x0e.\x0e", re.DOTALL)

# Bytes that do not decode become NUL, which no text contains, so that the error can name their line.
codecs.register_error("zerojax.nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def decode(stream: IO[bytes], name: str, read_piece: Callable[[TextIO], str] = lambda f: f.read()) -> Iterator[str]:
    """Yields the text of a seekable `stream`, with `\\n` for every line end, and then closes the stream.

    Args:
        name: what an error calls the stream.
        read_piece: reads the next piece to yield, such as a line. By default the whole text is one piece.

    Raises:
        ConfigError: naming the first line that is not text.
    """
    sample = stream.read(_SAMPLE_BYTES)
    stream.seek(0)
    # chardet names no encoding for bytes with many control codes, although a coloured log is such a file.
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding=None)["encoding"]
    if encoding is None and _MISREAD_THAI.search(sample):
        raise _not_text(name, line=1)
    line = 1
    with io.TextIOWrapper(stream, encoding or "utf-8", "zerojax.nul") as text:
        while piece := read_piece(text):
            if "\0" in piece:
                raise _not_text(name, line + piece.count("\n", 0, piece.index("\0")))
            line += piece.count("\n")
            yield piece


def _not_text(name: str, line: int) -> ConfigError:
    return ConfigError(f"{name}, line {line}: not text in UTF-8 or recognisable UTF-16; save it as UTF-8")
