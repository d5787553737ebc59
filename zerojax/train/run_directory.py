"""`run.dir`: its lock, the config of the run that it holds, and the step from which that run resumes."""

import contextlib
import itertools
import json
import logging
import os
import shutil
import socket
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from zerojax.checkpoint import Manifest, checkpoint_steps, read_manifest
from zerojax.checkpoint.directory import abandon_after, as_checkpoint_error, resolve
from zerojax.checkpoint.lineage import lineage_of
from zerojax.checkpoint.manifest import Lineage
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.config import Config
from zerojax.config.differences import Change, changed_keys
from zerojax.config.families import NOISE
from zerojax.errors import CheckpointError, ConfigError, format_list
from zerojax.files.paths import is_remote, local_folder
from zerojax.tasks import saved_kind
from zerojax.train.data_changes import Earlier
from zerojax.train.metrics_log import MetricsLog
from zerojax.train.rate_jumps import warn_of_rate_jump
from zerojax.train.side_output import warning_on_failure

# Keys that decide speed, memory or what is written, and never the result.
_FREE_TO_CHANGE = (
    *("mesh", "zero", "layers", "memory", "pipeline", "compiler", "run", "checkpoint", "report", "sample"),
    *("data.cache_dir", "batch.microbatches", "model.remat", "optimizer.norm_backend", "optimizer.muon.backend"),
)
# Keys that make it another model, whose checkpoint cannot be resumed.
_MODEL_IDENTITY = ("seed", "model", "data.tokenizer")
_TRAINING_OF_A_MODEL = tuple(f"model.{key}" for key in (*NOISE, "balance_loss", "z_loss", "expert_kernel"))
_RUN_FILES = ("config.json", "layout.json", "metrics.jsonl", "eval.jsonl", "loss.png", "sample.txt")
_DATA = ".data.json"  # the record of the data, for a run without checkpoints
_UNWRITTEN = "unwritten/"  # the prefix of the log lines among a checkpoint's attachments
_log = logging.getLogger("zerojax")


