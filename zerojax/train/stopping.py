"""Turns SIGTERM or Ctrl-C on any host into the same last step on all of them."""

import os
import signal
import threading
from typing import Any, Self

from zerojax.hosts import Hosts


class StopRequest:
    """A second Ctrl-C ends the process if it `may_exit`, and otherwise, as in a notebook, raises."""

    def __init__(self, hosts: Hosts, seconds: float, *, may_exit: bool) -> None:
        self._hosts, self._seconds, self._may_exit = hosts, seconds, may_exit
        self._received: str | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def agreed(self) -> str | None:
        """The signal that some process has had, if any. All of them ask before each step, and get one answer."""
        return next(iter(self._hosts.exchange("take the next step", self._received, self._seconds).values()), None)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._received and self._may_exit:
                os._exit(130)  # safe at any moment, as a kill is
            if self._received:
                raise KeyboardInterrupt
            os.write(2, b"\nsaving after this step; press Ctrl-C again to quit at once\n")
        self._received = signal.Signals(number).name
