"""`Pipeline`: a loss in parts, which runs as an ordinary loss function or across pipeline stages."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from zerojax.errors import ConfigError
from zerojax.loss import Loss, to_sums
from zerojax.pipeline.parts import Parts, add_block_sums
from zerojax.pipeline.remat import POLICIES
from zerojax.pipeline.scan import scan_layers
from zerojax.shared import rows_in


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline(Parts):
    """A loss function made of what comes before a stack of layers, one layer, and what comes after.

    Pass it to `initialize` as the `loss_fn`, or call it like any other.

    >>> import jax.numpy as jnp
    >>> loss_fn = Pipeline(
    ...     layers="stack",
    ...     before=lambda model, unit: unit.batch,
    ...     block=lambda layer, x, unit: x * layer["gain"],
    ...     after=lambda model, x, unit: x.mean(),
    ... )
    >>> float(loss_fn({"stack": {"gain": jnp.array([2.0, 3.0])}}, jnp.ones((8, 4)), jax.random.key(0)))
    6.0

    Attributes:
        layers: the path of the part of the model whose arrays have a first dim of layers.
        before: `(model, unit) -> x`, a pytree of floating-point arrays with rows first.
        block: `(layer, x, unit) -> x`, or with `keeps`, `-> (x, kept)`. Either may be followed by a `BlockSums`.
        after: `(model, x, unit) ->` whatever a loss function may return.
        keeps: `(layer, x) ->` a pytree shaped like what `block` keeps of a chunk for the later ones.
            Giving it declares that the parts are exact on chunks of the sequence.
        remat: what a layer keeps for its backward pass when there are no stages or chunks: `none`
            (all but elementwise results), `dots` or `full` (its input). It may be a function of the model.
    """

    remat: str | Callable[[Any], str] = "none"

    def __call__(self, model: Any, batch: Any, key: jax.Array) -> Any:
        """What `after` returns, with the blocks' sums added to it."""
        result, block_sums = scan_layers(self, model, batch, key, remat=self.remat_of(model))
        if block_sums is None:
            return result
        sums = add_block_sums(to_sums(result, rows_in(batch))[0], block_sums)
        mean, metrics = (means := sums.means())["loss"], {name: means[name] for name in sums.metrics}
        if isinstance(result, Loss):
            return Loss(sums.total, sums.count, metrics)
        return (mean, metrics) if metrics or isinstance(result, tuple) else mean

    @property
    def overrides_call(self) -> bool:
        """Whether a subclass has its own `__call__`. Without stages, it then runs like any other loss function."""
        return type(self).__call__ is not Pipeline.__call__

    def remat_of(self, model: Any) -> str:
        remat = self.remat(model) if callable(self.remat) else self.remat
        if remat not in POLICIES:
            raise ConfigError(f"Pipeline's remat should be one of {', '.join(POLICIES)}; got {remat!r}")
        return remat
