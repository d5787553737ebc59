"""Takes each step's metrics to the logs and the screen, without making the devices wait."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax

from zerojax.errors import DivergedError
from zerojax.train.progress import Progress
from zerojax.train.run_directory import RunDirectory
from zerojax.train.run_files import RunFiles


class Reporter:
    """Without a `folder`, as on every process but the leader, it reports nothing."""

    def __init__(
        self,
        folder: RunDirectory | None,
        steps: range,
        *,
        tokens_per_step: int,
        seconds_at_peak: float | None,
        tensorboard: bool,
    ) -> None:
        """`seconds_at_peak` is how long a step would take at the devices' peak FLOP/s, if that is known."""
        self._folder, self._first_step, self._tensorboard = folder, steps.start, tensorboard
        self._tokens_per_step, self._seconds_at_peak = tokens_per_step, seconds_at_peak
        self._progress = Progress(steps.start, steps.stop - 1, tokens_per_step)
        self._files: RunFiles | None = None
        self._open = contextlib.ExitStack()
        self._running: dict[str, Any] | None = None
        self._clock = time.perf_counter()

    def __enter__(self) -> Self:
        if self._folder:
            self._files = RunFiles(self._folder, self._first_step, tensorboard=self._tensorboard)
            self._open.callback(self._files.close)
            self._open.enter_context(self._progress)
        self._clock = time.perf_counter()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._open:
            if kind in (None, DivergedError):  # after another error, the last step may never end
                self._report()

    def add(self, metrics: dict[str, Any]) -> None:
        """Takes a step that has just started, and reports the one before it, which has ended."""
        try:
            self._report()
        finally:
            self._running = metrics
        if metrics["loss"].is_ready():  # JAX runs small programs on a CPU before it returns
            self._report()

    def add_evaluation(self, step: int, result: Mapping[str, float]) -> None:
        if self._files:
            self._files.add_evaluation({"step": step, **result})
            average = f", and {result['ema_loss']:.4f} with the averaged weights" if "ema_loss" in result else ""
            print(f"step {step}: held-out loss {result['loss']:.4f} on {result['count']:,} tokens{average}", flush=True)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps other work out of the next step's speed."""
        self._report()
        yield
        self._clock = time.perf_counter()

    def flush(self) -> None:
        """Waits for the last step, and for its lines to reach the disk."""
        with self.paused():
            if self._files:
                self._files.sync()

    def _report(self) -> None:
        metrics, self._running = self._running, None
        if metrics and self._files:
            record = {"step": 0} | {name: value.item() for name, value in jax.device_get(metrics).items()}
            started, self._clock = self._clock, time.perf_counter()
            record["tokens_per_second"] = self._tokens_per_step / (self._clock - started)
            if self._seconds_at_peak:
                record["mfu"] = self._seconds_at_peak / (self._clock - started)
            self._files.add_step(record)
            self._progress.show(record)
