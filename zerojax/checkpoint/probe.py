"""Finds out, before there is anything to lose, whether all processes can save in a folder."""

import contextlib
import time
import uuid

import jax
from etils import epath

from zerojax.checkpoint import directory
from zerojax.errors import CheckpointError
from zerojax.runtime.hosts import Hosts

_PREFIX = ".probe-"
_VISIBLE_SECONDS = 5.0  # a network file system may be slow to show another host's file
_TOPIC = "check the checkpoint folder"


def check_writable_and_shared(path: directory.PathLike, hosts: Hosts, seconds: float) -> None:
    """Each process writes a file in `path`, and looks for those of the others. All raise if one fails."""
    root = directory.resolve(path)
    fix = "set checkpoint.dir to one folder that all hosts share, or to a gs:// path"
    roots = hosts.exchange(_TOPIC, str(root), seconds)
    for process, other in roots.items():
        if other != (first := roots[hosts.processes[0]]):
            raise CheckpointError(f"one process would save in {first}, and process {process} in {other}; {fix}")
    token = hosts.from_leader(_TOPIC, lambda: uuid.uuid4().hex, seconds)
    names = {process: f"{_PREFIX}{token}-{process}" for process in hosts.processes}

    def write() -> None:
        try:
            with directory.as_checkpoint_error(f"cannot write checkpoints in {root}"):
                root.mkdir(parents=True, exist_ok=True)
                directory.write_durably(root / names[jax.process_index()], token.encode())
        except CheckpointError as error:
            raise CheckpointError(f"{error}; free some space, or set checkpoint.dir to a writable folder") from None

    def look() -> None:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while True:
            present = directory.list_names(root)
            if not (unseen := [process for process, name in names.items() if name not in present]):
                return
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"process {jax.process_index()} does not see the file that process {unseen[0]} wrote in {root}, "
                    f"so the hosts do not share that folder; {fix}"
                )
            time.sleep(0.2)

    try:
        hosts.all_succeed(_TOPIC, write, seconds)
        hosts.all_succeed(_TOPIC, look, seconds + _VISIBLE_SECONDS)
    finally:
        _remove_probes(root, None if hosts.is_leader else names[jax.process_index()])


def _remove_probes(root: epath.Path, only: str | None) -> None:
    """The leader also removes those of starts that were killed."""
    with contextlib.suppress(Exception):  # the check's own verdict matters more
        for name in [only] if only else directory.list_names(root):
            if name.startswith(_PREFIX):
                (root / name).unlink(missing_ok=True)
