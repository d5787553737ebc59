"""Folders that are built once from some inputs, whole or not at all, by whichever process comes first."""

import hashlib
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from zerojax.errors import ConfigError


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "zerojax"


def cached(root: str | None, identity: Any, version: Any, build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this `identity`. A new `version` of it replaces the earlier ones."""
    shelf = Path(root or cache_home()).expanduser() / _digest(identity)
    folder = shelf / _digest(version)
    if folder.exists():
        return folder
    try:
        shelf.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(shelf / ".lock"):  # the system frees it when its holder dies
            if not folder.exists():
                _build(folder, build)
    except OSError as error:
        raise ConfigError(
            f"cannot write the token cache {shelf}: {error}; set data.cache_dir to another folder"
        ) from None
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    """Some shared file systems lock only within a host, so another host's draft may be live, and may finish first."""
    prefix = f".{socket.gethostname()}-draft-"
    for other in folder.parent.iterdir():
        if other != folder and (other.name.startswith(prefix) or not other.name.startswith(".")):
            shutil.rmtree(other, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        (draft := Path(scratch) / "draft").mkdir()
        build(draft)
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]
