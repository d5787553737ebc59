"""Joins the groups into one Optax transformation over the trainable leaves, by path."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import Config, OptimizerConfig
from zerojax.optim.elementwise import scale_each_leaf
from zerojax.optim.groups import Treatment
from zerojax.optim.muon import scale_by_muon
from zerojax.optim.schedules import make_schedule
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays, PyTree


class OptimizerState(NamedTuple):
    applied: jax.Array  # updates so far: the schedule's clock
    groups: optax.OptState


class Optimizer(NamedTuple):
    """An Optax transformation on clipped gradients by path, and the rate that its next update will use."""

    init: Callable[[Arrays], OptimizerState]
    update: Callable[..., tuple[Arrays, OptimizerState]]
    rate: Callable[[OptimizerState], jax.Array]


def from_config(
    config: Config,
    treatments: Mapping[str, Treatment],
    placements: Mapping[str, Placement] | None,
    group_axes: tuple[str, ...],
) -> Optimizer:
    """update = -lr · schedule · lr_scale · (the group's direction + weight_decay · weight).

    `placements` say where the gradients lie, and devices along `group_axes` share Muon's work.
    """
    schedule = _schedule(config)
    trained = {path: treatment for path, treatment in treatments.items() if treatment.trainable}
    labels = {path: treatment.group for path, treatment in trained.items()}

    def direction(group: str, settings: OptimizerConfig) -> optax.GradientTransformation:
        members = {path: treatment for path, treatment in trained.items() if treatment.group == group}
        if group == "muon":
            return scale_by_muon(settings.muon, members, placements, group_axes)
        return scale_each_leaf(group, settings, members)

    # Only groups that have members exist.
    groups = optax.partition(
        {group: direction(group, config.optimizer) for group in sorted(set(labels.values()))}, labels
    )

    def init(params: Arrays) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), groups.init(params))

    def update(grads: Arrays, state: OptimizerState, params: Arrays, **_: Any) -> tuple[Arrays, OptimizerState]:
        directions, groups_state = groups.update(grads, state.groups)
        factor = schedule(state.applied)
        updates = {path: -factor * _full_step(trained[path], directions[path], params[path]) for path in trained}
        return updates, OptimizerState(optax.safe_increment(state.applied), groups_state)

    return Optimizer(init, update, lambda state: jnp.float32(config.optimizer.lr * schedule(state.applied)))


def from_optax(
    transformation: optax.GradientTransformation,
    treatments: Mapping[str, Treatment],
    as_tree: Callable[[Arrays], PyTree],
) -> Optimizer:
    """The user's own transformation, with `lr_scale` on its updates.

    It sees the parameters in the model's own tree, which `as_tree` builds, so that its masks and
    labels work as they do in the user's own loop. Frozen leaves are masked out of that tree.
    """
    transformation = optax.with_extra_args_support(transformation)

    def init(params: Arrays) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), transformation.init(as_tree(params)))

    def update(grads: Arrays, state: OptimizerState, params: Arrays, **extra: Any) -> tuple[Arrays, OptimizerState]:
        updates, inner = transformation.update(as_tree(grads), state.groups, as_tree(params), **extra)
        paths = jax.tree.leaves(as_tree({path: path for path in grads}))  # type: ignore[misc]
        scaled = {p: treatments[p].scales * u for p, u in zip(paths, jax.tree.leaves(updates), strict=True)}
        return scaled, OptimizerState(optax.safe_increment(state.applied), inner)

    def rate(state: OptimizerState) -> jax.Array:
        # A transformation hides its rate, unless `optax.inject_hyperparams` put it in the state.
        found = optax.tree.get_all_with_path(state.groups, "learning_rate")
        rates = [value for _, value in found if isinstance(value, jax.Array) and value.shape == ()]
        return jnp.float32(rates[0] if rates else jnp.nan)

    return Optimizer(init, update, rate)


def _full_step(treatment: Treatment, direction: jax.Array, weight: jax.Array) -> jax.Array:
    if treatment.weight_decay:
        direction = direction + treatment.weight_decay * weight
    if treatment.group == "lamb":
        within_layer = tuple(range(1 if treatment.scales.ndim else 0, weight.ndim))
        size, step = (jnp.sqrt(jnp.sum(x * x, within_layer, jnp.float32, keepdims=True)) for x in (weight, direction))
        direction = direction * jnp.where((size > 0) & (step > 0), size / step, 1.0)
    return treatment.lr * treatment.scales * direction


def _schedule(config: Config) -> optax.Schedule:
    if config.schedule.name != "constant" and not (
        config.schedule.total_steps or "steps" in config.run.model_fields_set
    ):
        warnings.warn(
            f"the {config.schedule.name} schedule will end after {config.run.steps} steps, the default of "
            "run.steps; set schedule.total_steps to the length of your run",
            stacklevel=4,
        )
    return make_schedule(config.schedule, config.run.steps)
