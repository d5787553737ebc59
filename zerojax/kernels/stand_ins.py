"""While `zerojax.plan` counts a loss's work, simpler code with the same arithmetic takes the place of the kernels."""

from collections.abc import Callable
from typing import NamedTuple

import jax


class StandIns(NamedTuple):
    attention: Callable[..., jax.Array] | None  # None where the target has no kernel for it
    grouped_product: str = "ragged_dot"


stand_ins = jax.make_user_context(None)
"""Its `value` is the `StandIns` in force, if there are any."""
