"""`run.dir`: its lock, the config of the run that it holds, and the step from which that run resumes."""

import contextlib
import json
import logging
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from zerojax.checkpoint import checkpoint_steps, read_manifest
from zerojax.checkpoint.directory import is_remote, resolve
from zerojax.config.comparing import Change, changed_keys
from zerojax.config.schema import CheckpointConfig, RunConfig
from zerojax.errors import ConfigError, format_list
from zerojax.train.metrics_log import MetricsLog

# Keys that decide speed, memory or what is written, and never the result.
_FREE_TO_CHANGE = (
    *("mesh", "zero", "layers", "pipeline", "compiler", "run", "checkpoint", "report", "sample"),
    *("data.cache_dir", "batch.microbatches", "model.remat", "optimizer.norm_backend"),
)
# Keys that make it another model, whose checkpoint cannot be resumed. Dropout is not among them.
_MODEL_IDENTITY = ("seed", "model", "data.tokenizer")
_OWN_FILES = ("config.json", "layout.json", "metrics.jsonl", "eval.jsonl", "loss.png", "sample.txt")
_log = logging.getLogger("zerojax")


class RunDirectory:
    """Only the leading process touches it, so other hosts need to share nothing but the checkpoints."""

    def __init__(self, run: RunConfig, checkpoint: CheckpointConfig, settings: dict[str, Any]) -> None:
        """`settings` is the run's config as JSON, which is recorded here and compared with an earlier run's."""
        if is_remote(run.dir):
            raise ConfigError(
                f"run.dir {run.dir} must be a local folder, since metrics are appended to; "
                "put the bucket in checkpoint.dir"
            )
        self._last_step, self._checkpoint_dir, self._settings = run.steps, checkpoint.dir, settings
        self.path = Path(run.dir).expanduser()
        self.checkpoints = checkpoint.dir or str(self.path / "checkpoints")
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.evaluations = MetricsLog(self.path / "eval.jsonl")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other trainers out. The system frees the lock when the process ends, however it ends."""
        folders = {"run.dir": self.path}
        if self._checkpoint_dir and not is_remote(self.checkpoints):
            folders["checkpoint.dir"] = Path(self.checkpoints).expanduser()
        with contextlib.ExitStack() as locks:
            for folder, key in {folder.resolve(): key for key, folder in reversed(folders.items())}.items():
                locks.enter_context(_locked(folder, key))
            yield

    def steps_done(self) -> int:
        """The step to go on from: 0 for a new run. Raises if what is here is another run's."""
        manifest = read_manifest(self.checkpoints) if checkpoint_steps(self.checkpoints) else None
        logged, earlier = self.metrics.last_step(), self._logged_config()
        if manifest:
            for config in filter(None, (manifest.config, earlier)):
                changes = self._changes_since(config)
                self._refuse(c for c in changes if c.is_in(*_MODEL_IDENTITY) and not c.is_in("model.dropout"))
            if changes := self._changes_since(manifest.config):
                _log.warning(
                    "settings that differ from those of the checkpoint: %s", format_list(map(str, changes), 12)
                )
        elif earlier:  # its steps must be run again, which replaces their lines: only the same run may
            self._refuse(self._changes_since(earlier))
            self._refuse(changed_keys(earlier["checkpoint"], {"dir": self._absolute_checkpoint_dir()}, "checkpoint."))
        if earlier and not earlier["checkpoint"]["every"] and logged >= self._last_step:
            return logged
        if logged and not manifest:
            _log.warning("%s has no checkpoint, so its %d logged steps start over", self.checkpoints, logged)
        return manifest.step if manifest else 0

    def _logged_config(self) -> dict[str, Any] | None:
        """The config of the run that wrote the metrics, if there are any. Raises if a file here is not a run's."""
        try:
            config = json.loads((self.path / "config.json").read_text())
            is_a_run = config["run"]["dir"] and config["checkpoint"]["keep"] and config["mesh"]["replicas"]
        except (OSError, ValueError, KeyError, TypeError):
            is_a_run = False
        if not is_a_run and (taken := [name for name in _OWN_FILES if (self.path / name).exists()]):
            raise ConfigError(
                f"run.dir {self.path} holds {format_list(taken)} of unknown origin; choose another folder"
            )
        return config if is_a_run and self.metrics.path.exists() and self.metrics.path.stat().st_size else None

    def start(self, step: int, layout: Mapping[str, Any]) -> None:
        """Records the config and the `layout`, and drops what was logged after `step`."""
        self.write_config()
        self._write_json("layout.json", layout)
        self.metrics.rewind(step)
        self.evaluations.rewind(step or -1)  # a new start evaluates step 0 again

    def write_config(self) -> None:
        checkpoint = self._settings["checkpoint"] | {"dir": self._absolute_checkpoint_dir()}
        self._write_json("config.json", self._settings | {"checkpoint": checkpoint})

    def _write_json(self, name: str, contents: Any) -> None:
        draft = self.path / f".{name}"
        draft.write_text(json.dumps(contents, indent=2) + "\n")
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
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
