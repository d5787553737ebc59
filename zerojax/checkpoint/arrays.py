"""The record of one array of the training state. Its name in a checkpoint depends on neither layout nor grouping."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np

from zerojax.checkpoint.manifest import WEIGHTS, ArrayRecord, Training
from zerojax.params.spec import UpdateSpec
from zerojax.sharding.placement import Placement
from zerojax.sharding.transfer import Region

APPLIED = "applied_updates"
AVERAGE = "ema/"  # the prefix of the names of the weights' moving averages
MODEL_STATE = "model/"  # the prefix of the names of the model's own state

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class StateArray:
    item: str | None  # `weights` or `state`; None for a working copy, which is made again from the weights
    name: str
    dtype: np.dtype = dataclasses.field(compare=False)
    placement: Placement = dataclasses.field(compare=False)
    owner: str | None = None  # the path of the parameter that it is a copy of, or optimizer state for
    layers: tuple["StateArray", ...] = ()  # if it is a stack of like parameters, which a checkpoint holds one by one

    @property
    def parts(self) -> tuple["StateArray", ...]:
        """The arrays that a checkpoint has for it."""
        return self.layers or (self,)

    def by_part(self, regions: Mapping[Region, T], take: Callable[[T, int], T]) -> dict["StateArray", dict[Region, T]]:
        """Divides something by region among the parts. `take` gives one layer of what a region has."""
        if not self.layers:
            return {self: dict(regions)}
        return {
            layer: {x[1:]: take(value, index - x[0][0]) for x, value in regions.items() if index in range(*x[0])}
            for index, layer in enumerate(self.layers)
        }

    @property
    def is_model(self) -> bool:
        return self.item == WEIGHTS or (self.item is not None and self.name.startswith(MODEL_STATE))

    @property
    def record(self) -> ArrayRecord:
        plain = self.plain()
        return ArrayRecord(shape=plain.placement.shape, dtype=plain.dtype.name)

    @property
    def is_key(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key)

    def plain(self) -> "StateArray":
        """The array as a checkpoint holds it. NumPy has no dtype for random keys, so they are saved as their bits."""
        if not self.is_key:
            return self
        bits = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(self.placement.shape, self.dtype))
        placement = dataclasses.replace(self.placement, shape=bits.shape)
        return dataclasses.replace(self, dtype=bits.dtype, placement=placement)

    def to_plain(self, value: jax.Array) -> jax.Array:
        return jax.random.key_data(value) if self.is_key else value

    def from_plain(self, value: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(value, dtype=self.dtype) if self.is_key else value  # type: ignore[arg-type]

    def abstract(self) -> jax.ShapeDtypeStruct:
        """Its shape, dtype and sharding as it is stored."""
        return jax.ShapeDtypeStruct(self.placement.stored_shape, self.dtype, sharding=self.placement.stored_sharding)


def with_unique_names(arrays: Iterable[StateArray]) -> Iterator[StateArray]:
    """Two leaves can have one path, as in `{"a/b": x, "a": {"b": y}}`. The second is then named `a/b#2`."""
    seen: collections.Counter[str] = collections.Counter()
    for array in arrays:
        seen[array.name] += 1
        yield array if seen[array.name] == 1 else dataclasses.replace(array, name=f"{array.name}#{seen[array.name]}")


def training(update: UpdateSpec) -> Training:
    scales = update.lr_scale if isinstance(update.lr_scale, tuple) else ()
    return Training(group=update.group, frozen_layers=tuple(i for i, scale in enumerate(scales) if not np.any(scale)))
