"""`metrics.jsonl` and `eval.jsonl`: each step once, in order, however often the run was killed."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def last_step(self) -> int:
        return self._scan(math.inf)[0]

    def rewind(self, step: int) -> None:
        """Drops the lines after `step`, which will be run again, and a last line that was cut short."""
        if self.path.exists():
            os.truncate(self.path, self._scan(step)[1])

    def append(self, record: Mapping[str, Any]) -> None:
        plain = {name: value if math.isfinite(value) else None for name, value in record.items()}  # JSON has no NaN
        with self.path.open("a") as file:
            file.write(json.dumps(plain) + "\n")

    def sync(self) -> None:
        """Waits for the disk: a checkpoint must not survive a power cut that its step's line does not."""
        if self.path.exists():
            with self.path.open("a") as file:
                os.fsync(file.fileno())

    def records(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._lines())

    def _scan(self, limit: float) -> tuple[int, int]:
        """The last whole line's step, of those up to `limit`, and the offset of its end."""
        found = (0, 0)
        for record, offset in self._lines():
            if record["step"] <= limit:
                found = record["step"], offset
        return found

    def _lines(self) -> Iterator[tuple[dict[str, Any], int]]:
        if self.path.exists():
            with self.path.open("rb") as file:
                while line := file.readline():
                    try:
                        record = json.loads(line)
                        record["step"] = int(record["step"])
                    except (ValueError, KeyError, TypeError):
                        continue
                    if line.endswith(b"\n"):
                        yield record, file.tell()
