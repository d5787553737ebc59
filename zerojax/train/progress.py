"""A progress bar on a terminal, and plain lines anywhere else."""

import datetime
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from rich import progress as bars

_SECONDS_BETWEEN_LINES = 5.0
_SMOOTHING = 0.9


class Progress:
    """Shows the step, the loss, the speed and the time left."""

    def __init__(self, first_step: int, last_step: int, per_step: int, unit: str) -> None:
        """A step trains on `per_step` of the `unit`, which is `tokens` or `rows`."""
        self._first_step, self._last_step, self.per_step, self.unit = first_step, last_step, per_step, unit
        self._seconds_per_step: float | None = None
        self._next_line = 0.0
        self._bar: bars.Progress | None = None
        if sys.stdout.isatty():
            self._bar = bars.Progress(
                bars.BarColumn(20), bars.MofNCompleteColumn(), bars.TextColumn("{task.description}")
            )
            self._task = self._bar.add_task("compiling", total=last_step, completed=first_step - 1)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, record: Mapping[str, Any]) -> None:
        step = record["step"]
        status = f"loss {record['loss']:.4f}"
        if step > self._first_step:  # whose time is mostly compilation
            seconds = self.per_step / record[f"{self.unit}_per_second"]
            self._seconds_per_step = _SMOOTHING * (self._seconds_per_step or seconds) + (1 - _SMOOTHING) * seconds
            left = datetime.timedelta(seconds=round((self._last_step - step) * self._seconds_per_step))
            status += f"  {self.per_step / self._seconds_per_step:,.0f} {self.unit}/s"
            status += f"  {record['mfu']:.0%} MFU" if "mfu" in record else ""
            status += f"  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=step, description=status)
        elif time.monotonic() >= self._next_line or step == self._last_step:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(f"step {step}/{self._last_step}  {status}", flush=True)
