"""Keeps what a run writes besides its checkpoints from stalling or ending the training."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator

_BACKLOG = 10_000  # jobs; further ones are dropped
_log = logging.getLogger("zerojax")


@contextlib.contextmanager
def warning_on_failure(name: object) -> Iterator[None]:
    """For an output that is written once, on the caller's thread."""
    try:
        yield
    except Exception as error:  # each library has errors of its own for a full disk
        _log.warning("could not write %s: %s", name, error)


class SideOutput:
    """Runs the jobs that write one output in order, on a thread of its own.

    The first failure and the first stall each give a warning. The thread is a daemon, unlike an executor's, so
    that a write that never returns cannot keep the process from ending.
    """

    def __init__(self, name: object, consequence: str) -> None:
        self._name, self._consequence = name, consequence
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._awaited: threading.Event | None = None
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._work, name=f"zerojax-{name}", daemon=True)
        self._thread.start()

    @property
    def is_behind(self) -> bool:
        return not self._jobs.empty()

    def submit(self, job: Callable[[], object]) -> None:
        if self._jobs.qsize() < _BACKLOG:
            self._jobs.put(job)
        else:
            self._warn("stall", "it does not keep up")

    def wait(self, seconds: float) -> None:
        """Waits for the jobs so far. Once that has timed out, it returns at once until those jobs have ended."""
        if threading.current_thread() is self._thread or (self._awaited and not self._awaited.is_set()):
            return
        done = threading.Event()
        self._jobs.put(done.set)
        if not done.wait(seconds):
            self._awaited = done
            self._warn("stall", f"it has not responded for {seconds:g} s")

    def close(self, seconds: float) -> None:
        self._awaited = None
        self.wait(seconds)
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:
                self._warn("failure", str(error))

    def _warn(self, kind: str, cause: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("could not write %s: %s; %s", self._name, cause, self._consequence)
