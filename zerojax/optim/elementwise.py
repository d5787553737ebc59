"""The groups other than Muon's, whose rules take each leaf alone.

Adam's step count is the run's clock less the leaf's `since`. So a leaf, or a layer of a stack, that is unfrozen
later has its own bias correction, and the state needs no array for it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import OptimizerConfig
from zerojax.optim.treatment import Treatment
from zerojax.trees import Arrays

Commit = Callable[[jax.Array, jax.Array], jax.Array]
"""`(new, old)` to the one that is kept."""

Rule = Callable[[OptimizerConfig, jax.Array, Arrays, jax.Array, Commit], tuple[jax.Array, Arrays]]
"""`(config, gradient, moments, count, commit)` to the direction and the moments to keep."""


def scale_each_leaf(
    group: str, config: OptimizerConfig, treatments: Mapping[str, Treatment]
) -> optax.GradientTransformationExtraArgs:
    """The direction of `adamw`, `lamb`, `lion` or `sgd`, with its decay. The state is `{path: {name: array}}`."""
    rule, slots = _RULES[group]
    slots = () if group == "sgd" and not config.momentum else slots

    def init(params: Arrays) -> dict[str, Arrays]:
        return {path: {slot: jnp.zeros_like(params[path], jnp.float32) for slot in slots} for path in treatments}

    def one(t: Treatment, grad: jax.Array, moments: Arrays, weight: jax.Array, count: jax.Array, commit: Commit) -> Any:
        grad = t.decayed(grad, weight) if config.coupled_decay else grad
        direction, moments = rule(config, grad, moments, count, lambda new, old: commit(t.where_trained(new, old), old))
        direction = direction if config.coupled_decay else t.decayed(direction, weight)
        if group == "lamb":
            direction *= _trust_ratio(weight, direction, t, config.trust_ratio)
        if rule is _adam and config.bias_correction == "step":
            direction *= jnp.sqrt(1 - config.betas[1] ** count) / (1 - config.betas[0] ** count)
        return direction, moments

    def update(
        grads: Arrays, state: dict[str, Arrays], params: Arrays, *, clock: jax.Array, commit: Commit
    ) -> tuple[Arrays, dict[str, Arrays]]:
        directions, after = dict(grads), {}
        for path, t in treatments.items():
            directions[path], after[path] = one(t, grads[path], state[path], params[path], t.count(clock), commit)
        return directions, after

    return optax.GradientTransformationExtraArgs(init, update)


def _adam(
    config: OptimizerConfig, grad: jax.Array, moments: Arrays, count: jax.Array, commit: Commit
) -> tuple[jax.Array, Arrays]:
    """The direction reads the moments that are kept. Were it to read the old ones, XLA would copy them first."""
    b1, b2 = config.betas
    mu = commit(optax.tree.update_moment(grad, moments["mu"], b1, 1), moments["mu"])
    nu = commit(optax.tree.update_moment(grad, moments["nu"], b2, 2), moments["nu"])
    first, second = (1 / (1 - beta**count) if config.bias_correction == "moments" else 1 for beta in config.betas)
    return first * mu / (jnp.sqrt(second * nu) + config.eps), {"mu": mu, "nu": nu}


def _lion(
    config: OptimizerConfig, grad: jax.Array, moments: Arrays, count: jax.Array, commit: Commit
) -> tuple[jax.Array, Arrays]:
    ahead, mu = (optax.tree.update_moment(grad, moments["mu"], beta, 1) for beta in config.betas)
    return jnp.sign(ahead), {"mu": commit(mu, moments["mu"])}


def _sgd(
    config: OptimizerConfig, grad: jax.Array, moments: Arrays, count: jax.Array, commit: Commit
) -> tuple[jax.Array, Arrays]:
    if not moments:
        return grad, {}
    trace = commit(grad + config.momentum * moments["trace"], moments["trace"])
    return grad + config.momentum * trace if config.nesterov else trace, {"trace": trace}


_RULES: dict[str, tuple[Rule, tuple[str, ...]]] = {
    "adamw": (_adam, ("mu", "nu")),
    "lamb": (_adam, ("mu", "nu")),
    "lion": (_lion, ("mu",)),
    "sgd": (_sgd, ("trace",)),
}


def _trust_ratio(
    weight: jax.Array, direction: jax.Array, treatment: Treatment, bounds: tuple[float, float] | None
) -> jax.Array:
    within_layer = tuple(range(1 if treatment.scales.ndim else 0, weight.ndim))
    size, step = (jnp.sqrt(jnp.sum(x * x, within_layer, jnp.float32, keepdims=True)) for x in (weight, direction))
    return jnp.where((size > 0) & (step > 0), jnp.clip(size / step, *bounds or (0, None)), 1.0)
