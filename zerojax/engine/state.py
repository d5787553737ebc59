"""Every array that the engine keeps, and where each lives."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zerojax.config.schema import Config
from zerojax.engine.adapters import ModelAdapter, ModelArrays
from zerojax.engine.loss_scale import first_scale
from zerojax.engine.parts import Parts
from zerojax.optim.optimizer import Optimizer, OptimizerState
from zerojax.optim.treatment import Treatment
from zerojax.pipeline.schedules import Schedule
from zerojax.sharding.placement import LeafLayout, Placement, lay_out, replicated
from zerojax.trees import Arrays

# Keeps the loss's keys apart from those of an `nnx.Rngs` with the same seed, which folds in 0, 1, 2, ...
_STREAM = 0x7A65726F


class State(NamedTuple):
    params: Arrays  # master weights: float32, or if frozen `precision.frozen`
    working: Arrays  # whole copies in the compute dtype, at stages 1 and 2 under mixed precision
    optimizer: OptimizerState
    model: Arrays  # the model's own state: batch statistics, random streams, integer leaves
    key: jax.Array  # the bits of the key that each step's keys are folded from
    step: jax.Array  # calls so far, skipped ones too
    skipped_in_a_row: jax.Array  # not counting overflows while the loss scale can still fall
    loss_scale: Arrays  # if float16 has a dynamic one


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that is decided before an array exists. The step is a function of this and a `State`."""

    config: Config
    mesh: Mesh
    compute_dtype: Any
    master_dtypes: Mapping[str, str]
    adapter: ModelAdapter
    treatments: Mapping[str, Treatment]
    layouts: Mapping[str, LeafLayout]
    optimizer: Optimizer
    parts: Parts | None  # with stages or chunks
    schedule: Schedule | None

    @property
    def trained(self) -> dict[str, Treatment]:
        return {path: treatment for path, treatment in self.treatments.items() if treatment.trainable}

    @property
    def scales_loss(self) -> bool:
        return self.compute_dtype == jnp.float16

    @property
    def offloads(self) -> bool:
        return self.config.zero.offload_optimizer or self.config.zero.offload_params

    def trained_since(self, since: Mapping[str, int | tuple[int, ...]]) -> "Blueprint":
        """The same, with moments that started from zero after so many updates."""
        assert self.optimizer.for_leaves
        treatments = {path: dataclasses.replace(t, since=since.get(path, 0)) for path, t in self.treatments.items()}
        optimizer = self.optimizer.for_leaves(treatments, {path: x.optimizer for path, x in self.layouts.items()})
        return dataclasses.replace(self, treatments=treatments, optimizer=optimizer)

    def first_state(self, arrays: ModelArrays) -> State:
        """Under `jit`: the state before any step, in logical shapes."""
        params = {path: leaf.astype(self.master_dtypes[path]) for path, leaf in arrays.params.items()}
        optimizer = self.optimizer.init({path: params[path] for path in self.trained})
        return State(
            params=params,
            working=self.working_copies(params),
            # Without weak types, which the first update would change, compiling the step twice.
            optimizer=jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), optimizer),
            model=arrays.state,
            key=jax.random.key_data(jax.random.fold_in(jax.random.key(jnp.uint32(self.config.seed)), _STREAM)),
            step=jnp.zeros((), jnp.int32),
            skipped_in_a_row=jnp.zeros((), jnp.int32),
            loss_scale=first_scale(self.config.precision.loss_scale) if self.scales_loss else {},
        )

    def cast(self, path: str, master: jax.Array) -> jax.Array:
        """`master` in the compute dtype, cast on its shards so that what is gathered is the narrow copy."""
        placement = self.layouts[path].master
        return placement.constrain(placement.fetch(master).astype(self.compute_dtype))

    def working_copies(self, params: Arrays) -> Arrays:
        return {path: self.cast(path, master) for path, master in params.items() if self.layouts[path].working}

    def model_placements(self, arrays: ModelArrays) -> ModelArrays:
        """A `Placement` in place of each of the model's arrays. Its state is placed like frozen weights."""
        params = {path: self.layouts[path].master for path in arrays.params}
        return ModelArrays(params, jax.tree.map(lambda leaf: self._layout(leaf).master.on_device(), arrays.state))  # type: ignore[arg-type]

    def placements(self, state: State) -> State:
        """A `Placement` in place of each array of `state`, which is in logical shapes."""
        params, model = self.model_placements(ModelArrays(state.params, state.model))
        return jax.tree.map(lambda leaf: replicated(leaf.shape, self.mesh), state)._replace(
            params=params,
            working={path: self.layouts[path].working for path in state.working},
            optimizer=jax.tree.map_with_path(self._moment_placement, state.optimizer),
            model=model,
        )

    def owner(self, keys: tuple[Any, ...]) -> str | None:
        """The parameter that the optimizer's array at `keys` belongs to: the one that its path ends in."""
        names = [str(getattr(key, "key", getattr(key, "idx", getattr(key, "name", "")))) for key in keys]
        runs = ("/".join(names[start:stop]) for stop in (len(names) - 1, len(names)) for start in range(stop))
        return next((run for run in runs if run in self.treatments), None)

    def _moment_placement(self, keys: tuple[Any, ...], leaf: jax.Array) -> Placement:
        owner = self.owner(keys)
        if owner is not None and self.treatments[owner].shape == leaf.shape:
            return self.layouts[owner].moments
        return self._layout(leaf).optimizer

    def _layout(self, leaf: jax.Array) -> LeafLayout:
        return lay_out(tuple(leaf.shape), self.mesh, self.config.zero, mixed_precision=False)
