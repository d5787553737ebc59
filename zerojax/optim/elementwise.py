"""The groups other than Muon's: Optax's rules, run on each leaf with a state of its own.

Optax keeps one step count for a whole group. A count for each leaf, and for each layer of a stack,
lets a part that is unfrozen later start its own bias correction.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import OptimizerConfig
from zerojax.optim.groups import Treatment
from zerojax.trees import Arrays


def scale_each_leaf(
    group: str, config: OptimizerConfig, treatments: Mapping[str, Treatment]
) -> optax.GradientTransformation:
    """The direction of `adamw`, `lamb`, `lion` or `sgd`, with its decay. The state is `{path: {name: array}}`."""
    rule = _rule(group, config)

    def init(params: Arrays) -> dict[str, Arrays]:
        state = {path: rule.init(params[path].astype(jnp.float32))._asdict() for path in treatments}
        for path, slots in state.items():
            if "count" in slots:
                slots["count"] = jnp.zeros(treatments[path].scales.shape[:1], jnp.int32)
        return state

    def update(grads: Arrays, state: dict[str, Arrays], params: Arrays) -> tuple[Arrays, dict[str, Arrays]]:
        state_type = type(rule.init(jnp.zeros(())))
        directions, new_state = dict(grads), {}
        for path, treatment in treatments.items():
            slots, grad = dict(state[path]), grads[path].astype(jnp.float32)
            if "count" in slots:
                count = slots["count"]
                slots["count"] = count.reshape(-1, *[1] * (len(treatment.shape) - 1)) if count.ndim else count
            if config.coupled_decay:
                direction, stepped = rule.update(treatment.decayed(grad, params[path]), state_type(**slots))
            else:
                direction, stepped = rule.update(grad, state_type(**slots))
                direction = treatment.decayed(direction, params[path])
            if group == "lamb":
                direction *= _trust_ratio(params[path], direction, treatment, config.trust_ratio)
            if group in ("adamw", "lamb") and config.bias_correction == "step":
                b1, b2 = config.betas
                direction *= jnp.sqrt(1 - b2**stepped.count) / (1 - b1**stepped.count)
            directions[path] = direction
            new_state[path] = {
                name: treatment.where_trained(new, slots[name]).reshape(state[path][name].shape)
                for name, new in stepped._asdict().items()
            }
        return directions, new_state

    return optax.GradientTransformation(init, update)


def _rule(group: str, config: OptimizerConfig) -> optax.GradientTransformation:
    if group == "sgd":
        return optax.trace(config.momentum, config.nesterov) if config.momentum else optax.identity()
    if group == "lion":
        return optax.scale_by_lion(*config.betas)
    adam = optax.scale_by_adam(*config.betas, config.eps)

    def uncorrected(grad: jax.Array, state: optax.OptState) -> tuple[jax.Array, optax.OptState]:
        _, state = adam.update(grad, state)
        return state.mu / (jnp.sqrt(state.nu) + config.eps), state

    return adam if config.bias_correction == "moments" else optax.GradientTransformation(adam.init, uncorrected)


def _trust_ratio(
    weight: jax.Array, direction: jax.Array, treatment: Treatment, bounds: tuple[float, float] | None
) -> jax.Array:
    within_layer = tuple(range(1 if treatment.scales.ndim else 0, weight.ndim))
    size, step = (jnp.sqrt(jnp.sum(x * x, within_layer, jnp.float32, keepdims=True)) for x in (weight, direction))
    return jnp.where((size > 0) & (step > 0), jnp.clip(size / step, *bounds or (0, None)), 1.0)
