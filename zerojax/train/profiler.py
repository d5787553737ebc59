"""Captures a JAX profile of the steps in `report.profile_steps`."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import jax

from zerojax.engine.engine import Engine
from zerojax.runtime.compat import stop_profile
from zerojax.train.side_output import warning_on_failure

_log = logging.getLogger("zerojax")


class Profiler:
    def __init__(self, run_dir: Path, steps: tuple[int, int] | None, first_step: int, last_step: int) -> None:
        self._folder, self._is_on = run_dir / "profile", False
        self._first, self._last = steps or (0, 0)
        if self._first and (self._last < first_step or self._first > last_step):
            _log.warning("report.profile_steps are outside steps %d to %d: no profile", first_step, last_step)

    @contextlib.contextmanager
    def step(self, step: int, engine: Engine) -> Iterator[None]:
        if not self._first <= step <= self._last:
            yield
            return
        if not self._is_on:
            jax.block_until_ready(engine.state)
            with warning_on_failure(self._folder):
                jax.profiler.start_trace(self._folder)
                self._is_on = True
            if not self._is_on:
                self._first = self._last = 0
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step == self._last:
            jax.block_until_ready(engine.state)
            self.close()

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            with warning_on_failure(self._folder):
                stop_profile()