class RunDirectory:
    """Only the leading process touches it, so other hosts need to share nothing but the checkpoints."""

    def __init__(self, config: Config) -> None:
        self._run, self._checkpoint_dir = config.run, config.checkpoint.dir
        self._settings = config.model_dump(mode="json")  # which is recorded here, and compared with an earlier run's
        self.path = local_folder(config.run.dir, "run.dir", "name one, and put a gs:// bucket in checkpoint.dir")
        self.checkpoints = config.checkpoint.dir or str(self.path / "checkpoints")
        root = resolve(self.checkpoints)
        self._local_checkpoints = None if is_remote(root) else Path(root)
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.evaluations = MetricsLog(self.path / "eval.jsonl")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other trainers out. The system frees the lock when the process ends, however it ends."""
        folders = {"run.dir": self.path}
        if self._checkpoint_dir and self._local_checkpoints:
            folders["checkpoint.dir"] = self._local_checkpoints
        with contextlib.ExitStack() as locks:
            for folder, key in {folder.resolve(): key for key, folder in reversed(folders.items())}.items():
                locks.enter_context(_locked(folder, key))
            yield

    def lineage(self) -> Lineage:
        """That of the checkpoint to resume. It is empty for a new run."""
        manifest = self._manifest_to_resume()
        return lineage_of(manifest, resolve(self.checkpoints)) if manifest else ()

    def earlier_config(self) -> dict[str, Any] | None:
        """The config of the run that is here, if there is one."""
        manifest = self._manifest_to_resume()
        return self._logged_config() or (manifest.config if manifest else None)

    def resumed(self, kind: str) -> Earlier | None:
        """Where a task of this `kind` goes on from, unless the run is new. Raises if this is another model's folder."""
        manifest, logged = self._manifest_to_resume(), self._logged_config()
        if not manifest:
            return None
        self._refuse([Change("task", saved_kind(manifest), kind)] if saved_kind(manifest) != kind else [])
        for config in filter(None, (manifest.config, logged)):
            changes = self._changes_since(config)
            self._refuse(c for c in changes if c.is_in(*_MODEL_IDENTITY) and not c.is_in(*_TRAINING_OF_A_MODEL))
        return Earlier(manifest.step, manifest.rows_seen, manifest.config, manifest.trainer_record)

    def finished_unsaved(self, step: int) -> Earlier | None:
        """What a checkpoint would say of a run that has reached `step` without saving any."""
        with contextlib.suppress(OSError, ValueError):
            return Earlier(step, 0, self._logged_config() or {}, json.loads((self.path / _DATA).read_text()))
        return None

    def steps_done(self) -> int:
        """The step to go on from: 0 for a new run. Raises if that would replace the log of another run."""
        manifest = self._manifest_to_resume()
        logged, earlier = max(self.metrics.last_step(), 0), self._logged_config()
        if manifest:
            if (asked := self._run.resume_from) and asked != manifest.step:
                _log.warning("this run has already gone back to step %d, so run.resume_from has no effect", asked)
            if changes := self._changes_since(manifest.config):
                self._check_export_is_of_these_settings(manifest.step, changes)
                _log.warning(
                    "settings that differ from those of the checkpoint: %s", format_list(map(str, changes), 12)
                )
            if manifest.step < self._run.steps:
                warn_of_rate_jump(manifest, self._settings)
                _check_position(manifest)
        elif earlier:  # its steps must be run again, which replaces their lines: only the same run may
            self._refuse(self._changes_since(earlier))
            self._refuse(changed_keys(earlier["checkpoint"], {"dir": self._absolute_checkpoint_dir()}, "checkpoint."))
        if earlier and not (earlier["checkpoint"]["every"] or self._run.resume_from) and logged >= self._run.steps:
            return logged
        if logged and not manifest:
            _log.warning("%s has no checkpoint, so its %d logged steps start over", self.checkpoints, logged)
        return manifest.step if manifest else 0

    def _check_export_is_of_these_settings(self, step: int, changes: Iterable[Change]) -> None:
        """The batch's size may follow from the number of devices, and the data is compared by its contents."""
        keys = ["optimizer", "schedule", "ema", "model", "task"]
        keys += [] if self._settings["batch"]["rows_per_device"] else ["batch.size"]
        unused = format_list((str(change) for change in changes if change.is_in(*keys)), 12)
        if unused and step >= self._run.steps and self._run.export:
            raise ConfigError(
                f"the run in {self.path} finished at step {step} with other settings ({unused}); choose another "
                "run.dir to train with the new ones, or export the old model with python -m zerojax.export"
            )

    def _manifest_to_resume(self) -> Manifest | None:
        steps, asked = checkpoint_steps(self.checkpoints), self._run.resume_from
        if not asked:
            return read_manifest(self.checkpoints) if steps else None
        # A job that is restarted with the same command must not lose what it has done since it went back.
        with contextlib.suppress(CheckpointError):
            newest = read_manifest(self.checkpoints)
            if newest.config["run"].get("resume_from") == asked and not self._changes_since(newest.config):
                return newest
        if asked not in steps:
            raise ConfigError(
                f"run.resume_from is {asked}, and {self.checkpoints} has no checkpoint of that step; "
                + (f"choose one of {format_list(map(str, reversed(steps)), 12)}" if steps else "remove that key")
            )
        return read_manifest(self.checkpoints, asked)

    def _logged_config(self) -> dict[str, Any] | None:
        """The config of the run that wrote the metrics, if there are any. Raises if a file here is not a run's."""
        try:
            config = json.loads((self.path / "config.json").read_text())
            is_a_run = config["run"]["dir"] and config["checkpoint"]["keep"] and config["mesh"]["replicas"]
        except (OSError, ValueError, KeyError, TypeError):
            is_a_run = False
        if not is_a_run and (taken := [name for name in _RUN_FILES if (self.path / name).exists()]):
            raise ConfigError(
                f"run.dir {self.path} holds {format_list(taken)} of unknown origin; choose another folder"
            )
        return config if is_a_run and self.metrics.path.exists() and self.metrics.path.stat().st_size else None

    def start(self, step: int, layout: Mapping[str, Any], data: Mapping[str, Any]) -> int:
        """Records the config, `layout` and `data`, and rewinds to `step`. Returns the last step that was evaluated."""
        if self._run.resume_from:
            self._set_aside(step)
        checkpoint = self._settings["checkpoint"] | {"dir": self._absolute_checkpoint_dir()}
        self._write_json("config.json", self._settings | {"checkpoint": checkpoint})
        if not checkpoint["every"]:
            self._write_json(_DATA, data)
        with warning_on_failure(self.path / "layout.json"):
            self._write_json("layout.json", layout)
        unwritten = self._attached_logs(step) if step else {}
        self.metrics.rewind(step, unwritten.get(self.metrics.path.name, b""))
        # A new start evaluates step 0 again.
        return self.evaluations.rewind(step or -1, unwritten.get(self.evaluations.path.name, b""))

    def unwritten_logs(self) -> dict[str, bytes]:
        """The lines that the logs could not take so far, as attachments for a checkpoint."""
        logs = (self.metrics, self.evaluations)
        return {_UNWRITTEN + log.path.name: lines for log in logs if (lines := log.unwritten())}

    def complete_logs(self, step: int) -> None:
        """Writes the lines that a finished run had to leave in its last checkpoint."""
        unwritten = self._attached_logs(step) if step in checkpoint_steps(self.checkpoints) else {}
        for log in (self.metrics, self.evaluations):
            if (lines := unwritten.get(log.path.name)) and (self.path / "config.json").exists():
                with warning_on_failure(log.path):
                    log.rewind(max(step, log.last_step()), lines)
                    log.write()

    def written_paths(self) -> list[Path]:
        checkpoints = [self._local_checkpoints] if self._local_checkpoints else []
        return [*checkpoints, *(self.path / name for name in (*_RUN_FILES, "tensorboard", "profile", "wandb"))]

    def _attached_logs(self, step: int) -> dict[str, bytes]:
        return CheckpointReader.open_alone(self.checkpoints, step).attachments(_UNWRITTEN)

    def _set_aside(self, step: int) -> None:
        """Keeps the checkpoints and the logs from after `step`, where no later start takes them for the run's."""
        if max(checkpoint_steps(self.checkpoints)) == step:
            return
        copies = next(path for n in itertools.count(1) if not (path := self.path / f"abandoned-{n}").exists())
        copies.mkdir()
        for path in (self.metrics.path, self.evaluations.path, self.path / "config.json"):
            if path.is_file():
                shutil.copy(path, copies)
        with as_checkpoint_error(f"could not set aside the checkpoints after step {step} in {self.checkpoints}"):
            names = [folder.name for folder in abandon_after(resolve(self.checkpoints), step)]
        _log.warning(
            "going back to step %d: the checkpoints %s in %s are marked as abandoned and can be deleted, and the logs "
            "so far are copied to %s",
            *(step, format_list(names, 12), self.checkpoints, copies),
        )

    def _write_json(self, name: str, contents: Any) -> None:
        draft = self.path / f".{name}"
        try:
            draft.write_text(json.dumps(contents, indent=2) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path / name)) from None
        draft.replace(self.path / name)

    def _absolute_checkpoint_dir(self) -> str | None:
        """`checkpoint.dir`, as an export can find it from any working directory."""
        return self._checkpoint_dir and str(resolve(self.checkpoints))

    def _changes_since(self, earlier: Mapping[str, Any]) -> list[Change]:
        return [change for change in changed_keys(earlier, self._settings) if not change.is_in(*_FREE_TO_CHANGE)]

    def _refuse(self, changes: Iterable[Change]) -> None:
        if listed := format_list(map(str, changes), 12):
            raise ConfigError(
                f"run.dir {self.path} holds another model's run, or another run of this one ({listed}); "
                "choose another run.dir, or use that run's settings to resume it"
            )


def _check_position(manifest: Manifest) -> None:
    """Without a digest, arithmetic is the only check there is on the position in the data."""
    rows = manifest.config["batch"]["size"]
    if not manifest.digest and rows and manifest.rows_seen != manifest.step * rows:
        _log.warning(
            "the checkpoint has seen %d rows, not %d steps x %d; unless batch.size was changed during the run, "
            "rows_seen in its manifest.json is damaged",
            *(manifest.rows_seen, manifest.step, rows),
        )


@contextlib.contextmanager
def _locked(folder: Path, key: str) -> Iterator[None]:
    # A soft lock is a file that would outlive a trainer that is killed, and keep the run from resuming.
    lock, holder = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False), folder / ".lock-holder"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        holder.touch()
    except OSError as error:
        raise ConfigError(f"cannot make {key} {folder}: {error.strerror}; choose another folder") from None
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lock)
        except filelock.Timeout:
            raise ConfigError(
                f"{key} {folder} is in use by another trainer ({holder.read_text()}); stop it, or choose another folder"
            ) from None
        except OSError as error:
            _log.warning("cannot lock %s (%s), so nothing keeps a second trainer out of it", folder, error)
        with contextlib.suppress(OSError):  # it only serves the message above
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
