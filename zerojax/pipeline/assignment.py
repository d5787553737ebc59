"""Which of the model's layers each stage runs, and how they get there from the stage that stores them.

In the model's order, a stack is one shard of consecutive layers on each stage. With virtual stages, stage s runs the
runs s, s + stages, ... instead, and stages that are balanced by cost run unequal numbers of layers. In running order,
each stage's shard holds the layers that it runs. `exchange` goes from one order to the other.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from zerojax.errors import ConfigError
from zerojax.params.trees import Arrays
from zerojax.sharding.axes import PIPELINE


@dataclasses.dataclass(frozen=True)
class LayerAssignment:
    layers: int
    stages: int
    virtual_stages: int = 1
    lengths: tuple[int, ...] | None = None  # of the runs in the model's order, if they do not follow a stored stack

    @property
    def shard_size(self) -> int:
        """The places for layers on each stage in running order. Padding fills those that are left."""
        return int(self.counts.sum(1).max())

    @property
    def _stored_each(self) -> int:
        """The same in the model's order."""
        return -(-self.layers // self.stages)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """[stages, virtual stages]: the number of layers in each run.

        Without virtual stages, each stage runs the shard that it stores, so the padding leaves the last ones short.
        """
        runs = np.arange(self.stages * self.virtual_stages).reshape(-1, self.stages).T
        if self.lengths:
            return np.array(self.lengths)[runs]
        if self.virtual_stages == 1:
            return np.clip(self.layers - runs * self._stored_each, 0, self._stored_each)
        return self.layers // runs.size + (runs < self.layers % runs.size)

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        """[stages, virtual stages]: the first layer of each run."""
        in_order = self.counts.T.ravel()
        return (np.cumsum(in_order) - in_order).reshape(-1, self.stages).T

    @functools.cached_property
    def stage_of(self) -> np.ndarray:
        """[layers]: the stage that runs each."""
        return np.repeat(np.tile(np.arange(self.stages), self.virtual_stages), self.counts.T.ravel())

    def following(self, layers: Sequence[int]) -> "LayerAssignment":
        """The assignment without virtual stages in which these layers run where a stack of them is stored."""
        size = -(-len(layers) // self.stages)
        firsts = [0, *layers[size::size], *[self.layers] * self.stages][: self.stages + 1]
        return LayerAssignment(self.layers, self.stages, 1, tuple(np.diff(firsts).tolist()))

    def suits_storage(self, layers: Sequence[int]) -> bool:
        """Whether a stack of these layers is stored where they run, or `exchange` can take it there."""
        if self.virtual_stages > 1 or len(layers) == self.layers:
            return len(layers) == self.layers
        stored_on = np.arange(len(layers)) // -(-len(layers) // self.stages)
        return np.array_equal(self.stage_of[layers], stored_on)

    @functools.cached_property
    def places(self) -> np.ndarray:
        """[layers]: where each layer lies in a stack in running order, counting from the first stage's shard."""
        before = [np.sum(self.stage_of[:layer] == stage) for layer, stage in enumerate(self.stage_of)]
        return self.stage_of * self.shard_size + before

    @property
    def moves_layers(self) -> bool:
        """Whether the two orders differ."""
        return self.shard_size != self._stored_each or not np.array_equal(self.places, np.arange(self.layers))

    def exchange(self, stack: jax.Array, spec: PartitionSpec, *, back: bool = False) -> jax.Array:
        """Takes a stack from the model's order to running order, or `back`. Both have equal shards, padded with zeros.

        `spec` is how a stage's shard lies on that stage's devices.
        """
        ends = (np.arange(self.layers), self._stored_each), (self.places, self.shard_size)
        (sources, old_size), (targets, new_size) = ends[::-1] if back else ends
        distances = (targets // new_size - sources // old_size) % self.stages
        sharded = functools.partial(jax.lax.with_sharding_constraint, shardings=spec)

        def on_a_stage(number: jax.Array, shard: jax.Array) -> jax.Array:
            shard, new = sharded(shard), sharded(jnp.zeros((new_size, *shard.shape[1:]), shard.dtype))
            for distance in np.unique(distances).tolist():
                pairs = [(stage, (stage + distance) % self.stages) for stage in range(self.stages)]

                def move(new: jax.Array, places: jax.Array, pairs: Any = pairs if distance else None) -> Any:
                    layer = sharded(jax.lax.dynamic_slice_in_dim(shard, jnp.maximum(places[0], 0), 1))
                    layer = sharded(jax.lax.ppermute(layer, PIPELINE, pairs)) if pairs else layer
                    place = jnp.maximum(places[1], 0)
                    layer = jnp.where(places[1] < 0, jax.lax.dynamic_slice_in_dim(new, place, 1), layer)
                    return sharded(jax.lax.dynamic_update_slice_in_dim(new, layer, place, 0)), None

                going = distances == distance
                table = [self._by_stage(each[going], size) for each, size in ((sources, old_size), (targets, new_size))]
                new, _ = jax.lax.scan(move, new, jnp.asarray(np.stack(table, -1))[number[0]])
            return new

        by_stage = PartitionSpec(PIPELINE)
        mapped = jax.shard_map(
            on_a_stage, in_specs=by_stage, out_specs=by_stage, axis_names={PIPELINE}, check_vma=False
        )
        return mapped(jnp.arange(self.stages), stack)

    def _by_stage(self, places: np.ndarray, size: int) -> np.ndarray:
        """[stages, most]: those of the `places` that are in each stage's shard of this `size`, and then -1."""
        own = [places[places // size == stage] % size for stage in range(self.stages)]
        return np.array([np.pad(x, (0, max(map(len, own)) - len(x)), constant_values=-1) for x in own], np.int32)


class Residence(NamedTuple):
    """The stacks that stay in running order from step to step, with their gradients and their optimizer state."""

    assignment: LayerAssignment
    names: frozenset[str]

    @property
    def layer_at(self) -> np.ndarray:
        """[places]: the layer in each, or the number of layers for padding."""
        assignment = self.assignment
        layers = np.full(assignment.stages * assignment.shard_size, assignment.layers)
        layers[assignment.places] = np.arange(assignment.layers)
        return layers

    def in_model_order(self, arrays: Arrays) -> Arrays:
        """For the rare code that reads such a stack outside the stages. The compiler drops what nothing reads."""
        return arrays | {name: arrays[name][self.assignment.places] for name in self.names & arrays.keys()}

    def in_running_order(self, stack: jax.Array) -> jax.Array:
        return stack.at[self.layer_at].get(mode="fill", fill_value=0)


def check_layer_count(layers: int, stages: int, virtual_stages: int) -> None:
    """Each run needs a layer."""
    if stages > layers:
        most = (
            f"{max(1, layers // virtual_stages)} with {virtual_stages} virtual stages" if virtual_stages > 1 else layers
        )
        raise ConfigError(f"pipeline.stages {stages} is more than the model's {layers} layers; use at most {most}")
    if stages * virtual_stages > layers:
        fewer = f", or at most {layers // virtual_stages} stages" if layers // virtual_stages > 1 else ""
        raise ConfigError(
            f"pipeline.stages {stages} x pipeline.virtual_stages {virtual_stages} = {stages * virtual_stages} is more "
            f"than the model's {layers} layers; set pipeline.virtual_stages to at most {layers // stages}{fewer}"
        )
