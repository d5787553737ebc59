"""Tells local folders from URLs, which `pathlib` would take for a folder with a name such as `s3:`."""

import os
from pathlib import Path

from zerojax.errors import ConfigError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def local_folder(path: PathLike, name: str, fix: str = "name one, and copy it to the bucket afterwards") -> Path:
    """`path` with `~` expanded. If it is a URL, the error calls it `name` and ends with `fix`."""
    if is_remote(path):
        raise ConfigError(f"{name} {path} must be a local folder; {fix}")
    return Path(path).expanduser()
