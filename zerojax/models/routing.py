"""A router's choices, and the losses and metrics that are made of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.errors import ConfigError
from zerojax.metrics import Sum
from zerojax.pipeline.parts import BlockSums

# A routing bias's gradient carries counts of tokens. This factor keeps them exact, and out of the gradient's norm.
_COUNTS_AS_GRADIENT = 2.0**-40


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What a `MixtureOfExperts` did with some rows. Each attribute is a sum over a row's tokens, weighted by the mask.

    Attributes:
        tokens: [rows], the mask's weights.
        assignments: [rows, experts], how often each expert was chosen, divided by the number of active experts.
        probabilities: [rows, experts], the router's probabilities.
        squared_log_sums: [rows], the squared log-sum-exp of the router's logits.
        counts: [rows, experts], how many tokens chose each expert, of those whose weight is not zero.
    """

    tokens: jax.Array
    assignments: jax.Array
    probabilities: jax.Array
    squared_log_sums: jax.Array
    counts: jax.Array

    @property
    def load(self) -> jax.Array:
        """How many tokens each expert got. As a metric, wrap it in `Sum`."""
        return self.counts.sum(-2)

    @property
    def balance_total(self) -> jax.Array:
        """The sum over the tokens of their row's balance loss, E·Σ f·P, which is 1 if the row is spread evenly."""
        return self._balance(None, None)

    @property
    def z_total(self) -> jax.Array:
        """The sum over the tokens of the z-loss."""
        return self.squared_log_sums.sum()

    @property
    def kept(self) -> jax.Array:
        """What a `Pipeline`'s block keeps of a sequence chunk, so that the balance loss is still that of whole rows."""
        return jnp.stack([self.assignments, self.probabilities], 1)

    def block_sums(
        self,
        layer: Any,
        layers: int,
        *,
        balance_loss: float = 0.01,
        z_loss: float = 0.0,
        earlier: jax.Array | None = None,
        row_tokens: jax.Array | int | None = None,
    ) -> BlockSums:
        """For a `Pipeline` whose loss counts tokens: the weighted losses, and metrics of them and of the load.

        Args:
            layer: `unit.layer`, of so many `layers`.
            earlier: with sequence chunks, the part of `unit.past` that holds `kept`.
            row_tokens: with `earlier`, the length of a whole row, or the sum of each whole row's mask.
        """
        if earlier is not None and row_tokens is None:
            raise ConfigError("with earlier chunks, block_sums needs row_tokens, such as unit.whole['mask'].sum(1)")
        balance, z = self._balance(earlier, row_tokens), self.z_total
        load = Sum(jnp.where(jnp.arange(layers)[:, None] == layer, self.load, 0))
        metrics = {"balance_loss": balance / layers, "z_loss": z / layers, "expert_load": load}
        return BlockSums(balance_loss * balance + z_loss * z, metrics)

    def _balance(self, earlier: jax.Array | None, row_tokens: Any) -> jax.Array:
        """A chunk adds the products of its own sums with each other and with the `earlier` chunks' sums."""
        products = self.assignments * self.probabilities
        if earlier is not None:
            products += (earlier.sum(0)[:, ::-1] * self.kept).sum(1)
        tokens = self.tokens if row_tokens is None else row_tokens
        return products.shape[-1] * jnp.sum(products.sum(-1) / jnp.where(tokens > 0, tokens, 1))


def route(
    x: jax.Array, router: jax.Array, bias: jax.Array | None, mask: jax.Array, active: int, renormalize: bool
) -> tuple[jax.Array, jax.Array, Routing]:
    """For `x` [rows, length, width], each token's experts and their factors, both [rows, length, active]."""
    logits = jnp.dot(x.astype(jnp.float32), router.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    probabilities = jax.nn.softmax(logits)
    scores = logits if bias is None else probabilities + bias
    choices = jax.lax.top_k(jax.lax.stop_gradient(scores), active)[1]
    is_choice = choices[..., None] == jnp.arange(router.shape[1])
    # Taken from the logits, the factors stay finite if the bias picks experts whose probabilities have underflowed.
    # With a sum in place of the maximum, XLA for GPUs makes a gather of this, and then aborts on it.
    chosen = jnp.where(is_choice, (logits if renormalize else probabilities)[..., None, :], -jnp.inf).max(-1)
    is_chosen, weights = is_choice.any(-2), mask[..., None]
    routing = Routing(
        tokens=mask.sum(1),
        assignments=(weights * is_chosen).sum(1) / active,
        probabilities=(weights * probabilities).sum(1),
        squared_log_sums=(mask * jax.nn.logsumexp(logits, -1) ** 2).sum(1),
        counts=(is_chosen & (weights != 0)).sum(1, dtype=jnp.float32),
    )
    return choices, jax.nn.softmax(chosen) if renormalize else chosen, routing


@jax.custom_vjp
def with_load_as_gradient(y: jax.Array, bias: jax.Array, load: jax.Array) -> jax.Array:
    """`y`, whose backward pass gives `bias` each expert's load above the average as its gradient.

    The load is then added up over microbatches, chunks and devices as all gradients are, and the optimizer takes its
    sign once a step.
    """
    return y


def _backward(load: jax.Array, d_y: jax.Array) -> tuple[jax.Array | None, ...]:
    whole, rest = jnp.divmod(load.astype(jnp.int32).sum(), len(load))  # the total may be too large for a float32
    return d_y, ((load - whole) * len(load) - rest) * _COUNTS_AS_GRADIENT, None


with_load_as_gradient.defvjp(lambda y, bias, load: (y, load), _backward)
