"""The losses and metrics that are made of a router's choices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.errors import ConfigError
from zerojax.kernels.experts import RowSums
from zerojax.metrics import Sum
from zerojax.pipeline.parts import BlockSums, Unit

# A routing bias's gradient carries counts of tokens. This factor keeps them exact, and out of the gradient's norm.
_COUNTS_AS_GRADIENT = 2.0**-40


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What a `MixtureOfExperts` did with some rows.

    Attributes:
        load: how many tokens each expert got. As a metric, wrap it in `Sum`.
        kept: what a `Pipeline`'s block keeps of a sequence chunk, so that the balance loss is still that of whole rows.
    """

    load: jax.Array
    kept: jax.Array
    _balance: jax.Array | None
    _z: jax.Array

    @classmethod
    def of(cls, sums: RowSums, *, has_length: bool) -> "Routing":
        """The rows are added up at once, so that between pipeline stages only the totals have to travel."""
        kept = jnp.stack([sums.assignments, sums.probabilities], 1)
        balance = _balance_total(kept, 0, sums.tokens) if has_length else None
        return cls(sums.counts.sum(0), kept, balance, sums.squared_log_sums.sum())

    @property
    def balance_total(self) -> jax.Array:
        """The sum over the tokens of their row's balance loss, E·Σ f·P, which is 1 if the row is spread evenly."""
        if self._balance is None:
            raise ConfigError(
                "the balance loss is taken within each row, and a row of x [rows, width] is a single token; use "
                "routing_bias=True in its place, or pass x as [rows / n, n, width] and set batch.group to n"
            )
        return self._balance.sum()

    @property
    def z_total(self) -> jax.Array:
        """The sum over the tokens of the z-loss."""
        return self._z.sum()

    def block_sums(
        self,
        unit: Unit,
        layers: int,
        *,
        balance_loss: float = 0.01,
        z_loss: float = 0.0,
        earlier: jax.Array | None = None,
        row_tokens: jax.Array | int | None = None,
    ) -> BlockSums:
        """For a `Pipeline` whose loss counts tokens: the weighted losses, and metrics of them and of the load.

        Args:
            unit: the block's, in a stack of so many `layers`.
            earlier: with sequence chunks, the part of `unit.past` that holds `kept`.
            row_tokens: with `earlier`, the length of a whole row, or the sum of each whole row's mask.
        """
        load = Sum(jnp.where(jnp.arange(layers)[:, None] == unit.layer, self.load, 0))
        metrics = {"z_loss": self.z_total / layers, "expert_load": load}
        if self._balance is None and not balance_loss:
            return BlockSums(z_loss * self.z_total, metrics)
        if unit.past is None:
            balance = self.balance_total
        elif earlier is not None and row_tokens is not None:
            balance = _balance_total(self.kept, earlier.sum(0), row_tokens)
        else:
            raise ConfigError(
                "with sequence chunks, block_sums needs earlier, the part of unit.past that holds routing.kept, and "
                "row_tokens, such as unit.whole['mask'].sum(1)"
            )
        return BlockSums(balance_loss * balance + z_loss * self.z_total, {"balance_loss": balance / layers, **metrics})


def _balance_total(kept: jax.Array, earlier: Any, row_tokens: Any) -> jax.Array:
    """A chunk adds the products of its own sums with each other and with the `earlier` chunks' sums."""
    products = (kept[:, ::-1] * (kept / 2 + earlier)).sum((1, 2))
    return kept.shape[-1] * jnp.sum(products / jnp.where(row_tokens > 0, row_tokens, 1))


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
