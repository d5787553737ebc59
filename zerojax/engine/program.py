"""The engine's jitted functions, which take and return the state as it is stored."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zerojax.compiler import compiler_options, tracing_for
from zerojax.engine.adapters import ModelArrays
from zerojax.engine.loss import LossFn
from zerojax.engine.state import Blueprint, State
from zerojax.engine.step import Health, evaluation_step, train_step
from zerojax.kernels.norm_backends import choose_kernel
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.stored import make_stored, pack, shardings, unpack, unpack_resident
from zerojax.trees import PyTree

T = TypeVar("T")


class Program:
    """Holds no arrays.

    Attributes:
        placements: a `Placement` for each array of the state.
        abstract_state: a `jax.ShapeDtypeStruct` for each, as it is stored.
    """

    def __init__(self, plan: Blueprint, logical: State, loss_fn: LossFn, eval_fn: LossFn) -> None:
        """`logical` has the state's logical shapes and dtypes."""
        placements = plan.placements(logical)
        model_placements = ModelArrays(placements.params, placements.model)
        norm_kernel = choose_kernel(plan.config.optimizer.norm_backend, plan.mesh)
        options = compiler_options(plan.config.compiler, platform_of(plan.mesh))
        everywhere = NamedSharding(plan.mesh, PartitionSpec())

        def first_state(arrays: ModelArrays) -> State:
            return pack(placements, plan.first_state(unpack(model_placements, arrays)))

        def opened(stored: State) -> State:
            state = unpack_resident(placements, stored)
            if plan.optimizer.for_leaves:
                return state
            return state._replace(optimizer=unpack(placements.optimizer, stored.optimizer))  # it cannot be streamed

        def step(state: State, batch: PyTree) -> tuple[State, dict[str, Any], Health]:
            with tracing_for(options):
                state, metrics, health = train_step(plan, loss_fn, norm_kernel, opened(state), batch)
            return pack(placements, state), metrics, health

        def evaluate(state: State, batch: PyTree) -> dict[str, Any]:
            with tracing_for(options):
                return evaluation_step(plan, eval_fn, opened(state), batch)

        self._arguments = logical, loss_fn, eval_fn
        self._first_state = first_state
        self.plan = plan
        self.placements = placements
        self.model_placements = model_placements
        self.abstract_state: State = jax.tree.map(
            lambda leaf, place: jax.ShapeDtypeStruct(place.stored_shape, leaf.dtype, sharding=place.stored_sharding),
            logical,
            placements,
        )
        jit = functools.partial(jax.jit, compiler_options=options or None)
        self.step = jit(step, out_shardings=(shardings(placements), everywhere, everywhere), donate_argnums=0)
        self.evaluate = jit(evaluate, out_shardings=everywhere)

    def following(self, plan: Blueprint) -> "Program":
        """The program for the same state and losses under another `plan`."""
        return Program(plan, *self._arguments)

    def first_state(self, model: ModelArrays) -> State:
        """The state before any step, around the stored arrays of `model`."""
        rest = self.first_arrays(model, lambda state: state._replace(params={}, model={}))
        return rest._replace(params=dict(sorted(model.params.items())), model=model.state)

    def first_arrays(self, model: ModelArrays, pick: Callable[[State], T]) -> T:
        """What `pick` takes of the state that `model` would start with, without making the rest."""
        return make_stored(lambda model: pick(self._first_state(model)), pick(self.placements), model)
