"""Reports each skipped step, and stops a run that only skips."""

import logging
from collections.abc import Sequence

import jax
import numpy as np

from zerojax.engine.step import Health
from zerojax.errors import DivergedError, some

_log = logging.getLogger("zerojax")


def report_skip(health: Health, trained_paths: Sequence[str], max_skipped_steps: int) -> None:
    """Waits for the step that `health` came from, and says so if it was skipped."""
    if not np.asarray(health.skipped):
        return
    in_a_row = int(health.skipped_in_a_row)
    if not in_a_row and health.next_scale is not None:
        cause, fix = f"float16 overflowed, and the loss scale is now {float(health.next_scale):g}", ""
    elif float(health.counted) > 0:
        squares = np.asarray(health.squares)
        bad = [path for path, square in zip(trained_paths, squares, strict=True) if not np.isfinite(square)]
        cause = f"the gradient of {some(bad or [trained_paths[int(squares.argmax())]])} is not finite"
        fix = "lower optimizer.lr, or look for NaNs in the data and for log(0) or 0/0 in the loss"
    else:
        cause = f"the loss's count is {float(health.counted):g}"
        fix = "check the mask that the count comes from"
    if jax.process_index() == 0:
        _log.warning("step %d was skipped: %s", int(health.step), cause)
    if max_skipped_steps and in_a_row >= max_skipped_steps:
        raise DivergedError(
            f"{in_a_row} steps in a row were skipped (optimizer.max_skipped_steps is {max_skipped_steps}): "
            f"at step {int(health.step)} {cause}; {fix}"
        )
