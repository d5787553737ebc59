"""Files in a `gs://` bucket, which are listed and read through fsspec."""

import contextlib
import dataclasses
import glob
import io
import itertools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

import fsspec

PREFIX = "gs://"
_REQUEST_BYTES = 2**22
_VERSION_KEYS = ("generation", "crc32c", "etag", "mtime")  # a bucket changes these when an object is written


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    """One version of an object, with as much of `Path`'s interface as reading it takes."""

    key: PurePosixPath  # the bucket, and the object's name in it
    size: int
    version: str

    def __str__(self) -> str:
        return f"{PREFIX}{self.key}"

    @property
    def name(self) -> str:
        return self.key.name

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BufferedReader(_Ranges(None, str(self.key), size=self.size, cache_type="none"), _REQUEST_BYTES)


DataFile = Path | RemoteFile


def size_of(file: DataFile) -> int:
    return file.size if isinstance(file, RemoteFile) else file.stat().st_size


def location(file: DataFile) -> PurePosixPath:
    """An absolute path, so that files in buckets and on disk have folders in common."""
    return PurePosixPath("/gs:", file.key) if isinstance(file, RemoteFile) else PurePosixPath(file)


def list_files(pattern: str) -> tuple[PurePosixPath, list[RemoteFile]]:
    """Returns the `location` that a file, folder or glob starts from, and its files in the order of a local walk."""
    path = PurePosixPath(pattern.removeprefix(PREFIX))
    root = PurePosixPath(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    if not root.parts:
        raise OSError(f"it names no bucket, as {PREFIX}bucket/folder does")
    with _bucket() as bucket:
        bucket.invalidate_cache()
        if bucket.isfile(str(path)):
            return PurePosixPath("/gs:", path), [_file(bucket.info(str(path)))]
        matches = bucket.glob(str(path), detail=True) if root != path else {str(path): {"type": "directory"}}
        listed = [
            info
            for name, match in matches.items()
            for info in ([match] if match["type"] == "file" else bucket.find(name, detail=True).values())
        ]
    # The console makes a folder as an empty object whose name ends in a slash.
    found = {_file(info) for info in listed if info["type"] == "file" and not info["name"].endswith("/")}
    visible = [file for file in found if not any(part.startswith(".") for part in file.key.parts[len(root.parts) :])]
    return PurePosixPath("/gs:", root), sorted(visible, key=lambda file: file.key.parts)


def _file(info: dict[str, Any]) -> RemoteFile:
    version = " ".join(str(info.get(key)) for key in _VERSION_KEYS)
    return RemoteFile(PurePosixPath(info["name"]), info["size"], version)


@contextlib.contextmanager
def _bucket() -> Iterator[Any]:
    """Yields the file system, and raises whatever goes wrong in it as an `OSError`."""
    try:
        yield fsspec.filesystem("gs")
    except Exception as error:  # those of gcsfs, aiohttp and Google's credentials share no narrower class
        raise OSError(f"{type(error).__name__}: {error}") from None


class _Ranges(fsspec.spec.AbstractBufferedFile):
    """fsspec's file, whose requests fail with an `OSError`, also if the object has shrunk since it was listed."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        with _bucket() as bucket:
            contents = bucket.cat_file(self.path, start=start, end=end)
        if len(contents) != end - start:
            raise OSError("its size is no longer the one that the bucket listed")
        return contents
