"""`Pipeline`: a loss in parts, which runs as an ordinary loss function or across pipeline stages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.backends.remat import POLICIES, remat_policy
from zerojax.errors import ConfigError
from zerojax.loss import Loss, LossSums, add_layer_sums, to_sums
from zerojax.metrics import combine_stacked
from zerojax.params.adapters import split
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.parts import BoundParts, Parts, Unit
from zerojax.pipeline.stack import LayerStack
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
        remat: what a layer keeps for its backward pass unless `layers.remat` is set: `auto` (what there is room
            for), `none` (all but elementwise results), `dots` or `full` (its input). It may be a function of the model.
    """

    remat: str | Callable[[Any], str] = "auto"

    def __call__(self, model: Any, batch: Any, key: jax.Array) -> Any:
        """What `after` returns, with the blocks' sums added to it."""
        if (other := self.for_model(model)) is not self:
            return other(model, batch, key)
        result, block_sums = self.run(model, batch, key)
        if block_sums is None:
            return result
        sums = add_layer_sums(to_sums(result, rows_in(batch))[0], block_sums)
        mean, metrics = (means := sums.means())["loss"], {name: means[name] for name in sums.metrics}
        if isinstance(result, Loss):
            return Loss(sums.total, sums.count, metrics)
        return (mean, metrics) if metrics or isinstance(result, tuple) else mean

    def for_model(self, model: Any) -> Any:
        """The loss function that stands for it on such a model."""
        return self

    @property
    def overrides_call(self) -> bool:
        """Whether a subclass has its own `__call__`. Without stages, it then runs like any other loss function."""
        return type(self).__call__ is not Pipeline.__call__

    def remat_of(self, model: Any) -> str:
        remat = self.remat(model) if callable(self.remat) else self.remat
        if remat not in ("auto", *POLICIES):
            raise ConfigError(f"Pipeline's remat should be one of auto, {', '.join(POLICIES)}; got {remat!r}")
        return remat

    def run(self, model: Any, batch: PyTree, key: jax.Array) -> tuple[Any, LossSums | None]:
        """What `after` returns, and the blocks' sums if they return any."""
        adapter, arrays = split(model)
        stack = LayerStack.of(self.layers, adapter, arrays.params)
        outer, stacked = stack.divide(arrays.params)
        bound, unit = BoundParts(self, stack, arrays.state), Unit(batch, batch, key)

        policy = remat_policy(
            self.remat_of(model).replace("auto", "none")
        )  # only an engine knows what there is room for

        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def layer(x: PyTree, inputs: tuple[Arrays, jax.Array]) -> tuple[PyTree, LossSums | None]:
            y, _, sums = bound.block(inputs[0], x, dataclasses.replace(unit, layer=inputs[1]))
            return y, sums

        x, sums = jax.lax.scan(layer, bound.before(outer, unit), (stacked, jnp.arange(stack.layers)))
        return bound.after(outer, x, unit), combine_stacked(sums)
