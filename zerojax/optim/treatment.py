"""How one parameter is trained."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.optim.parameters import Matrix

FROZEN = "frozen"
EMPTY = "empty"  # a leaf with no elements
CUSTOM = "custom"  # the user's own transformation


@dataclasses.dataclass(frozen=True)
class Treatment:
    """A tuple has one value for each layer along the first dim."""

    shape: tuple[int, ...]
    group: str
    lr: float = 0.0  # the group's peak rate; 1 in the custom group, which has its own
    lr_scale: float | tuple[float, ...] = 1.0
    weight_decay: float = 0.0
    matrix: Matrix | None = None
    since: int | tuple[int, ...] = 0  # the updates that were applied before its moments started from zero

    @property
    def trainable(self) -> bool:
        return self.group not in (FROZEN, EMPTY)

    @property
    def scales(self) -> np.ndarray:
        """`lr_scale`, shaped to broadcast against the leaf."""
        return self._by_layer(np.asarray(self.lr_scale, np.float32))

    @property
    def trained_layers(self) -> slice:
        """The shortest run along the first dim that holds every layer that is trained."""
        live = np.flatnonzero(self.scales)
        return slice(int(live[0]), int(live[-1]) + 1) if self.scales.ndim else slice(0, None)

    def count(self, applied: jax.Array) -> jax.Array:
        """How many of the run's `applied` updates its moments have seen, shaped to broadcast against the leaf."""
        return applied - self._by_layer(jnp.asarray(self.since))

    def decayed(self, direction: jax.Array, weight: jax.Array) -> jax.Array:
        return direction + self.weight_decay * weight if self.weight_decay else direction

    def where_trained(self, trained: jax.Array, frozen: jax.Array | float) -> jax.Array:
        """`trained`, but `frozen` in the frozen layers of a stack."""
        return trained if self.scales.all() else jnp.where(self.scales != 0, trained, frozen)

    def _by_layer(self, values: Any) -> Any:
        return values.reshape(-1, *[1] * (len(self.shape) - 1)) if values.ndim else values
