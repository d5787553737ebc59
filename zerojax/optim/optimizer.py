"""Joins the groups into one Optax transformation over the trained parameters, and applies its updates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import OptimizerConfig
from zerojax.optim.elementwise import Commit, scale_elementwise
from zerojax.optim.muon import scale_by_muon
from zerojax.params.spec import BALANCE, ParamSpecs
from zerojax.params.trees import Arrays, PyTree, leaf_paths


class OptimizerState(NamedTuple):
    applied: jax.Array  # the number of updates so far, which is what the schedule counts
    groups: optax.OptState


class Slot(NamedTuple):
    """One array of `OptimizerState.groups`."""

    name: str  # in a checkpoint
    owner: str | None  # the path of the parameter that it belongs to


class Optimizer(NamedTuple):
    """An Optax transformation on clipped gradients by path.

    Attributes:
        params: the parameters that it trains.
        update: also takes the loss as `value`, and a `commit` that chooses between each new array and the old one.
        rate: the learning rate that the next update will use.
        slots: describes each leaf of `OptimizerState.groups`. Nothing else needs to know that tree's structure.
        for_params: makes the same optimizer for other parameters. None if parameters cannot be updated apart.
    """

    params: ParamSpecs
    init: Callable[[Arrays], OptimizerState]
    update: Callable[..., tuple[Arrays, OptimizerState]]
    rate: Callable[[OptimizerState], jax.Array]
    slots: Callable[[optax.OptState], list[Slot]]
    for_params: Callable[[ParamSpecs], "Optimizer"] | None = None


def _keep_new(new: jax.Array, old: jax.Array) -> jax.Array:
    return new


def _routing_bias_updates(params: ParamSpecs, grads: Arrays) -> Arrays:
    """A routing bias's gradient is a positive multiple of each expert's load above the average, over the batch."""
    biases = {path: param.update for path, param in params.items() if param.update.group == BALANCE}
    return {path: jnp.sign(grads[path]) * (-update.lr * update.scales) for path, update in biases.items()}


def from_config(
    config: OptimizerConfig, schedule: optax.Schedule, group_axes: tuple[str, ...], params: ParamSpecs
) -> Optimizer:
    """update = -lr · schedule · lr_scale · (the group's direction + weight_decay · weight).

    `params` are those that are trained, and the devices along `group_axes` share Muon's work.
    """
    labels = {path: param.update.group for path, param in params.items()}

    def direction(group: str) -> optax.GradientTransformation:
        if group == "muon":
            return scale_by_muon(config.muon, params, group_axes)
        return optax.identity() if group == BALANCE else scale_elementwise(group, config, params)

    # A group without members does not exist, so it has no state and does no work.
    groups = optax.partition({group: direction(group) for group in sorted(set(labels.values()))}, labels)

    def init(weights: Arrays) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), groups.init(weights))

    def update(
        grads: Arrays, state: OptimizerState, weights: Arrays, *, commit: Commit = _keep_new, **_: Any
    ) -> tuple[Arrays, OptimizerState]:
        directions, moments = groups.update(grads, state.groups, weights, applied=state.applied, commit=commit)
        factor = schedule(state.applied)
        updates = {path: -factor * (p.update.lr * p.update.scales * directions[path]) for path, p in params.items()}
        updates |= _routing_bias_updates(params, grads)
        return updates, OptimizerState(commit(optax.safe_increment(state.applied), state.applied), moments)

    def rate(state: OptimizerState) -> jax.Array:
        return jnp.float32(config.lr * schedule(state.applied))

    def slots(state: optax.OptState) -> list[Slot]:
        leaves = jax.tree.leaves_with_path(state)  # each group's state ends in {path: {name: moment}}
        return [Slot(f"optimizer/{path.key}/{name.key}", path.key) for (*_, path, name), _ in leaves]

    return Optimizer(params, init, update, rate, slots, functools.partial(from_config, config, schedule, group_axes))


def from_optax(
    transformation: optax.GradientTransformation, as_tree: Callable[[Arrays], PyTree], params: ParamSpecs
) -> Optimizer:
    """The user's own transformation, with `lr_scale` on its updates.

    It sees the parameters in the model's own tree, which `as_tree` builds, so that its masks and
    labels work as they do in the user's own loop. Frozen parameters are masked out of that tree.
    """
    transformation = optax.with_extra_args_support(transformation)

    def init(weights: Arrays) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), transformation.init(as_tree(weights)))

    def update(
        grads: Arrays, state: OptimizerState, weights: Arrays, *, commit: Commit = _keep_new, **extra: Any
    ) -> tuple[Arrays, OptimizerState]:
        updates, inner = transformation.update(as_tree(grads), state.groups, as_tree(weights), **extra)
        paths = jax.tree.leaves(as_tree({path: path for path in grads}))  # type: ignore[misc]
        scaled = {path: params[path].update.scales * u for path, u in zip(paths, jax.tree.leaves(updates), strict=True)}
        scaled |= _routing_bias_updates(params, grads)
        return scaled, jax.tree.map(commit, OptimizerState(optax.safe_increment(state.applied), inner), state)

    def rate(state: OptimizerState) -> jax.Array:
        # A transformation hides its rate, unless `optax.inject_hyperparams` put it in the state.
        found = optax.tree.get_all_with_path(state.groups, "learning_rate")
        rates = [value for _, value in found if isinstance(value, jax.Array) and value.shape == ()]
        return jnp.float32(rates[0] if rates else jnp.nan)

    def slots(state: optax.OptState) -> list[Slot]:
        return [Slot(f"transformation/{path}", _owner(path, params)) for path in leaf_paths(state)]

    return Optimizer(params, init, update, rate, slots)


def _owner(state_path: str, params: ParamSpecs) -> str | None:
    """Optax keeps state in copies of the parameters' tree, so a state's path ends near its parameter's path."""
    keys = state_path.split("/")
    endings = ("/".join(keys[start:stop]) for stop in (len(keys), len(keys) - 1) for start in range(stop))
    return next((ending for ending in endings if ending in params), None)


def update_all(
    optimizer: Optimizer,
    masters: Arrays,
    state: OptimizerState,
    grads: Arrays,
    rescale: Callable[[jax.Array], jax.Array],
    applied: jax.Array,
    loss: jax.Array,
) -> tuple[Arrays, OptimizerState]:
    """The trained master weights and the optimizer's state after a step, which are the old ones unless `applied`.

    Args:
        grads: sums over the batch.
        rescale: takes such a sum, or a piece of one, to the clipped gradient of the mean loss.
    """

    def commit(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(applied, new, old).astype(old.dtype)

    params = optimizer.params
    old = {path: p.placements.update.constrain(p.placements.master.fetch(masters[path])) for path, p in params.items()}
    updates, state = optimizer.update(jax.tree.map(rescale, grads), state, old, commit=commit, value=loss)
    new = {path: params[path].update.where_trained(weight + updates[path], weight) for path, weight in old.items()}
    return jax.tree.map(commit, new, old), state
