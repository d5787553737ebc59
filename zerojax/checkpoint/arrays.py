"""The record of one array of the training state. Its name in a checkpoint depends on neither layout nor grouping."""

import dataclasses

import jax
import numpy as np

from zerojax.checkpoint.manifest import WEIGHTS, ArrayRecord, Training
from zerojax.params.spec import UpdateSpec
from zerojax.sharding.placement import Placement

APPLIED = "applied_updates"
AVERAGE = "ema/"  # the prefix of the names of the weights' moving averages
MODEL_STATE = "model/"  # the prefix of the names of the model's own state


@dataclasses.dataclass(frozen=True)
class StateArray:
    item: str | None  # `weights` or `state`; None for a working copy, which is made again from the weights
    name: str
    dtype: np.dtype = dataclasses.field(compare=False)
    placement: Placement = dataclasses.field(compare=False)
    owner: str | None = None  # the path of the parameter that it is a copy of, or optimizer state for

    @property
    def is_model(self) -> bool:
        return self.item == WEIGHTS or (self.item is not None and self.name.startswith(MODEL_STATE))

    @property
    def record(self) -> ArrayRecord:
        return ArrayRecord(shape=self.placement.shape, dtype=self.dtype.name)

    def abstract(self) -> jax.ShapeDtypeStruct:
        """Its shape, dtype and sharding as it is stored."""
        return jax.ShapeDtypeStruct(self.placement.stored_shape, self.dtype, sharding=self.placement.stored_sharding)


def training(update: UpdateSpec) -> Training:
    scales = update.lr_scale if isinstance(update.lr_scale, tuple) else ()
    return Training(group=update.group, frozen_layers=tuple(layer for layer, scale in enumerate(scales) if not scale))
