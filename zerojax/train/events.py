"""TensorBoard's events."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Not its SummaryWriter, whose thread dies on a failed write and leaves the next caller waiting for ever.
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2
from tensorboardX.summary import scalar

_FLUSH_SECONDS = 10.0
_RETRY_SECONDS = 60.0


class EventLog:
    """After a failed write it drops events for a while, and then starts a new file, as the old one may be torn."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        self._purge_step: int | None = first_step * (first_step > 1)
        self._writer: Any = None
        self._next_flush = self._next_try = 0.0

    def add(self, group: str, step: int, values: Mapping[str, float]) -> None:
        if time.monotonic() < self._next_try:
            return
        try:
            self._writer = self._writer or self._open()
            for name, value in values.items():
                self._write(step, summary=scalar(f"{group}/{name}", float(value)))
            if time.monotonic() > self._next_flush:
                self._writer.flush()
                self._next_flush = time.monotonic() + _FLUSH_SECONDS
        except Exception:
            self._next_try = time.monotonic() + _RETRY_SECONDS
            with contextlib.suppress(OSError):
                self.close()
            raise

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _open(self) -> Any:
        self._folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(self._folder.absolute() / "events"), f".{time.time_ns()}.{os.getpid()}")
        if self._purge_step is not None:  # TensorBoard hides what an earlier start logged from this step on
            self._write(self._purge_step, session_log={"status": "START"})
            self._writer.flush()
            self._purge_step = None
        return self._writer

    def _write(self, step: int, **contents: Any) -> None:
        self._writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, **contents))  # type: ignore[attr-defined]
