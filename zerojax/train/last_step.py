"""Turns a signal or an error on any host into the same last step on all of them."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax

from zerojax import errors
from zerojax.runtime.hosts import Hosts


class StopRequest:
    """A second Ctrl-C ends the process if it `may_exit`, and otherwise, as in a notebook, raises.

    Attributes:
        has_failed: whether all processes have learnt of an error, and so can still save together.
    """

    def __init__(self, hosts: Hosts, *, may_exit: bool) -> None:
        self._hosts, self._may_exit = hosts, may_exit
        self._received: str | None = None
        self._error: Exception | None = None
        self._previous: dict[int, Any] = {}
        self.has_failed = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGTERM, signal.SIGINT]
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # not under nohup
                numbers.append(signal.SIGHUP)
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """For work that may fail on one host alone. Its error waits for `agreed`, where the others learn of it."""
        try:
            yield
        except jax.errors.JaxRuntimeError:  # a step has failed, and the others may never come
            raise
        except Exception as error:
            self._error = self._error or error

    def agreed(self) -> str | None:
        """The signal that some process has had, if any. All of them ask together, and get one answer.

        If any of them has deferred an error, this raises on all.
        """
        error, report = self._error, None
        if error or self._received:
            kind = type(error).__name__ if type(error).__module__ == errors.__name__ else "PeerError"
            report = {"signal": self._received, "error": error and [kind, str(error)]}
        news = self._hosts.exchange("take the next step", report)
        for process, theirs in news.items():
            if theirs["error"]:
                self.has_failed, (kind, message) = True, theirs["error"]
                raise error or getattr(errors, kind)(f"on process {process}: {message}")
        return next((theirs["signal"] for theirs in news.values()), None)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._received and self._may_exit:
                os._exit(130)  # safe at any moment, as a kill is
            if self._received:
                raise KeyboardInterrupt
            with contextlib.suppress(OSError):
                if select.select([], [2], [], 0)[1]:  # else the write would wait for a reader
                    os.write(2, b"\nsaving after this step; press Ctrl-C again to quit at once\n")
        self._received = signal.Signals(number).name
