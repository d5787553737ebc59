"""Takes each step's metrics to the logs and the screen, without making the devices wait."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from zerojax.errors import DivergedError, format_list
from zerojax.params.trees import by_path
from zerojax.train.progress import Progress
from zerojax.train.run_files import RunFiles

_log = logging.getLogger("zerojax")


class Reporter:
    """Without `files`, as on every process but the leader, it reports nothing."""

    def __init__(self, files: RunFiles | None, progress: Progress, seconds_at_peak: float | None) -> None:
        """`seconds_at_peak` is how long a step would take at the devices' peak FLOP/s, if that is known."""
        self._files, self._progress, self._seconds_at_peak = files, progress, seconds_at_peak
        self._left_out: set[str] = set()
        self._open = contextlib.ExitStack()
        self._running: dict[str, Any] | None = None
        self._clock = time.perf_counter()

    def __enter__(self) -> Self:
        if self._files:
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

    def add_evaluation(self, step: int, result: Mapping[str, Any], rows: int | None) -> None:
        """`rows` is how many were evaluated, unless the loss's count is known to be of tokens."""
        if self._files:
            record = {"step": step, "loss": 0.0} | self._scalars(result)
            self._files.add("eval", record)
            amount = f"{rows:,} rows" if rows else f"{record['count']:,} tokens"
            average = f", and {record['ema_loss']:.4f} with the averaged weights" if "ema_loss" in record else ""
            others = [
                f"{name} {x:.4g}" for name, x in record.items() if name not in ("step", "loss", "count", "ema_loss")
            ]
            metrics = f"; {format_list(others, 6)}" if others else ""
            print(f"step {step}: held-out loss {record['loss']:.4f} on {amount}{average}{metrics}", flush=True)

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
            record = {"step": 0} | self._scalars(metrics)
            started, self._clock = self._clock, time.perf_counter()
            record[f"{self._progress.unit}_per_second"] = self._progress.per_step / (self._clock - started)
            if self._seconds_at_peak:
                record["mfu"] = self._seconds_at_peak / (self._clock - started)
            self._files.add("train", record)
            self._progress.show(record)

    def _scalars(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Nested metrics by path, as Python's numbers."""
        flat = by_path(dict(metrics))
        if np.ndim(flat.get("expert_load", 0)):
            flat |= _busiest_experts(np.atleast_2d(flat.pop("expert_load")))
        if arrays := {name for name, value in flat.items() if np.ndim(value)} - self._left_out:
            self._left_out |= arrays
            _log.warning("the logs hold only scalars, and leave out the metric %s", format_list(sorted(arrays)))
        scalars = jax.device_get({name: value for name, value in flat.items() if not np.ndim(value)})
        return {name: np.asarray(value).item() for name, value in scalars.items()}


def _busiest_experts(load: np.ndarray) -> dict[str, float]:
    """For the tokens that each expert got, [layers, experts]: the busiest one's multiple of an even share."""
    by_layer = load.max(-1) / np.maximum(load.mean(-1), np.finfo(np.float32).tiny)
    return {"expert_load/max": by_layer.max()} | {f"expert_load/{layer}": x for layer, x in enumerate(by_layer)}
