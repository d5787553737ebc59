"""`metrics.jsonl` and `eval.jsonl`: each step once, in order, however often the run was killed."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class MetricsLog:
    """A line stays in memory until the file has taken it. One thread may `add` while another writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten: list[bytes] = []
        self._torn_at: int | None = None  # where a failed write began

    def last_step(self) -> int:
        """The step of the last line, or -1."""
        return self._scan(math.inf)[0]

    def rewind(self, step: int, unwritten: bytes = b"") -> int:
        """Drops the lines after `step`, which will be run again, and a last line that was cut short.

        Then it adds those of the `unwritten` lines that the file lacks, and returns the last line's step, or -1.
        """
        last, end = self._scan(step)
        self._torn_at = end if self.path.is_file() and self.path.stat().st_size > end else None
        for line in unwritten.splitlines(keepends=True):
            if (line_step := json.loads(line)["step"]) > last:
                self._unwritten.append(line)
                last = line_step
        with contextlib.suppress(OSError):  # the next write tries again, and is the one to complain
            self._cut_torn_end()
        return last

    def add(self, record: Mapping[str, Any]) -> None:
        plain = {name: value if math.isfinite(value) else None for name, value in record.items()}  # JSON has no NaN
        self._unwritten.append(json.dumps(plain).encode() + b"\n")

    def unwritten(self) -> bytes:
        return b"".join(list(self._unwritten))

    def write(self) -> None:
        """Appends the lines that were added. If this raises, the next call writes the rest."""
        while lines := self._unwritten[:256]:
            self._cut_torn_end()
            try:
                with self.path.open("ab") as file:
                    self._torn_at = os.fstat(file.fileno()).st_size
                    file.write(b"".join(lines))
            except OSError:
                with contextlib.suppress(OSError):
                    self._cut_torn_end()
                raise
            self._torn_at = None
            del self._unwritten[: len(lines)]

    def sync(self) -> None:
        """Waits for the disk: a checkpoint must not survive a power cut that its step's line does not."""
        self.write()
        if self.path.is_file():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def lines(self, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line's record from `offset` on, with the offset of its end."""
        if self.path.is_file():
            with self.path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    offset += len(line)
                    try:
                        record = json.loads(line)
                        record["step"] = int(record["step"])
                    except (ValueError, KeyError, TypeError):
                        continue
                    if line.endswith(b"\n"):
                        yield record, offset

    def _cut_torn_end(self) -> None:
        if self._torn_at is not None and self.path.is_file() and self.path.stat().st_size > self._torn_at:
            os.truncate(self.path, self._torn_at)
        self._torn_at = None

    def _scan(self, limit: float) -> tuple[int, int]:
        """The last whole line's step, of those up to `limit`, and the offset of its end."""
        found = (-1, 0)
        for record, offset in self.lines():
            if record["step"] <= limit:
                found = record["step"], offset
        return found
