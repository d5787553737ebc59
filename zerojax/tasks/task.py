"""The interface between the commands and what they train. The built-in task and the user's own both implement it."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import optax

from zerojax.checkpoint import Manifest
from zerojax.config import Config
from zerojax.data.held_out import Split
from zerojax.engine.engine import Engine
from zerojax.loss import LossFn
from zerojax.params.spec import UpdateSpec
from zerojax.params.trees import PyTree
from zerojax.runtime.hosts import Hosts

if TYPE_CHECKING:  # Grain takes seconds to import
    from zerojax.data.batches import RowSource


class Identity(Protocol):
    """Tells whether two hosts, or a run and its checkpoint, have the same data."""

    @property
    def fingerprint(self) -> str: ...

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps for `change_since`."""

    def change_since(self, record: Mapping[str, Any]) -> str | None:
        """Says how the data differs from that of a checkpoint's `record`, if it does."""

    def check_hosts_agree(self, hosts: Hosts) -> None: ...


class TaskData(NamedTuple):
    training: "RowSource"
    held_out: "RowSource"  # with no rows if there is no evaluation
    identity: Identity  # of the training data
    held_out_identity: Identity
    amount: str  # for the log, such as "1,000 tokens"
    split: Split  # what is held out of the data
    has_padding: bool = True  # whether `held_out` gives rows past its end, which the loss does not count
    has_epochs: bool = True  # false if the training rows never repeat
    counts_rows: bool = False  # whether the loss's count is of rows, although it has padding


class BaseTask(abc.ABC):
    """A model, its loss and its data."""

    kind: ClassVar[str]  # checkpoints record it, so that an export knows what they hold
    loss_fn: LossFn
    eval_fn: LossFn | None = None
    optimizer: optax.GradientTransformation | None = None
    tokens_per_row: int | None = None

    def resolved(self, config: Config) -> Config:
        """`config` with the keys that the task decides. Raises if the task cannot run with it."""
        return config

    @abc.abstractmethod
    def builder(self, *, needs_values: bool) -> Any:
        """The model for `initialize`. Without `needs_values`, only the shapes of its weights matter."""

    @abc.abstractmethod
    def batch_shapes(self, rows: int) -> PyTree:
        """`jax.ShapeDtypeStruct`s like a batch of the data, found without reading all of it."""

    @abc.abstractmethod
    def open_data(self, config: Config, split: Split | None = None) -> TaskData:
        """A run that resumes gives the `split` that it began with."""

    def can_split(self, config: Config) -> bool:
        """Whether an evaluation without `eval.path` holds out some of the training data."""
        return True

    @abc.abstractmethod
    def show_rows(self, data: TaskData, count: int, seed: int) -> str:
        """The first rows that training visits, for a person to read."""

    @abc.abstractmethod
    def count_flops(self, updates: Mapping[str, UpdateSpec]) -> float | None:
        """The arithmetic that a training step needs for each row, when the parameters are updated like this."""

    @abc.abstractmethod
    def sample(self, engine: Engine) -> str | None:
        """Some output of the trained model for a person to read. Every process calls it."""

    @abc.abstractmethod
    def write_assets(self, folder: Path) -> None:
        """Writes all that an export needs besides the weights into the empty `folder`."""


def saved_kind(manifest: Manifest) -> str:
    """The `kind` of the task that a checkpoint is of. One that does not say is of the built-in task."""
    return manifest.trainer_record.get("task", "language")
