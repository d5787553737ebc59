"""AdamW, Lamb, Lion and SGD, from Optax's own transformations applied to one parameter at a time.

Adam's step count is the run's count of applied updates less the parameter's `since`. So a parameter, or a layer of a
stack, that is unfrozen later has its own bias correction, and the state needs no array for it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from zerojax.config.schema import OptimizerConfig
from zerojax.params.spec import ParamSpecs, UpdateSpec
from zerojax.params.trees import Arrays

Commit = Callable[[jax.Array, jax.Array], jax.Array]
"""From `(new, old)` to the one that is kept: the old one if the step is skipped."""

_ENDLESS_COUNT = 2**31 - 1  # after which Adam's bias correction is exactly 1


def scale_elementwise(group: str, config: OptimizerConfig, params: ParamSpecs) -> optax.GradientTransformationExtraArgs:
    """The direction of `adamw`, `lamb`, `lion` or `sgd`, with its weight decay, for the parameters it is given.

    The state is `{path: {name: moment}}`, with Optax's names for the moments.
    """
    inner = _optax_transformation(group, config)
    is_adam = group in ("adamw", "lamb")

    def moments_of(state: optax.OptState) -> Arrays:
        return {name: moment for name, moment in state._asdict().items() if name != "count"}

    def init(weights: Arrays) -> dict[str, Arrays]:
        return jax.tree.map(lambda weight: moments_of(inner.init(weight.astype(jnp.float32))), weights)

    def update_param(
        spec: UpdateSpec, grad: jax.Array, moments: Arrays, weight: jax.Array, applied: jax.Array, commit: Commit
    ) -> tuple[jax.Array, Arrays]:
        count, state = spec.count(applied), inner.init(grad)._replace(**moments)
        if is_adam:
            state = state._replace(count=count if config.bias_correction == "moments" else jnp.int32(_ENDLESS_COUNT))
        direction, state = inner.update(spec.decayed(grad, weight) if config.coupled_decay else grad, state)
        if not config.coupled_decay:
            direction = spec.decayed(direction, weight)
        if group == "lamb":
            direction *= _trust_ratio(weight, direction, spec, config.trust_ratio)
        if is_adam and config.bias_correction == "step":
            direction *= jnp.sqrt(1 - config.betas[1] ** (count + 1)) / (1 - config.betas[0] ** (count + 1))
        return direction, jax.tree.map(
            lambda new, old: commit(spec.where_trained(new, old), old), moments_of(state), moments
        )

    def update(
        grads: Arrays, state: dict[str, Arrays], weights: Arrays, *, applied: jax.Array, commit: Commit
    ) -> tuple[Arrays, dict[str, Arrays]]:
        results = {
            path: update_param(params[path].update, grad, state[path], weights[path], applied, commit)
            for path, grad in unmasked(grads).items()
        }
        directions, moments = ({path: result[part] for path, result in results.items()} for part in range(2))
        return grads | directions, state | moments  # type: ignore[return-value]

    return optax.GradientTransformationExtraArgs(init, update)


def unmasked(arrays: Arrays) -> Arrays:
    """The arrays that `optax.partition` has routed to the calling group."""
    return {path: array for path, array in arrays.items() if not isinstance(array, optax.MaskedNode)}


def _optax_transformation(group: str, config: OptimizerConfig) -> optax.GradientTransformation:
    if group == "lion":
        return optax.scale_by_lion(*config.betas)
    if group == "sgd":
        return optax.trace(config.momentum, config.nesterov) if config.momentum else optax.identity()
    return optax.scale_by_adam(*config.betas, config.eps)


def _trust_ratio(
    weight: jax.Array, direction: jax.Array, spec: UpdateSpec, bounds: tuple[float, float] | None
) -> jax.Array:
    within_layer = tuple(range(np.ndim(spec.lr_scale), weight.ndim))
    size, step = (jnp.sqrt(jnp.sum(x * x, within_layer, jnp.float32, keepdims=True)) for x in (weight, direction))
    return jnp.where((size > 0) & (step > 0), jnp.clip(size / step, *bounds or (0, None)), 1.0)
