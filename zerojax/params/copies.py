"""Copies of the weights for the user, which the donation of the engine's buffers leaves readable."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from zerojax.errors import nearest
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.sharding.placement import Placement
from zerojax.sharding.stored import shardings, unpack
from zerojax.sharding.transfer import to_host
from zerojax.trees import Arrays


class Params(Mapping[str, np.ndarray]):
    """The parameters at one step, by path. Each look-up copies one to the host, in its logical shape."""

    def __init__(self, stored: Arrays, placements: Mapping[str, Placement]) -> None:
        self._stored, self._placements = stored, placements

    def detach(self) -> None:
        """Takes its own copy of the shards, which the next step is about to overwrite."""
        self._stored = jax.device_put(self._stored, shardings(self._placements), may_alias=False)

    def __getitem__(self, path: str) -> np.ndarray:
        if path not in self._stored:
            raise KeyError(f"no parameter {path!r}; the nearest is {nearest(str(path), self._stored)[0]!r}")
        return to_host(self._stored[path], self._placements[path]).astype(np.float32, copy=False)

    def __contains__(self, path: object) -> bool:
        return path in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"Params({ {path: self._placements[path].shape for path in self} })"


def model_copier(adapter: ModelAdapter, placements: ModelArrays) -> Callable[[ModelArrays], Any]:
    """From stored arrays to the model in the form and dtypes it came in, sharded as they are where shapes divide."""

    def logical(stored: ModelArrays) -> ModelArrays:
        arrays = unpack(placements, stored)
        return _copy(arrays._replace(params=adapter.in_given_dtypes(arrays.params)))

    copy = jax.jit(logical, out_shardings=shardings(jax.tree.map(Placement.unpadded, placements)))
    return lambda stored: adapter.join(copy(stored))


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy(), tree)
