"""The trainer's checkpoints: what they carry, when they are due, and what is saved when the run fails."""

import contextlib
import logging
import math
from typing import Any

from zerojax.checkpoint import retention
from zerojax.engine.engine import Engine
from zerojax.errors import CheckpointError, DivergedError, format_list
from zerojax.export.sources import as_attachments
from zerojax.runtime.hosts import Hosts
from zerojax.train.reporter import Reporter
from zerojax.train.run_directory import RunDirectory

_log = logging.getLogger("zerojax")


class Saver:
    """Every process makes the same calls."""

    def __init__(
        self, engine: Engine, folder: RunDirectory, reporter: Reporter, hosts: Hosts, step: int, extra: dict[str, Any]
    ) -> None:
        self._engine, self._folder, self._reporter, self._extra = engine, folder, reporter, extra
        self._settings, self._hosts = engine.config.checkpoint, hosts
        self._assets = as_attachments(folder.path) if hosts.is_leader and self._settings.every else {}
        self._first_step = self._saved = step
        self._evaluations: dict[int, dict[str, Any]] = {}  # only the last
        self.best: dict[str, Any] | None = None  # the `step` with the lowest held-out `loss`

    def recall_best(self, fingerprint: str) -> None:
        """Goes on from the best checkpoint that an earlier start evaluated on the data with this fingerprint."""

        def find() -> dict[str, Any] | None:
            saved = retention.readable_manifests(self._folder.checkpoints)
            best = retention.best_by_data(saved)
            # A checkpoint of format version 1 has only the first part of a fingerprint.
            step = max((best[data] for data in best if f"{fingerprint}:".startswith(f"{data}:")), default=None)
            return None if step is None else {"step": step, "loss": saved[step].held_out["loss"]}

        self.best = self._hosts.from_leader("find the best step", find)

    def add_evaluation(self, step: int, loss: float, fingerprint: str) -> None:
        """Takes a held-out loss, which is the same on every process, before its step is saved."""
        self._evaluations = {step: {"held_out": {"loss": loss if math.isfinite(loss) else None, "data": fingerprint}}}
        improves = math.isfinite(loss) and (self.best is None or loss < self.best["loss"])
        if self._settings.every and self._settings.keep_best and step and improves:
            self.best = {"step": step, "loss": loss}
            if step == self._saved:  # by an earlier start, which ended before this evaluation
                self._save(step, interim=step % self._settings.every > 0)

    def save_if_due(self, step: int) -> None:
        if not self._settings.every or step >= self._engine.config.run.steps:
            return
        if step % self._settings.every == 0:
            self._save(step)
        elif self._is_best(step):
            self._save(step, interim=True)

    def finish(self, step: int) -> None:
        """Returns once `step` has a complete checkpoint."""
        if self._settings.every and self._saved < step:
            self._save(step)
        self._engine.wait()

    def rescue(self, step: int, error: Exception) -> None:
        """Tries to save `step` before the run ends with `error`, and says how that went."""
        if not self._settings.every or step == self._first_step:
            return
        try:
            if not self._settle() or isinstance(error, CheckpointError):
                self._saved = self._first_step
            if self._saved < step:
                self._save(step)
                with contextlib.suppress(DivergedError):
                    self._engine.wait()
            outcome = f"saved step {step} before stopping; once the error below is mended, the same command resumes"
        except Exception as second:  # the first error is the one to end with
            outcome = f"could not save step {step} before stopping ({second})"
        if self._hosts.is_leader:
            _log.warning("%s", outcome)

    def way_back(self) -> str:
        """Where a run that is skipping its steps can go back to."""
        self._settle()
        state, saved = self._engine.state, retention.readable_manifests(self._folder.checkpoints)
        steps = retention.before_skips(saved, int(state.step), int(state.optimizer.applied))
        moderate = [step for step in saved if steps and step <= steps[-1] and not saved[step].has_blown_up]
        if not (steps := moderate or steps):
            return "There is no checkpoint from before the skipped steps, so start again in another run.dir"
        advice = (
            f"The last checkpoint from before the run diverged is step {steps[-1]} in {self._folder.checkpoints}; "
            f"add run.resume_from={steps[-1]} to go back to it"
        )
        if earlier := [str(other) for other in reversed(saved) if other < steps[-1]]:
            advice += f". If the loss had already risen by then, choose an earlier one: {format_list(earlier)}"
        return advice

    def _is_best(self, step: int) -> bool:
        return self.best is not None and self.best["step"] == step

    def _save(self, step: int, *, interim: bool = False) -> None:
        self._reporter.flush()  # first, so that each line up to this step is either on the disk or attached
        self._engine.save(
            self._folder.checkpoints,
            keep=self._settings.keep,
            extra=self._extra | self._evaluations.get(step, {}),
            attachments=self._assets | self._folder.unwritten_logs(),
            best=self._is_best(step),
            interim=interim,
        )
        self._saved = step

    def _settle(self) -> bool:
        """Waits for the save in progress, and returns whether it succeeded. It has logged its own failure."""
        try:
            with contextlib.suppress(DivergedError):
                self._engine.wait()
        except CheckpointError:
            return False
        return True
