"""Writes a run's logs, events and plot, and calls its loggers, each on its own thread."""

import functools
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from zerojax.train.curves import LossPlot
from zerojax.train.loggers import Logger
from zerojax.train.run_directory import RunDirectory
from zerojax.train.side_output import SideOutput

_SECONDS_BETWEEN_PICTURES = 60.0
_SYNC_SECONDS = 5.0
_CLOSE_SECONDS = 30.0  # for all of them together
_log = logging.getLogger("zerojax")


class RunFiles:
    def __init__(self, folder: RunDirectory, first_step: int, loggers: Sequence[Logger], *, tensorboard: bool) -> None:
        self._folder, self._events = folder, None
        self._plot = LossPlot(folder.metrics, folder.evaluations, folder.path / "loss.png")
        self._drawn = time.monotonic()
        kept = "training goes on, and the lines are kept, in checkpoints too, until they can be written"
        self._logs = {log: SideOutput(log.path, kept) for log in (folder.metrics, folder.evaluations)}
        self._drawing = SideOutput(folder.path / "loss.png", "training goes on, and the plot will be out of date")
        self._loggers = [
            (logger, SideOutput(f"to the logger {getattr(logger, '__name__', logger)}", "training goes on"))
            for logger in loggers
        ]
        self._outputs = [*self._logs.values(), *(output for _, output in self._loggers), self._drawing]
        if tensorboard:
            from zerojax.train.events import EventLog  # tensorboardX is slow to import

            self._events = EventLog(folder.path / "tensorboard", first_step)
            self._eventing = SideOutput(folder.path / "tensorboard", "training goes on, and some steps will be missing")
            self._outputs.insert(-1, self._eventing)

    def add(self, group: Literal["train", "eval"], record: Mapping[str, Any]) -> None:
        log = self._folder.metrics if group == "train" else self._folder.evaluations
        log.add(record)
        left_out = ("step",) if group == "train" else ("step", "count")
        scalars = {name: float(x) for name, x in record.items() if name not in left_out}
        if not self._logs[log].is_behind:  # else a waiting job takes this line too, or the next one does
            self._logs[log].submit(log.write)
        if events := self._events:
            self._eventing.submit(lambda: events.add(group, record["step"], scalars))
        for logger, output in self._loggers:
            output.submit(functools.partial(logger, record["step"], {f"{group}/{k}": x for k, x in scalars.items()}))

    def sync(self) -> None:
        """Gives the logs a few seconds to reach the disk, and now and then starts a new picture."""
        for log, output in self._logs.items():
            output.submit(log.sync)
        for output in self._logs.values():
            output.wait(_SYNC_SECONDS)
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_PICTURES and not self._drawing.is_behind:
            self._drawn = time.monotonic()
            self._drawing.submit(self._plot.draw)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        for log, output in self._logs.items():
            output.submit(log.write)
        for output in self._outputs:
            if output is self._drawing:  # only now are the logs complete
                output.submit(self._plot.draw)
            output.close(max(round(deadline - time.monotonic()), _SYNC_SECONDS))
        for log in self._logs:
            if count := log.unwritten().count(b"\n"):
                _log.warning(
                    "%s lacks its last %d lines; once it can be written, the same command adds those that the newest "
                    "checkpoint holds",
                    log.path,
                    count,
                )
