"""Standard output and standard error that may be closed, full or unread without harm to a run."""

import contextlib
import io
import logging
import os
import re
import select
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from zerojax.train.side_output import SideOutput

_WRITE_SECONDS = 3.0
_CLOSE_SECONDS = 5.0
# C0 and C1 controls but tab and newline, the marks that override the direction of text, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_log = logging.getLogger("zerojax")


def printable(text: str) -> str:
    """A model's or a file's text without what a terminal would act on, such as escape sequences and returns."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


@contextlib.contextmanager
def guarded_console() -> Iterator[None]:
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # else the next file to be opened would take its number, and get what C++ code prints
            os.open(os.devnull, os.O_RDWR)
    with (
        _GuardedStream(sys.stderr, "standard error") as errors,
        contextlib.redirect_stderr(errors),
        _GuardedStream(sys.stdout, "standard output") as output,
        contextlib.redirect_stdout(output),
    ):
        yield


class _GuardedStream(io.TextIOBase):
    """It passes on whole lines, so that threads do not mix theirs, and waits for each, so that they stay in order."""

    def __init__(self, stream: TextIO | None, name: str) -> None:
        self._stream, self._name, self._has_failed = stream, name, False
        self._output = None
        self._line = threading.local()
        # Any other stream is a notebook's or a caller's own, which may care what thread writes to it.
        is_standard = stream is sys.__stdout__ or stream is sys.__stderr__
        if is_standard and stream is not None and not stream.closed:
            with contextlib.suppress(OSError):
                stream.flush()
            self._output = SideOutput(name, "training goes on, and lines may be missing")

    @property
    def encoding(self) -> Any:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self._stream is None else self._stream.fileno()

    def write(self, text: str) -> int:
        self._line.text = getattr(self._line, "text", "") + text
        if "\n" in text or "\r" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._line.text = getattr(self._line, "text", ""), ""
        if not text:
            return
        if self._output:
            data = text.encode(self.encoding, "backslashreplace")
            self._output.submit(lambda: self._write_unbuffered(data))
            self._output.wait(_WRITE_SECONDS)
        elif self._stream is not None:
            try:
                self._stream.write(text)
                self._stream.flush()
            except (OSError, ValueError) as error:
                if not self._has_failed:
                    self._has_failed = True
                    _log.warning("could not write %s: %s; training goes on", self._name, error)

    def __exit__(self, *_: object) -> None:
        """A logging handler may have kept this stream, so from here on it writes straight through."""
        self.flush()
        if self._output:
            self._output.close(_CLOSE_SECONDS)
        self._output = None

    def _write_unbuffered(self, data: bytes) -> None:
        """Python would try again at exit to write what is left in a buffer, and then fail or hang."""
        while data:
            try:
                data = data[os.write(self.fileno(), data) :]
            except BlockingIOError:
                select.select([], [self.fileno()], [])
