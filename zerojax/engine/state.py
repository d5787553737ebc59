"""Every array that the engine keeps: its first value, its placement, and its name in a checkpoint."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.checkpoint.arrays import APPLIED, AVERAGE, MODEL_STATE, StateArray, with_unique_names
from zerojax.checkpoint.manifest import STATE, WEIGHTS
from zerojax.engine.precision import first_scale
from zerojax.engine.spec import StepSpec
from zerojax.optim.optimizer import OptimizerState, Slot
from zerojax.params.adapters import ModelArrays
from zerojax.params.trees import Arrays
from zerojax.sharding.placement import Placement, replicated
from zerojax.sharding.zero import zero_placements

# Keeps the loss's keys apart from those of an `nnx.Rngs` with the same seed, which folds in 0, 1, 2, ...
_STREAM = 0x7A65726F


class State(NamedTuple):
    """Parameters have the names under which they are stored, so one entry may be a stack of like layers."""

    params: Arrays  # the master weights, in float32, or in `precision.frozen` if they are frozen
    working: Arrays  # whole copies in the compute dtype, at stages 1 and 2 under mixed precision
    optimizer: OptimizerState
    model: Arrays  # the model's own state: batch statistics, random streams, integer leaves
    key: jax.Array  # the bits of the key that each step's keys are folded from
    step: jax.Array  # the number of steps so far, skipped ones too
    skipped_in_a_row: jax.Array  # overflows do not count while the loss scale can still fall
    loss_scale: Arrays  # empty unless float16 has a dynamic scale
    ema: Arrays  # the moving average of each trained parameter, if `ema.decay` is set


def first_state(spec: StepSpec, arrays: ModelArrays) -> State:
    """Under `jit`: the state before any step, in logical shapes."""
    params = {path: leaf.astype(spec.params[path].dtype) for path, leaf in arrays.params.items()}
    optimizer = spec.optimizer.init({path: params[path] for path in spec.trained})
    return State(
        params=params,
        working=working_copies(spec, params),
        # Without weak types, which the first update would change, compiling the step twice.
        optimizer=jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), optimizer),
        model=arrays.state,
        key=jax.random.key_data(jax.random.fold_in(jax.random.key(jnp.uint32(spec.seed)), _STREAM)),
        step=jnp.zeros((), jnp.int32),
        skipped_in_a_row=jnp.zeros((), jnp.int32),
        loss_scale=first_scale(spec.precision.loss_scale) if spec.scales_loss else {},
        ema={} if spec.ema.decay is None else {path: params[path].copy() for path in spec.trained},
    )


def weights_of(state: State, averaged: bool) -> dict[str, Any]:
    """The master weights, or else their averages. A frozen parameter is its own average."""
    return state.params | state.ema if averaged else state.params


def working_copies(spec: StepSpec, masters: Arrays) -> Arrays:
    return {
        path: spec.params[path].cast(master, spec.compute_dtype)
        for path, master in masters.items()
        if spec.params[path].placements.working
    }


def describe_state(spec: StepSpec, logical: State) -> State:
    """A `StateArray` in place of each array of `logical`, which gives their logical shapes and dtypes."""

    def with_layers(array: StateArray, stack: str | None) -> StateArray:
        """Each layer of a stack has the record that it would have by itself."""
        if stack is None or not (members := spec.params[stack].members):
            return array
        prefix, _, suffix = array.name.rpartition(stack)
        layers = (
            StateArray(array.item, prefix + path + suffix, array.dtype, array.placement.layer(), array.owner and path)
            for path in members
        )
        return dataclasses.replace(array, layers=tuple(layers))

    def of_param(item: str | None, path: str, leaf: Any, placement: Placement | None) -> Any:
        assert placement
        return with_layers(StateArray(item, path, leaf.dtype, placement, owner=path), path)

    def of_optimizer(slot: Slot, leaf: Any) -> StateArray:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):  # keys cannot be padded
            return StateArray(STATE, slot.name, leaf.dtype, replicated(leaf.shape, spec.mesh), slot.owner)
        owner = spec.params.get(slot.owner or "")
        is_like_owner = owner is not None and owner.shape == leaf.shape
        placement = (
            owner.placements.moments
            if owner and is_like_owner
            else zero_placements(leaf.shape, spec.mesh, spec.zero).update
        )
        return with_layers(StateArray(STATE, slot.name, leaf.dtype, placement, slot.owner), slot.owner)

    def of_model(path: str, leaf: Any) -> Any:
        """The model's state is placed like frozen weights, but is never offloaded."""
        placement = zero_placements(leaf.shape, spec.mesh, spec.zero).master.on_device()
        return StateArray(STATE, MODEL_STATE + path, leaf.dtype, placement)

    def of_average(path: str, leaf: Any) -> Any:
        """It has no owner, since it outlasts a change of its parameter's optimizer group."""
        return with_layers(StateArray(STATE, AVERAGE + path, leaf.dtype, spec.params[path].placements.moments), path)

    def everywhere(name: str, leaf: Any) -> Any:
        return StateArray(STATE, name, leaf.dtype, replicated(leaf.shape, spec.mesh))

    leaves, structure = jax.tree.flatten(logical.optimizer.groups)
    records = map(of_optimizer, spec.optimizer.slots(logical.optimizer.groups), leaves)
    groups = jax.tree.unflatten(structure, with_unique_names(records))
    placements = {path: param.placements for path, param in spec.params.items()}
    return State(
        params={path: of_param(WEIGHTS, path, x, placements[path].master) for path, x in logical.params.items()},
        working={path: of_param(None, path, x, placements[path].working) for path, x in logical.working.items()},
        optimizer=OptimizerState(everywhere(APPLIED, logical.optimizer.applied), groups),
        model={path: of_model(path, leaf) for path, leaf in logical.model.items()},
        key=everywhere("key", logical.key),
        step=everywhere("step", logical.step),
        skipped_in_a_row=everywhere("skipped_in_a_row", logical.skipped_in_a_row),
        loss_scale={name: everywhere(f"loss_scale/{name}", leaf) for name, leaf in logical.loss_scale.items()},
        ema={path: of_average(path, leaf) for path, leaf in logical.ema.items()},
    )
