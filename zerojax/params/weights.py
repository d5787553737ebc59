"""A model's parameters as an export reads them, from an engine or a checkpoint, a matrix at a time."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from zerojax.params.additions import Adapter, factor_paths
from zerojax.params.quantised import Quantised


@dataclasses.dataclass(frozen=True)
class Weights:
    shapes: Mapping[str, tuple[int, ...]]  # by path, with the adapters' A and B
    read_stored: Callable[[str], np.ndarray]
    trained: Collection[str]
    adapters: Mapping[str, Adapter] = dataclasses.field(default_factory=dict)
    quantised: Mapping[str, Quantised] = dataclasses.field(default_factory=dict)

    @property
    def own(self) -> list[str]:
        """The paths of the model's own parameters."""
        factors = {name for path in self.adapters for name in factor_paths(path)}
        return [path for path in self.shapes if path not in factors]

    def read(self, path: str) -> np.ndarray:
        """In float32, without its adapter."""
        return self._expanded(path, self.read_stored(path))

    def parts(self, path: str, stack_dims: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """For each index of so many first dims, the weight in float32, and what its adapter adds to it."""
        stored, adapter = self.read_stored(path), self.adapters.get(path)
        factors = [*map(self.read, factor_paths(path))] if adapter else []
        if adapter and min(adapter.matrix.dims) < stack_dims:  # a rule has made one matrix of the whole stack
            change = adapter.change(*factors)
            yield from ((self._expanded(path, stored)[i], change[i]) for i in np.ndindex(stored.shape[:stack_dims]))
            return
        for index in np.ndindex(stored.shape[:stack_dims]):
            change = adapter and adapter.for_one_of(stack_dims).change(*(factor[index] for factor in factors))
            yield self._expanded(path, stored[index]), change

    def under(self, prefix: str) -> "Weights":
        """Those of one part of the model, by their paths in it."""

        def inside(table: Mapping) -> dict:
            return {path.removeprefix(prefix): value for path, value in table.items() if path.startswith(prefix)}

        tables = map(inside, (dict.fromkeys(self.trained), self.adapters, self.quantised))
        return Weights(inside(self.shapes), lambda path: self.read_stored(prefix + path), *tables)

    def _expanded(self, path: str, stored: np.ndarray) -> np.ndarray:
        return self.quantised[path].expand(stored) if path in self.quantised else np.asarray(stored, np.float32)
