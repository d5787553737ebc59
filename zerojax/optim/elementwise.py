"""The groups other than Muon's: Optax's rules, run on each leaf with a state of its own.

Optax keeps one step count for a whole group. A count for each leaf, and for each layer of a stack,
lets a part that is unfrozen later start its own bias correction.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from zerojax.config.schema import OptimizerConfig
from zerojax.optim.groups import Treatment
from zerojax.trees import Arrays


def scale_each_leaf(
    group: str, config: OptimizerConfig, treatments: Mapping[str, Treatment]
) -> optax.GradientTransformation:
    """The direction of `adamw`, `lamb`, `lion` or `sgd`. The state is `{path: {name: array}}`."""
    b1, b2 = config.betas
    if group == "sgd":
        rule = optax.trace(config.momentum) if config.momentum else optax.identity()
    else:
        rule = optax.scale_by_lion(b1, b2) if group == "lion" else optax.scale_by_adam(b1, b2, config.eps)

    def init(params: Arrays) -> dict[str, Arrays]:
        state = {path: rule.init(params[path].astype(jnp.float32))._asdict() for path in treatments}
        for path, slots in state.items():
            if "count" in slots:
                slots["count"] = jnp.zeros(treatments[path].scales.shape[:1], jnp.int32)
        return state

    def update(grads: Arrays, state: dict[str, Arrays], params: Any = None) -> tuple[Arrays, dict[str, Arrays]]:
        state_type = type(rule.init(jnp.zeros(())))
        directions, new_state = dict(grads), {}
        for path, treatment in treatments.items():
            slots = dict(state[path])
            if "count" in slots:
                count = slots["count"]
                slots["count"] = count.reshape(-1, *[1] * (len(treatment.shape) - 1)) if count.ndim else count
            directions[path], stepped = rule.update(grads[path].astype(jnp.float32), state_type(**slots))
            new_state[path] = {
                name: treatment.where_trained(new, slots[name]).reshape(state[path][name].shape)
                for name, new in stepped._asdict().items()
            }
        return directions, new_state

    return optax.GradientTransformation(init, update)
