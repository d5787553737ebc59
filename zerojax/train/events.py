"""TensorBoard's events.

tensorboardX encodes them, but its writers are not used. After a failed write, one leaves the next caller waiting for
ever, and the other cannot close its file.
"""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto import event_pb2
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

_RETRY_SECONDS = 60.0


class EventLog:
    """After a failed write it drops events for a while, and then starts a new file, as the old one may be torn."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        self._file: Path | None = None
        self._next_try = 0.0
        # TensorBoard hides what an earlier start logged from this step on.
        self._purge = _record(first_step * (first_step > 1), session_log={"status": "START"})

    def add(self, group: str, step: int, values: Mapping[str, float]) -> None:
        if time.monotonic() < self._next_try:
            return
        records = [_record(step, summary=scalar(f"{group}/{name}", float(value))) for name, value in values.items()]
        try:
            if not self._file:
                self._folder.mkdir(exist_ok=True)
                self._file = self._folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
                records = [_record(0, file_version="brain.Event:2"), self._purge, *records]
            with self._file.open("ab") as file:
                file.write(b"".join(records))
        except OSError:
            self._file, self._next_try = None, time.monotonic() + _RETRY_SECONDS
            raise
        self._purge = b""


def _record(step: int, **contents: Any) -> bytes:
    """An event as a TFRecord: its length and then its bytes, each followed by a checksum."""
    event = event_pb2.Event(wall_time=time.time(), step=step, **contents).SerializeToString()  # type: ignore[attr-defined]
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(event)), event))
