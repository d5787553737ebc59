"""Opens the data as the run's checkpoint knew it, and refuses to go on with other rows unless that is asked for."""

import fractions
import glob
import math
from pathlib import Path
from typing import Any, NamedTuple

from zerojax.config import Config
from zerojax.config.differences import Change, changed_keys
from zerojax.config.schema.fields import as_list
from zerojax.data.held_out import Split
from zerojax.errors import ConfigError, format_list
from zerojax.files.paths import is_remote
from zerojax.runtime.hosts import PATIENCE, Hosts
from zerojax.tasks import BaseTask, TaskData

_SHAPING_ROWS = ("data.sequence_length", "batch.group")


class Earlier(NamedTuple):
    """The fields of the manifest from which a run resumes."""

    step: int
    rows_seen: int
    config: dict[str, Any]
    extra: dict[str, Any]


class RunData(NamedTuple):
    data: TaskData
    start: int  # the rows that the run had seen when it began on this data
    change: str | None  # how it differs from the checkpoint's

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps."""
        return self.data.identity.record() | {"data_start": self.start, "split": self.data.split._asdict()}


def open_data(config: Config, task: BaseTask, earlier: Earlier | None, hosts: Hosts) -> RunData:
    """Every process calls it with the same `earlier`, and all raise if one does."""

    def read(split: Split | None) -> TaskData:
        data = hosts.all_succeed("read the data", lambda: task.open_data(config, split), PATIENCE)
        for identity in (data.identity, data.held_out_identity):
            identity.check_hosts_agree(hosts)
        return data

    if earlier is None:
        return RunData(read(None), 0, None)
    data = read(split := _saved_split(earlier, config, task))
    if not (change := hosts.from_leader("compare the data", lambda: _change(data, earlier, config))):
        return RunData(data, earlier.extra.get("data_start", 0), None)
    if not config.run.allow_new_data:
        raise ConfigError(
            f"run.dir {config.run.dir} holds a run on other data: {change}; choose another run.dir for a new model, or "
            f"set run.allow_new_data=true to train on from step {earlier.step} with a new pass over this data"
        )
    if split.is_by_position:
        if _asks_for_split(config, task):
            raise ConfigError(
                f"the run in {config.run.dir} held out rows by their positions, so with other data it would evaluate "
                "on rows that it has trained on; set eval.path, give your task eval_data, or set eval.every to 0"
            )
        data = read(Split())
    return RunData(data, earlier.rows_seen, change)


def with_steps(config: Config, opened: RunData, earlier: Earlier | None) -> Config:
    """`config` with the `run.steps` that its `run.epochs` over this data take."""
    assert config.run.epochs and config.batch.size
    if not opened.data.has_epochs:
        raise ConfigError("run.epochs is set, and the task's data is endless; set run.steps, or leave out repeat()")
    step, rows_seen = (earlier.step, earlier.rows_seen - opened.start) if earlier else (0, 0)
    epochs = fractions.Fraction(str(config.run.epochs))  # as floats, 1.1 x 100 is more than 110
    steps = max(1, step + math.ceil((epochs * opened.data.training.size - rows_seen) / config.batch.size))
    return config.model_copy(update={"run": config.run.model_copy(update={"steps": steps})})


def check_finished(config: Config, task: BaseTask, earlier: Earlier, opened: RunData | None, hosts: Hosts) -> None:
    """Raises if a run that has no steps left is given other data. Its own data may be gone."""
    if opened is None:
        has_same_paths = not any(change.is_in("data.path", "data.weights") for change in _changed_keys(earlier, config))
        if has_same_paths and any(hosts.exchange("look for the data", _is_gone(config)).values()):
            return
        opened = open_data(config, task, earlier, hosts)
    if opened.change:
        raise ConfigError(
            f"the run in {config.run.dir} is at step {earlier.step}, so it has no steps left for its new data; raise "
            "run.steps, or set run.epochs"
        )


def check_evaluation(config: Config, task: BaseTask, data: TaskData) -> None:
    """Raises if the config asks for held-out rows that a run which is about to train cannot have."""
    split, evaluation = data.split, config.eval
    if _asks_for_split(config, task) and (split.fraction, split.max_rows) != (evaluation.fraction, evaluation.max_rows):
        before = f"eval.fraction={split.fraction} eval.max_rows={split.max_rows}" if split.fraction else "eval.every=0"
        raise ConfigError(
            f"the run in {config.run.dir} keeps the held-out rows that it began with, since it trains on the others; "
            f"set {before}, or evaluate on other data with eval.path or your task's eval_data"
        )
    if config.run.export_best and not data.held_out.size:
        raise ConfigError(
            "run.export_best needs a held-out loss, and no rows are held out; set eval.path, or raise eval.fraction "
            "for a new run"
        )


def _is_gone(config: Config) -> bool:
    paths = [*as_list(config.data.path or ()), *as_list(config.eval.path or ())]
    local = (Path(path).expanduser() for path in paths if not is_remote(path))
    return not all(path.exists() or glob.glob(str(path), recursive=True) for path in local)  # noqa: PTH207


def _asks_for_split(config: Config, task: BaseTask) -> bool:
    return bool(config.eval.every and not config.eval.path and task.can_split(config))


def _saved_split(earlier: Earlier, config: Config, task: BaseTask) -> Split:
    """A checkpoint of format version 1 records none, and its run held out rows by their positions."""
    if "split" in earlier.extra:
        return Split(**earlier.extra["split"])
    saved = earlier.config.get("eval", {})
    had_one = saved.get("every") and not saved.get("path") and task.can_split(config)
    return Split(saved["fraction"], saved["max_rows"]) if had_one else Split()


def _change(data: TaskData, earlier: Earlier, config: Config) -> str | None:
    keys = [str(change) for change in _changed_keys(earlier, config) if change.is_in(*_SHAPING_ROWS)]
    return data.identity.change_since(earlier.extra) or (f"the rows differ ({format_list(keys)})" if keys else None)


def _changed_keys(earlier: Earlier, config: Config) -> list[Change]:
    return changed_keys(earlier.config, config.model_dump(mode="json"))
