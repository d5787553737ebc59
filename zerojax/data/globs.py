"""Expands paths, folders and globs into the files that are data."""

import functools
import glob
import itertools
import re
import warnings
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from pathlib import Path

from zerojax.data import cache, remote
from zerojax.data.remote import DataFile, RemoteFile
from zerojax.data.selection import select
from zerojax.errors import ConfigError, format_list

# The trainer leaves one of these in the folder of a run, of its checkpoints and of an export.
_OUTPUT_MARKERS = (".lock-holder", ".for-export", "zerojax.json")
_RUN_FILES = re.compile(
    r"(config|layout)\.json|(metrics|eval)\.jsonl|loss\.png|sample\.txt|checkpoints|tensorboard|profile"
)


def find_files(
    patterns: Sequence[str], key: str, outputs: Sequence[Path] = (), held: Container[Hashable] = ()
) -> list[DataFile]:
    """Returns each file once, however many paths or links lead to it. A file that is named itself is always taken.

    Args:
        key: the config key that `patterns` came from, which is `data.path` or `eval.path`.
        outputs: folders that the run writes to.
        held: the `file_key` of each file of `eval.path`.
    """
    found: dict[Hashable, DataFile] = {}
    links = []
    named = {
        pattern if pattern.startswith(remote.PREFIX) else Path(pattern).expanduser().absolute() for pattern in patterns
    }

    def is_named(file: DataFile) -> bool:
        return file in named or str(file) in named or file_key(file) in held

    for pattern in patterns:
        try:
            for file in _expand(pattern, key, outputs, is_named):
                if found.setdefault(file_key(file), file) != file:
                    links.append(str(file))
        except OSError as error:
            raise ConfigError(f"cannot read {key} {pattern}: {error}; make it readable, or name other files") from None
    if links:
        warnings.warn(f"{key} leads to some files twice, and each is read once: {format_list(links, 3)}", stacklevel=1)
    return list(found.values())


def file_key(path: DataFile) -> Hashable:
    """A value that is equal for all the names of one file or folder."""
    if isinstance(path, RemoteFile):
        return path.key
    status = path.stat()
    return (status.st_dev, status.st_ino, status.st_size) if status.st_ino else path.resolve()


def _expand(
    pattern: str, key: str, outputs: Sequence[Path], is_named: Callable[[DataFile], bool]
) -> Sequence[DataFile]:
    name, path = f"{key} {pattern}", Path(pattern).expanduser()
    found: list[DataFile]
    if pattern.startswith(remote.PREFIX):
        root, listed = remote.list_files(pattern)
        found, matches = _without_remote_outputs(listed), []
    elif re.match(r"\w+://", pattern):
        raise ConfigError(f"cannot read {name}: only local and gs:// paths are read; download the data first")
    else:
        top = path if path.exists() else Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        root, walk = remote.location(top.absolute()), _Walk(top, outputs)
        matches = [path] if path.exists() else sorted(set(walk.matches(str(path))))
        found = list(dict.fromkeys(file.absolute() for match in matches for file in walk.files(match)))
    if not found:
        cause = "it holds no file, apart from what the trainer writes" if matches else "nothing matches it"
        raise ConfigError(f"cannot read {name}: {cause}; give a file, a folder or a glob")
    if remote.location(found[0]) == root:  # the file itself was named
        return found
    return select(found, root, key, pattern, is_named)


def _without_remote_outputs(listed: list[RemoteFile]) -> list[DataFile]:
    """All that the trainer writes to a bucket is checkpoints, each in a folder that is named for its step."""
    steps = {f.key.parent for f in listed if f.name == "manifest.json" and f.key.parent.name.isdigit()}
    return [file for file in listed if steps.isdisjoint(file.key.parents)]


class _Walk:
    """Walks the folders below `root`, without what is hidden or what zerojax has written."""

    def __init__(self, root: Path, outputs: Sequence[Path]) -> None:
        self._around = {root.resolve(), *root.resolve().parents}
        self._root = root
        self._outputs = {folder.expanduser().resolve() for folder in outputs}
        self._is_output_folder = functools.cache(self._check_output_folder)

    def matches(self, pattern: str) -> Iterator[Path]:
        """Like a recursive `glob`, which would follow links that form a cycle almost forever."""
        parts = Path(pattern).parts
        if "**" not in parts:
            yield from map(Path, glob.glob(pattern))  # noqa: PTH207
            return
        split = parts.index("**")
        for top in self.matches(str(Path(*parts[:split]))):
            for folder in filter(Path.is_dir, self._below(top, ())):
                yield from self.matches(str(Path(glob.escape(str(folder)), *parts[split + 1 :])))

    def files(self, match: Path) -> Iterator[Path]:
        between = itertools.takewhile(lambda path: path != self._root, [match, *match.parents])
        for path in () if any(map(self._is_output, between)) else self._below(match, ()):
            if path.is_file():
                yield path
            elif not path.is_dir():
                raise ConfigError(f"{path} is a pipe, a device or a broken link; the data must be in files")

    def _below(self, path: Path, above: tuple[Hashable, ...]) -> Iterator[Path]:
        if not path.is_dir():
            yield path
        elif (key := file_key(path)) not in above:
            yield path
            for child in sorted(path.iterdir()):
                if not child.name.startswith(".") and not self._is_output(child):
                    yield from self._below(child, (*above, key))

    def _is_output(self, path: Path) -> bool:
        if path.is_dir() and self._is_output_folder(path) and path.resolve() not in self._around:
            return True
        # A run's folder may be the data's own, and then only the trainer's files and checkpoints in it are left out.
        is_named_so = _RUN_FILES.fullmatch(path.name) or (path.name.isdigit() and (path / "manifest.json").exists())
        return bool(is_named_so) and self._is_output_folder(path.parent)

    def _check_output_folder(self, folder: Path) -> bool:
        is_marked = any((folder / marker).exists() for marker in _OUTPUT_MARKERS)
        return is_marked or folder.resolve() in self._outputs or cache.is_entry(folder)
