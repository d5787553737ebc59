"""Which of the model's layers each stage runs, and how they get there from the stage that stores them.

A stack is stored in its own order, as one shard of consecutive layers on each stage. With virtual stages, stage s runs
the runs s, s + stages, ... instead. The layers then change places before the first tick, and their gradients change
back after the last. Each move sends one layer and puts the one that arrives in its place, so that it needs room for
one layer and not for a second stack.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from zerojax.errors import ConfigError
from zerojax.params.trees import Arrays
from zerojax.sharding.axes import PIPELINE

_STAYS = -1


class _Moves(NamedTuple):
    pairs: list[tuple[int, int]]  # (source, target) stages, among which each sends once and receives once
    places: np.ndarray  # [moves, stages]: the place in its shard that each stage sends and fills, or `_STAYS`


@dataclasses.dataclass(frozen=True)
class LayerAssignment:
    layers: int
    stages: int
    virtual_stages: int = 1
    lengths: tuple[int, ...] | None = None  # of the runs in the model's order, if they do not follow a stored stack

    @property
    def shard_size(self) -> int:
        """The places for layers on each stage. Padding fills those that are left."""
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
            return np.clip(self.layers - runs * self.shard_size, 0, self.shard_size)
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
            return len(layers) == self.layers and not self.lengths
        stored_on = np.arange(len(layers)) // -(-len(layers) // self.stages)
        return np.array_equal(self.stage_of[layers], stored_on)

    @functools.cached_property
    def places(self) -> np.ndarray:
        """[layers]: where each layer lies in the shard of the stage that runs it, once `exchange` has brought it."""
        places = np.arange(self.stages * self.shard_size).reshape(self.stages, -1)
        for pairs, moves in self._moves:
            sources, targets = np.transpose(pairs)
            places[targets, moves[:, targets]] = places[sources, moves[:, sources]]
        return np.argsort(places.ravel())[: self.layers] % self.shard_size

    def exchange(self, by_stage: Arrays, specs: Mapping[str, PartitionSpec], *, back: bool = False) -> Arrays:
        """Takes each layer from the stage that stores it to the one that runs it, or `back`.

        Args:
            by_stage: arrays of [stages, shard size, ...].
            specs: how each stage's [shard size, ...] is sharded over that stage's devices.
        """
        if self.virtual_stages == 1 or not by_stage:
            return by_stage

        def move(pairs: list[tuple[int, int]], shards: Arrays, place: jax.Array) -> tuple[Arrays, None]:
            def swap(path: str) -> jax.Array:
                sharded = functools.partial(jax.lax.with_sharding_constraint, shardings=specs[path])
                own = sharded(jax.lax.dynamic_slice_in_dim(shards[path], place, 1))
                new = jnp.where(place == _STAYS, own, sharded(jax.lax.ppermute(own, PIPELINE, pairs)))
                return sharded(jax.lax.dynamic_update_slice_in_dim(shards[path], new, place, 0))

            return {path: swap(path) for path in shards}, None

        def on_a_stage(number: jax.Array, shards: Arrays) -> Arrays:
            shards = {path: jax.lax.with_sharding_constraint(shard[0], specs[path]) for path, shard in shards.items()}
            for pairs, places in self._moves:
                pairs = [(target, source) for source, target in pairs] if back else pairs
                shards, _ = jax.lax.scan(functools.partial(move, pairs), shards, jnp.asarray(places)[:, number[0]])
            return {path: shard[None] for path, shard in shards.items()}

        spec = PartitionSpec(PIPELINE)
        mapped = jax.shard_map(on_a_stage, in_specs=spec, out_specs=spec, axis_names={PIPELINE}, check_vma=False)
        return mapped(jnp.arange(self.stages), by_stage)

    @functools.cached_property
    def _moves(self) -> list[_Moves]:
        """No place takes part in two moves, so they may run in any order."""
        stages = np.arange(self.stages)
        of_padding = np.repeat(stages, self.shard_size - self.counts.sum(1))
        targets = np.concatenate([self.stage_of, of_padding]).reshape(self.stages, -1)
        # [source][target]: the places that have yet to go. Each stage has as many to send as to receive.
        left = [[list(np.flatnonzero(own == target)) for target in stages] for own in targets]
        moves = []
        while any(itertools.chain(*left)):
            matched = _match([[target for target, places in enumerate(own) if places] for own in left])
            count = min(len(left[source][target]) for source, target in matched)
            places = np.array([[left[source][target].pop() for source, target in matched] for _ in range(count)])
            if pairs := [(source, target) for source, target in matched if source != target]:
                moves.append(_Moves(pairs, np.where([source == target for source, target in matched], _STAYS, places)))
        return moves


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


def _match(choices: list[list[int]]) -> list[tuple[int, int]]:
    """Pairs each source, in order, with a different one of its `choices` of targets, by augmenting paths."""
    source_of: dict[int, int] = {}

    def assign(source: int, tried: set[int]) -> bool:
        for target in (target for target in choices[source] if target not in tried):
            tried.add(target)
            if target not in source_of or assign(source_of[target], tried):
                source_of[target] = source
                return True
        return False

    for source in range(len(choices)):
        assign(source, set())
    return sorted((source, target) for target, source in source_of.items())
