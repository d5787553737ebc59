"""A cache of folders, each built atomically by the first process that needs it."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from zerojax.data.remote import DataFile, RemoteFile
from zerojax.errors import ConfigError
from zerojax.files.paths import local_folder

_DIGEST = re.compile("[0-9a-f]{24}")


class Entry(NamedTuple):
    folder: Path
    facts: dict[str, Any]  # what its builder returned, and the `sizes` of its files


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "zerojax"


def cached(root: str | None, identity: Any, version: Any, build: Callable[[Path], Any]) -> Entry:
    """Returns a cached folder whose files are whole, first calling `build` to fill it if it does not exist.

    Args:
        root: the cache's folder, or None for the user's default.
        identity: JSON values that name the entry.
        version: JSON values that change when the entry is stale. A new version replaces the entry's older ones.
        build: writes the files into the empty folder that it is given, and may return a dict of JSON values.
    """
    versions = local_folder(root or cache_home(), "data.cache_dir", "name one, or leave it null") / _digest(identity)
    folder = versions / _digest(version)
    if folder.exists():
        return _open(folder)
    try:
        versions.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(versions / ".lock"):  # the operating system releases it if its holder dies
            if not folder.exists():
                _build(folder, build)
    except OSError as error:
        raise ConfigError(
            f"cannot write the token cache {versions}: {error}; set data.cache_dir to another folder"
        ) from None
    return _open(folder)


def _build(folder: Path, build: Callable[[Path], Any]) -> None:
    """Builds in a temporary folder and then renames it to `folder`.

    Some shared file systems lock only within a host, so another host may be building too, and may finish first.
    """
    prefix = f".{socket.gethostname()}-draft-"
    for other in folder.parent.iterdir():
        if other != folder and (other.name.startswith(prefix) or not other.name.startswith(".")):
            shutil.rmtree(other, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
        (draft := Path(scratch) / "draft").mkdir()
        facts = build(draft) or {}
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        (draft / "facts.json").write_text(json.dumps(facts | {"sizes": sizes}))
        for path in draft.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def is_entry(folder: Path) -> bool:
    """Whether `cached` made this folder, which holds the versions of one entry."""
    if not _DIGEST.fullmatch(folder.name):
        return False
    return all(_DIGEST.fullmatch(child.name) or child.name.startswith(".") for child in folder.iterdir())


def _open(folder: Path) -> Entry:
    with contextlib.suppress(OSError, ValueError, KeyError):
        facts = json.loads((folder / "facts.json").read_text())
        if all((folder / name).stat().st_size == size for name, size in facts["sizes"].items()):
            return Entry(folder, facts)
    raise ConfigError(f"the token cache {folder} is damaged; delete that folder, and it will be built again")


def stamp(path: DataFile) -> list[Any]:
    """Values that change whenever the file does, even if its modification time is set back."""
    if isinstance(path, RemoteFile):
        return [path, path.size, path.version]
    status = path.stat()
    return [path, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]
