"""The interface between the commands and what they train."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from zerojax.data.identity import DataIdentity
from zerojax.data.rows import Subset
from zerojax.engine import Engine
from zerojax.loss import LossFn
from zerojax.params.spec import UpdateSpec
from zerojax.trees import PyTree


class TaskData(NamedTuple):
    training: Subset
    held_out: Subset  # with no rows if there is no evaluation
    identity: DataIdentity  # of the training data, to compare among hosts and with a checkpoint's
    held_out_identity: DataIdentity
    amount: str  # for the log, such as "1,000 tokens"


class Task(Protocol):
    @property
    def loss_fn(self) -> LossFn: ...

    @property
    def tokens_per_row(self) -> int: ...

    def build(self, *, needs_values: bool) -> Any:
        """The model. Without `needs_values`, its weights are about to be replaced or only their shapes are wanted."""

    def batch_shapes(self, rows: int) -> PyTree:
        """`jax.ShapeDtypeStruct`s like a batch of the data, found without reading it."""

    def open_data(self) -> TaskData: ...

    def show_rows(self, count: int) -> str:
        """The first rows that training visits, for a person to read."""

    def flops_per_row(self, updates: Mapping[str, UpdateSpec]) -> float:
        """The arithmetic that a training step needs for each row, when the parameters are updated like this."""

    def sample(self, engine: Engine) -> str | None:
        """Some output of the trained model for a person to read. Every process calls it."""

    def write_assets(self, folder: Path) -> None:
        """Writes all that an export needs besides the weights into the empty `folder`."""

    def export(
        self, paths: Iterable[str], read: Callable[[str], np.ndarray], assets: Path, out: Path, dtype: str
    ) -> None:
        """Writes the model to `out`, from the parameters at `paths` and from what `write_assets` wrote."""
