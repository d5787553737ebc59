"""Reports each skipped step, and stops a run that only skips."""

import logging
from collections.abc import Sequence

import jax
import numpy as np

from zerojax.engine.step import Health
from zerojax.errors import DivergedError, format_list

_log = logging.getLogger("zerojax")


class SkipWatch:
    """Follows the steps from the host, one behind the devices."""

    def __init__(self, trained_paths: Sequence[str], max_skipped_steps: int) -> None:
        self._paths, self._limit = trained_paths, max_skipped_steps
        self._running: Health | None = None
        self._in_a_row = max_skipped_steps  # before the running step; the worst is assumed until one has ended

    @property
    def may_stop_the_run(self) -> bool:
        """Whether the running step could be one skip too many."""
        return 0 < self._limit <= self._in_a_row + 1

    def follow(self, started: Health | None) -> None:
        """Takes the step that was just `started`, if any. Waits for the one before, and says so if it was skipped."""
        health, self._running = self._running, started
        if health is None:
            return
        if not np.asarray(health.skipped):
            self._in_a_row = 0
            return
        self._in_a_row = int(health.skipped_in_a_row)
        cause, fix = _explain(health, self._paths)
        if jax.process_index() == 0:
            _log.warning("step %d was skipped: %s", int(health.step), cause)
        if 0 < self._limit <= self._in_a_row:
            raise DivergedError(
                f"{self._in_a_row} steps in a row were skipped (optimizer.max_skipped_steps is {self._limit}): "
                f"at step {int(health.step)} {cause}; {fix}"
            )


def _explain(health: Health, trained_paths: Sequence[str]) -> tuple[str, str]:
    """The cause of a skip, and its fix."""
    if not int(health.skipped_in_a_row) and health.next_scale is not None:
        return f"float16 overflowed, and the loss scale is now {float(health.next_scale):g}", ""
    if not float(health.counted) > 0:
        return f"the loss's count is {float(health.counted):g}", "check the mask that the count comes from"
    squares = np.asarray(health.squares)
    bad = [path for path, square in zip(trained_paths, squares, strict=True) if not np.isfinite(square)]
    return (
        f"the gradient of {format_list(bad or [trained_paths[int(squares.argmax())]])} is not finite",
        "lower optimizer.lr, or look for NaNs in the data and for log(0) or 0/0 in the loss",
    )
