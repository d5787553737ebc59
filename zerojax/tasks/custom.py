"""`zerojax.Task`: the user's own model, loss and data, for the trainer and the planner."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from zerojax.config import Config
from zerojax.data.held_out import Split
from zerojax.engine.engine import Engine
from zerojax.errors import ConfigError
from zerojax.loss import LossFn
from zerojax.params.spec import UpdateSpec
from zerojax.params.trees import PyTree
from zerojax.tasks.sources import Augment, RecordIdentity, Records, as_source, hold_out
from zerojax.tasks.task import BaseTask, TaskData


@dataclasses.dataclass(eq=False)
class Task(BaseTask):
    """What `python -m zerojax.train --task` and `zerojax.train.train(task=)` train. docs/trainer.md has examples.

    Attributes:
        model: as for `zerojax.initialize`, and best a function of no arguments that builds the model.
        loss_fn: `(model, batch, key)` to a scalar mean, `(mean, metrics)` or a `Loss`.
        data: anything with `len` and indexing that gives one record, such as a list, a Grain `MapDataset` or a
            PyTorch or Hugging Face data set; or a dict or tuple of arrays with rows first. A record is a pytree of
            arrays and numbers, and a batch is the same pytree with rows first.
        eval_data: held-out records. Without them there is no evaluation, unless the config sets `eval.fraction`.
        eval_fn: the loss for evaluation; by default `loss_fn`.
        augment: `(record, rng)` to a record, for training only. The NumPy generator depends on nothing but the seed
            and the record's place in the run.
        read_threads: how many threads read a batch's records. Above 1, indexing the data must be safe for threads.
        optimizer: an Optax transformation in place of the config's, as for `zerojax.initialize`.
        tokens_per_row: if given, the speed is reported in tokens rather than in rows.
        flops_per_row: the arithmetic of the forward and backward pass for one row. If given, MFU is reported.
        on_finish: called on every process with the engine, when the last step is saved. Any text that it returns is
            printed and written to `sample.txt`.
    """

    kind = "custom"

    model: Any
    loss_fn: LossFn
    data: Any
    _: dataclasses.KW_ONLY
    eval_data: Any = None
    eval_fn: LossFn | None = None
    augment: Augment | None = None
    read_threads: int = 1
    optimizer: optax.GradientTransformation | None = None
    tokens_per_row: int | None = None
    flops_per_row: float | None = None
    on_finish: Callable[[Engine], str | None] | None = None

    def __post_init__(self) -> None:
        for name in ("loss_fn", "eval_fn", "augment", "on_finish"):
            if not callable(value := getattr(self, name)) and (value is not None or name == "loss_fn"):
                raise ConfigError(f"a Task's {name} should be a function; got a {type(value).__name__}")
        for name in ("read_threads", "tokens_per_row", "flops_per_row"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int | float) and value > 0):
                raise ConfigError(f"a Task's {name} should be a positive number; got {value!r}")

    def builder(self, *, needs_values: bool) -> Any:
        return self.model

    def batch_shapes(self, rows: int) -> PyTree:
        first = Records(as_source(self.data, "data"), "data", augment=self.augment).read(np.arange(1))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), first)

    def can_split(self, config: Config) -> bool:
        return self.eval_data is None and "fraction" in config.eval.model_fields_set

    def open_data(self, config: Config, split: Split | None = None) -> TaskData:
        def records(name: str) -> Records:
            source = as_source(getattr(self, name), name)
            return Records(source, name, seed=config.seed, group=config.batch.group, threads=self.read_threads)

        training, evaluation = records("data"), config.eval
        identity, splits = RecordIdentity(training), evaluation.every and self.can_split(config)
        held_out = dataclasses.replace(training, picked=np.arange(0))
        if split is None:
            split = Split(evaluation.fraction, evaluation.max_rows) if splits else Split()
        if split.fraction:
            training, apart = hold_out(training, split.fraction, split.max_rows)
            held_out = apart if evaluation.every else held_out
        if evaluation.every and self.eval_data is not None:
            held_out = records("eval_data")
            if held_out.is_endless:
                raise ConfigError("the task's eval_data is endless; leave out its repeat()")
        elif evaluation.every and evaluation.model_fields_set and not (splits or split.fraction):
            raise ConfigError(
                f"eval.{min(evaluation.model_fields_set)} is set, and the task has nothing to evaluate on; give it "
                "eval_data, set eval.fraction to hold out some of its data, or set eval.every to 0"
            )
        training = dataclasses.replace(training, augment=self.augment)
        training.read(np.arange(min(2, training.size)))  # so that a faulty record is found before anything compiles
        amount = "an endless source" if training.is_endless else f"{len(training.source):,} records"
        has_epochs = not training.is_endless
        return TaskData(training, held_out, identity, RecordIdentity(held_out), amount, split, False, has_epochs)

    def show_rows(self, data: TaskData, count: int, seed: int) -> str:
        from zerojax.data.batches import row_order  # Grain takes seconds to import

        indices = row_order(data.training, seed)[: min(count, data.training.size)]
        rows = (jax.tree.map(lambda leaf: leaf[0], data.training.read(np.array([index]))) for index in indices)
        with np.printoptions(threshold=32, edgeitems=2, precision=3):
            return "\n".join(f"--- row {number}\n{row}" for number, row in enumerate(rows, start=1))

    def count_flops(self, updates: Mapping[str, UpdateSpec]) -> float | None:
        return self.flops_per_row

    def sample(self, engine: Engine) -> str | None:
        text = self.on_finish(engine) if self.on_finish else None
        return None if text is None else str(text)

    def write_assets(self, folder: Path) -> None:
        """An export of it is only tensors."""
