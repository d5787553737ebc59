"""Keeps the stacks of layers in the order in which the pipeline's stages run them, from one step to the next.

Only the training step knows of that order. Whatever else reads the state first has it put back in the model's order.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from zerojax.checkpoint.arrays import AVERAGE, StateArray
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State
from zerojax.params.spec import ParamSpec, as_tuples
from zerojax.pipeline.assignment import LayerAssignment, Residence
from zerojax.runtime.interrupts import uninterrupted
from zerojax.sharding.axes import PIPELINE
from zerojax.sharding.placement import Placement


def resident_spec(spec: StepSpec, residence: Residence | None) -> StepSpec:
    """The step as its update sees it. Padding has no gradient, and what the update makes of it is never read."""
    if not residence:
        return spec
    layer_at = residence.layer_at

    def reordered(values: Any) -> Any:
        return as_tuples(np.insert(values, len(values), 0, axis=0)[layer_at]) if isinstance(values, tuple) else values

    def resident(param: ParamSpec) -> ParamSpec:
        shape, old = (len(layer_at), *param.shape[1:]), param.update
        update = dataclasses.replace(old, shape=shape, lr_scale=reordered(old.lr_scale), since=reordered(old.since))
        placements = param.placements.map(lambda each: each.rows(len(layer_at)))
        return dataclasses.replace(param, shape=shape, update=update, placements=placements)

    return dataclasses.replace(spec, held={name: resident(spec.params[name]) for name in residence.names})


def resident_arrays(arrays: State, residence: Residence | None) -> State:
    """The records of the state as the step takes and returns it."""

    def resident(array: StateArray) -> StateArray:
        if not (residence and _is_resident(array, residence)):
            return array
        return dataclasses.replace(array, placement=array.placement.rows(len(residence.layer_at)))

    return jax.tree.map(resident, arrays)


class LiveState:
    """The arrays of the state, each in the order in which it was last needed.

    Attributes:
        arrays: as they are now. All processes must call the methods together, since layers may change stages.
    """

    def __init__(self, arrays: State) -> None:
        self.arrays = arrays
        self._resident: dict[int, tuple[LayerAssignment, Placement]] = {}  # by position among the leaves

    def in_running_order(self, records: State, residence: Residence | None) -> State:
        for index, record in enumerate(jax.tree.leaves(records) if residence else ()):
            if residence and _is_resident(record, residence) and index not in self._resident:
                with uninterrupted():
                    self._move(index, _mover(residence.assignment, record.placement, False))
                    self._resident[index] = residence.assignment, record.placement
        return self.arrays

    def in_model_order(self) -> State:
        for index in list(self._resident):
            with uninterrupted():
                self._move(index, _mover(*self._resident[index], True))
                del self._resident[index]
        return self.arrays

    def _move(self, index: int, mover: Callable[[jax.Array], jax.Array]) -> None:
        """One array at a time, so that only one is there twice."""
        leaves, structure = jax.tree.flatten(self.arrays)
        old, leaves[index] = leaves[index], jax.block_until_ready(mover(leaves[index]))
        self.arrays = jax.tree.unflatten(structure, leaves)
        old.delete()


def _is_resident(array: StateArray, residence: Residence) -> bool:
    name = array.name.removeprefix(AVERAGE) if array.name.startswith(AVERAGE) and not array.owner else array.owner
    return name in residence.names and array.placement.shape[:1] == (residence.assignment.layers,)


@functools.lru_cache(maxsize=256)
def _mover(assignment: LayerAssignment, placement: Placement, back: bool) -> Callable[[jax.Array], jax.Array]:
    spec = placement.without(PIPELINE).sharding.spec
    exchange = jax.jit(lambda stack: assignment.exchange(stack, spec, back=back), out_shardings=placement.sharding)

    def move(stack: jax.Array) -> jax.Array:
        with jax.set_mesh(placement.sharding.mesh):  # type: ignore[arg-type]
            return exchange(stack)

    return move
