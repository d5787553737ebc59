"""`run.dir`: who may use it, whose run it holds, and where that run goes on."""

import contextlib
import errno
import json
import logging
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zerojax.checkpoint import checkpoint_steps, read_manifest
from zerojax.checkpoint.directory import is_remote, resolve
from zerojax.config import Config
from zerojax.config.comparing import changed_keys
from zerojax.engine import Engine
from zerojax.errors import ConfigError, format_list
from zerojax.train.metrics_log import MetricsLog

# Keys that decide speed, memory or what is written, and never the result.
_FREE = (
    "mesh.",
    "zero.",
    "pipeline.",
    "compiler.",
    "run.",
    "checkpoint.",
    "report.",
    "sample.",
    "data.cache_dir",
    "batch.microbatches",
    "model.remat",
    "optimizer.norm_backend",
)
_OWN_FILES = ("config.json", "layout.json", "metrics.jsonl", "eval.jsonl", "loss.png", "sample.txt")
_log = logging.getLogger("zerojax")


class RunDirectory:
    """Only the leading process touches it, so other hosts need to share nothing but the checkpoints."""

    def __init__(self, config: Config) -> None:
        if is_remote(config.run.dir):
            raise ConfigError(
                f"run.dir {config.run.dir} must be a local folder, since metrics are appended to; "
                "put the bucket in checkpoint.dir"
            )
        self.config = config
        self.path = Path(config.run.dir).expanduser()
        self.checkpoints = config.checkpoint.dir or str(self.path / "checkpoints")
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.evaluations = MetricsLog(self.path / "eval.jsonl")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other trainers out. The system frees the lock when the process ends, however it ends."""
        folders = {"run.dir": self.path}
        if self.config.checkpoint.dir and not is_remote(self.checkpoints):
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
                self._refuse(
                    c
                    for c in self._changes_since(config)
                    if c.startswith(("seed ", "model.", "data.tokenizer ")) and "dropout" not in c
                )
            if changes := self._changes_since(manifest.config):
                _log.warning("settings that differ from those of the checkpoint: %s", format_list(changes, 12))
        elif earlier:  # its steps must be run again, which replaces their lines: only the same run may
            self._refuse(self._changes_since(earlier))
            self._refuse(changed_keys(earlier["checkpoint"], {"dir": self._own_folder()}, "checkpoint."))
        if earlier and not earlier["checkpoint"]["every"] and logged >= self.config.run.steps:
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

    def start(self, engine: Engine, step: int) -> None:
        layout = {
            "mesh": dict(engine.mesh.shape),
            "ticks": engine.schedule.ticks if engine.schedule else engine.config.batch.microbatches,
            "bubble": float(engine.schedule.bubble) if engine.schedule else 0.0,
            "processes": len({device.process_index for device in engine.mesh.devices.flat}),
            "zero_stage": engine.config.zero.stage,
            "bytes_per_device": engine.summary().bytes_per_device,
        }
        self.write_config()
        self._write_json("layout.json", layout)
        self.metrics.rewind(step)
        self.evaluations.rewind(step or -1)  # a new start evaluates step 0 again

    def write_config(self) -> None:
        config = self.config.model_dump(mode="json")
        config["checkpoint"]["dir"] = self._own_folder()
        self._write_json("config.json", config)

    def _write_json(self, name: str, contents: Any) -> None:
        draft = self.path / f".{name}"
        draft.write_text(json.dumps(contents, indent=2) + "\n")
        draft.replace(self.path / name)

    def _own_folder(self) -> str | None:
        """`checkpoint.dir`, as an export can find it from any working directory."""
        return self.config.checkpoint.dir and str(resolve(self.checkpoints))

    def _changes_since(self, earlier: Mapping[str, Any]) -> list[str]:
        return [
            change
            for change in changed_keys(earlier, self.config.model_dump(mode="json"))
            if not change.startswith(_FREE)
        ]

    def _refuse(self, changes: Iterable[str]) -> None:
        if listed := format_list(changes, 12):
            raise ConfigError(
                f"run.dir {self.path} holds another model's run, or another run of this one ({listed}); "
                "choose another run.dir, or use that run's settings to resume it"
            )


@contextlib.contextmanager
def _locked(folder: Path, key: str) -> Iterator[None]:
    import fcntl

    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+")
    except OSError as error:
        raise ConfigError(f"cannot make {key} {folder}: {error.strerror}; choose another folder") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                file.seek(0)
                raise ConfigError(
                    f"{key} {folder} is in use by another trainer ({file.read()}); stop it, or choose another folder"
                ) from None
            _log.warning("cannot lock %s (%s), so nothing keeps a second trainer out of it", folder, error.strerror)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}")
        file.flush()
        yield
