"""Joins the groups into one Optax transformation over the trainable leaves, by path."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import OptimizerConfig
from zerojax.optim.elementwise import Commit, scale_each_leaf
from zerojax.optim.muon import scale_by_muon
from zerojax.optim.treatment import Treatment
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays, PyTree


class OptimizerState(NamedTuple):
    applied: jax.Array  # updates so far: the schedule's clock
    groups: optax.OptState


class Optimizer(NamedTuple):
    """An Optax transformation on clipped gradients by path, and the rate that its next update will use.

    `update` takes the loss as `value`, and a `commit` that chooses between each new array of its state and the old.
    """

    init: Callable[[Arrays], OptimizerState]
    update: Callable[..., tuple[Arrays, OptimizerState]]
    rate: Callable[[OptimizerState], jax.Array]
    for_leaves: Callable[[Mapping[str, Treatment], Mapping[str, Placement]], "Optimizer"] | None = None
    """The same rules for other leaves. None if leaves cannot be updated apart."""


def _always(new: jax.Array, old: jax.Array) -> jax.Array:
    return new


def from_config(
    config: OptimizerConfig,
    schedule: optax.Schedule,
    group_axes: tuple[str, ...],
    treatments: Mapping[str, Treatment],
    placements: Mapping[str, Placement] | None,
) -> Optimizer:
    """update = -lr · schedule · lr_scale · (the group's direction + weight_decay · weight).

    `placements` say where the gradients lie, and devices along `group_axes` share Muon's work.
    """
    trained = {path: treatment for path, treatment in treatments.items() if treatment.trainable}
    labels = {path: treatment.group for path, treatment in trained.items()}

    def direction(group: str) -> optax.GradientTransformation:
        members = {path: treatment for path, treatment in trained.items() if treatment.group == group}
        if group == "muon":
            return scale_by_muon(config.muon, members, placements, group_axes)
        return scale_each_leaf(group, config, members)

    # Only groups that have members exist.
    groups = optax.partition({group: direction(group) for group in sorted(set(labels.values()))}, labels)

    def init(params: Arrays) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), groups.init(params))

    def update(
        grads: Arrays, state: OptimizerState, params: Arrays, *, commit: Commit = _always, **_: Any
    ) -> tuple[Arrays, OptimizerState]:
        clock = optax.safe_increment(state.applied)
        directions, groups_state = groups.update(grads, state.groups, params, clock=clock, commit=commit)
        factor = schedule(state.applied)
        updates = {path: -factor * (t.lr * t.scales * directions[path]) for path, t in trained.items()}
        return updates, OptimizerState(commit(clock, state.applied), groups_state)

    def rate(state: OptimizerState) -> jax.Array:
        return jnp.float32(config.lr * schedule(state.applied))

    return Optimizer(init, update, rate, functools.partial(from_config, config, schedule, group_axes))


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

    def update(
        grads: Arrays, state: OptimizerState, params: Arrays, *, commit: Commit = _always, **extra: Any
    ) -> tuple[Arrays, OptimizerState]:
        updates, inner = transformation.update(as_tree(grads), state.groups, as_tree(params), **extra)
        paths = jax.tree.leaves(as_tree({path: path for path in grads}))  # type: ignore[misc]
        scaled = {p: treatments[p].scales * u for p, u in zip(paths, jax.tree.leaves(updates), strict=True)}
        return scaled, jax.tree.map(commit, OptimizerState(optax.safe_increment(state.applied), inner), state)

    def rate(state: OptimizerState) -> jax.Array:
        # A transformation hides its rate, unless `optax.inject_hyperparams` put it in the state.
        found = optax.tree.get_all_with_path(state.groups, "learning_rate")
        rates = [value for _, value in found if isinstance(value, jax.Array) and value.shape == ()]
        return jnp.float32(rates[0] if rates else jnp.nan)

    return Optimizer(init, update, rate)
