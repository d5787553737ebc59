"""What a loss function may return, brought into one form."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from zerojax.errors import ConfigError, format_list
from zerojax.metrics import by_kind, to_arrays
from zerojax.params.trees import PyTree, by_path

LossFn = Callable[[Any, Any, jax.Array], Any]
"""`(model, batch, key)` to a scalar mean, `(mean, metrics)` or a `Loss`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss as a sum and a count. A step's loss is all its totals over all its counts.

    Return one whenever rows count unequally, as with padding. An evaluation over several batches then weights each
    by its count, and a batch in which nothing counts is skipped.

    >>> def loss_fn(model, batch, key):
    ...     errors = (model(batch["x"]) - batch["y"]) ** 2
    ...     return Loss(total=jnp.sum(errors * batch["mask"]), count=batch["mask"].sum())

    Attributes:
        total: the sum of the loss over whatever is counted.
        count: how many tokens, examples or units of weight that was. It is not differentiated.
        metrics: means over the same things, by name, or else each a `Sum`, a `Max` or a `PerRow`.
        state: Linen's updated collections, such as `{"batch_stats": ...}`, or Equinox's updated `State`.
    """

    total: ArrayLike
    count: ArrayLike = 1
    metrics: Mapping[str, Any] | None = None
    state: PyTree = None


class LossSums(NamedTuple):
    """A loss and its metrics as sums in float32, which add up across microbatches."""

    total: jax.Array
    count: jax.Array  # type: ignore[assignment]
    metrics: dict[str, Any]  # each mean times the count, and the other kinds as they are

    def means(self) -> dict[str, Any]:
        """`loss` and the metrics; the means are zero if nothing was counted."""
        sums = {"loss": self.total, **self.metrics}
        return by_kind(lambda kind, x: x if kind else jnp.where(self.count == 0, 0.0, x / self.count), sums)


def to_sums(result: Any, rows: int, chunks: int = 1) -> tuple[LossSums, PyTree]:
    """The sums and the returned state in a loss function's `result` for one of the `chunks` of `rows` rows."""
    if isinstance(result, LossSums):
        return result, None
    if isinstance(result, Loss):
        total = checked_scalar(result.total, "Loss.total", ".sum()")
        count = jax.lax.stop_gradient(checked_scalar(result.count, "Loss.count", ".sum()"))
        metrics, state = result.metrics, result.state
    else:
        mean, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        count, state = jax.lax.stop_gradient(jnp.float32(rows / chunks)), None
        total = checked_scalar(mean, "the loss", ".mean()") * count
    # A mean over nothing is usually 0/0, which must not spoil the other microbatches.
    weighted = to_arrays(checked_metrics(metrics), rows, lambda mean: jnp.where(count == 0, 0.0, mean * count))
    return LossSums(total, count, weighted), state


def add_layer_sums(sums: LossSums, of_layers: LossSums | None) -> LossSums:
    """The sums of what comes after the layers, together with those that the layers have given."""
    if of_layers is None:
        return sums
    if clashes := sorted(sums.metrics.keys() & of_layers.metrics.keys()):
        raise ConfigError(f"Pipeline's block and after both return the metric {format_list(clashes)}; rename one")
    return LossSums(sums.total + of_layers.total, sums.count, sums.metrics | of_layers.metrics)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.number | int | float)


def checked_scalar(value: Any, name: str, reduction: str) -> jax.Array:
    if not _is_numeric(value):
        raise ConfigError(
            f"{name} should be a scalar, but is a {type(value).__name__}; "
            "a loss function returns a scalar mean, (mean, metrics) or zerojax.Loss(total=, count=)"
        )
    if jnp.shape(value) != ():
        raise ConfigError(f"{name} should be a scalar, but has shape {jnp.shape(value)}; reduce it with {reduction}")
    return jnp.asarray(value, jnp.float32)


def checked_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise ConfigError(
            f"the loss's metrics should be a dict, such as {{'accuracy': value}}; got a {type(metrics).__name__}. "
            "A model's updated state goes in zerojax.Loss(total=, count=, state=)"
        )
    for name in metrics:
        if not isinstance(name, str):
            raise ConfigError(f"a metric's name should be a string; got {name!r}")
    for path, value in by_path(metrics).items():
        if not _is_numeric(value):
            raise ConfigError(f"the metric '{path}' should be a number or an array; got a {type(value).__name__}")
    return dict(metrics)
