"""Takes each step's metrics to the log and the screen, without making the devices wait."""

import contextlib
import time
from typing import Any, Self

import jax

from zerojax.errors import DivergedError
from zerojax.train.metrics_log import MetricsLog
from zerojax.train.progress import Progress


class Reporter:
    """Without a `log`, as on every process but the leader, it reports nothing."""

    def __init__(self, log: MetricsLog | None, first_step: int, last_step: int, tokens_per_step: int) -> None:
        self._log, self._tokens_per_step = log, tokens_per_step
        self._progress = Progress(first_step, last_step, tokens_per_step)
        self._shown = contextlib.ExitStack()
        self._running: dict[str, Any] | None = None
        self._clock = time.perf_counter()

    def __enter__(self) -> Self:
        if self._log:
            self._shown.enter_context(self._progress)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._shown:
            if kind in (None, DivergedError):  # after another error, the last step may never end
                self._report()

    def add(self, metrics: dict[str, Any]) -> None:
        """Takes a step that has just started, and reports the one before it, which has ended."""
        self._report()
        self._running = metrics
        if metrics["loss"].is_ready():  # JAX runs small programs on a CPU before it returns
            self._report()

    def flush(self) -> None:
        """Waits for the last step, and for its line to reach the disk."""
        self._report()
        if self._log:
            self._log.sync()

    def _report(self) -> None:
        metrics, self._running = self._running, None
        if metrics and self._log:
            record = {"step": 0} | {name: value.item() for name, value in jax.device_get(metrics).items()}
            started, self._clock = self._clock, time.perf_counter()
            record["tokens_per_second"] = self._tokens_per_step / (self._clock - started)
            self._log.append(record)
            self._progress.show(record)
