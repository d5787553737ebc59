"""A folder of checkpoints, on a file system or in an object store.

Object stores cannot rename a folder, so a marker file makes a save atomic. The file `4.incomplete` is created
before the folder `4`, and is removed once everything in that folder is durable. It is created again before the
folder is deleted. A folder with a marker is ignored. A folder without one is either complete or damaged.
"""

import contextlib
import itertools
import logging
import os
import pathlib
import re
from collections.abc import Iterator, Mapping

from etils import epath

from zerojax.checkpoint import manifest as manifests
from zerojax.checkpoint.manifest import REPAIR, WEIGHTS, Manifest
from zerojax.errors import CheckpointError, ZerojaxError
from zerojax.files.paths import PathLike, is_remote
from zerojax.runtime.compat import forget_listings

MANIFEST = "manifest.json"
ABANDONED = "abandoned"
_MARKER = ".incomplete"
_NAME = re.compile(r"(0|[1-9]\d*)(?:\.([1-9]\d*))?")  # the step, then its generation: how often it was overwritten
_log = logging.getLogger("zerojax")


def checkpoint_steps(directory: PathLike) -> list[int]:
    """The steps that have a complete checkpoint in `directory`, oldest first."""
    with as_checkpoint_error(f"cannot list {directory}"):
        return list(complete_folders(resolve(directory)))


def read_manifest(directory: PathLike, step: int | None = None) -> Manifest:
    """Returns the manifest of `step`, by default the newest, after checking that its files have the right sizes."""
    with as_checkpoint_error(f"cannot read {directory}"):
        return open_folder(find(resolve(directory), step))


def resolve(directory: PathLike) -> epath.Path:
    """Returns an absolute path. Orbax needs one, and the working directory may change during a background save."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise CheckpointError(f"a checkpoint directory is a path, such as 'checkpoints'; got {directory!r}")
    path = os.fspath(directory).removeprefix("file://")
    if is_remote(path) and not path.startswith("gs://"):  # etils opens other stores too, but Orbax cannot write there
        raise CheckpointError(
            f"the checkpoint directory {path} is neither a local path nor a gs:// path; use one of those, and copy "
            "checkpoints between it and any other store yourself"
        )
    root = epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
    if is_remote(root) and not is_remote(path):  # under /gs, /s3, /az or /hf
        raise CheckpointError(
            f"etils would take the local path {path} for {root}; choose another directory, or a symlink to this one"
        )
    if "\\" in root.as_posix():
        raise CheckpointError(f"{root} has a backslash, which TensorStore takes for a slash; choose another directory")
    return root


def complete_folders(root: epath.Path) -> dict[int, epath.Path]:
    """Returns the newest complete folder of each step, in the order of the steps."""
    return {step: root / name for step, _, name in committed_folders(root)}


def find(root: epath.Path, step: int | None) -> epath.Path:
    folders = complete_folders(root)
    if not folders:
        if (root / MANIFEST).exists():
            hint = f"it is one step's folder, so pass {root.parent}"
        elif complete_folders(root / "checkpoints"):
            hint = f"it is a run's folder, so pass {root / 'checkpoints'}"
        else:
            hint = "pass the directory that was given to save" + ("" if root.exists() else "; this one does not exist")
        raise CheckpointError(f"{root} holds no complete checkpoint; {hint}")
    if step is not None and step not in folders:
        raise CheckpointError(f"{root} holds no checkpoint of step {step!r}; it has steps {list(folders)}")
    return folders[max(folders) if step is None else step]


def open_folder(folder: epath.Path) -> Manifest:
    """Reads a step's manifest, and checks that every file that it lists is there with the right size."""
    if MANIFEST not in list_names(folder):
        raise CheckpointError(f"{folder / MANIFEST} is missing; {REPAIR}")
    manifest = manifests.parse((folder / MANIFEST).read_bytes(), folder / MANIFEST)
    if folder.name.partition(".")[0] != str(manifest.step):
        raise CheckpointError(f"{folder} holds step {manifest.step}; give it its own name back, or move it away")
    if fault := first_fault(folder, manifest.files):
        raise CheckpointError(f"{fault}; {REPAIR}")
    if (frozen := manifest.frozen) and (fault := first_fault(folder.parent / frozen.folder, frozen.files)):
        raise CheckpointError(
            f"{folder} keeps its frozen weights in the folder {frozen.folder} beside it, and {fault}; copy that folder "
            "from where the checkpoint was saved"
        )
    return manifest


def first_fault(folder: epath.Path, sizes: Mapping[str, int]) -> str | None:
    """Says which of the files is missing, or has another size."""
    if folder.name not in list_names(folder.parent):
        return f"{folder} is missing"
    found = _file_sizes(folder)
    for name, size in sizes.items():
        if found.get(name) != size:
            return f"{folder / name} " + (f"has {found[name]} bytes, not {size}" if name in found else "is missing")
    return None


def begin(root: epath.Path, step: int) -> epath.Path:
    """Creates a folder for `step`, marked as incomplete. An earlier save of that step stays until the commit."""
    root.mkdir(parents=True, exist_ok=True)
    for marker in list_names(root):  # left by interrupted saves and deletions
        if marker.endswith(_MARKER) and _NAME.fullmatch(name := marker.removesuffix(_MARKER)):
            discard(root / name)
    earlier = [generation for other, generation, _ in committed_folders(root) if other == step]
    taken = list_names(root)  # includes the user's own files
    names = (
        f"{step}.{generation}" if generation else str(step) for generation in itertools.count(max(earlier, default=0))
    )
    folder = root / next(name for name in names if name not in taken)
    write_durably(_marker(folder), b"")
    folder.mkdir()
    return folder


def has_marker(folder: epath.Path) -> bool:
    """Whether this process sees the marker that `begin` wrote. An object store would not show the empty folder."""
    return _marker(folder).name in list_names(folder.parent)


def commit(folder: epath.Path, manifest: Manifest) -> None:
    """Flushes the folder to disk, writes its manifest, and removes the marker, which makes the checkpoint visible."""
    write_durably(folder / MANIFEST, manifests.serialize(manifest.model_copy(update={"files": flush(folder)})))
    _marker(folder).unlink()
    _sync(folder.parent)


def flush(folder: epath.Path) -> dict[str, int]:
    """Makes all in `folder` durable, and returns the size of each file."""
    sizes = _file_sizes(folder)
    if not is_remote(folder):
        parents = {str(parent) for file in sizes for parent in epath.Path(file).parents}
        for name in [*sizes, *parents]:
            _sync(folder / name)
    return sizes


def abandon_after(root: epath.Path, step: int) -> list[epath.Path]:
    """Abandons the checkpoints after `step`, and returns their folders."""
    later = [root / name for other, _, name in committed_folders(root) if other > step]
    for folder in later:
        abandon(folder, f"The run went back to step {step}.")
    return later


def abandon(folder: epath.Path, reason: str) -> None:
    """Marks a checkpoint so that it is neither loaded nor removed."""
    write_durably(folder / ABANDONED, f"{reason} This folder can be deleted.\n".encode())


def discard(folder: epath.Path) -> None:
    """Deletes a step's folder, or unlinks it if it is a symlink. A failure harms no checkpoint, so it only warns."""
    try:
        if not has_marker(folder):
            write_durably(_marker(folder), b"")
        if not is_remote(folder) and pathlib.Path(folder).is_symlink():
            pathlib.Path(folder).unlink()
        elif folder.exists():
            folder.rmtree()
        _marker(folder).unlink()
    except Exception as error:
        _log.warning("could not remove %s: %s", folder, error)


@contextlib.contextmanager
def as_checkpoint_error(context: str) -> Iterator[None]:
    """Turns the various exceptions of file systems, object stores and TensorStore into a `CheckpointError`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
        raise CheckpointError(f"{context}: {cause}") from None if isinstance(error, ZerojaxError) else error


def committed_folders(root: epath.Path) -> list[tuple[int, int, str]]:
    """Returns `(step, generation, name)` for each checkpoint folder that has no marker, oldest first."""
    names = list_names(root)
    matches = (match for name in names if name + _MARKER not in names and (match := _NAME.fullmatch(name)))
    return sorted((int(match[1]), int(match[2] or 0), match[0]) for match in matches if _is_checkpoint(root / match[0]))


def _is_checkpoint(folder: epath.Path) -> bool:
    """Tells a checkpoint, even a damaged one, from an abandoned one and from a user's folder named by a number."""
    has_parts = (folder / MANIFEST).exists() or (folder / WEIGHTS / "_METADATA").exists()
    return has_parts and not (folder / ABANDONED).exists()


def list_names(root: epath.Path) -> set[str]:
    forget_listings(root)
    return {path.name for path in root.iterdir()} if root.is_dir() else set()


def _marker(folder: epath.Path) -> epath.Path:
    return folder.parent / (folder.name + _MARKER)


def _file_sizes(folder: epath.Path) -> dict[str, int]:
    def below(parent: epath.Path, prefix: str) -> Iterator[tuple[str, int]]:
        for path in parent.iterdir():  # `walk` loses the gs:// of its paths
            if not (status := path.stat()).is_directory:
                yield prefix + path.name, status.length
            elif path != parent:
                yield from below(path, f"{prefix}{path.name}/")

    forget_listings(folder)
    return dict(sorted(below(folder, "")))


def write_durably(path: epath.Path, contents: bytes) -> None:
    path.write_bytes(contents)
    _sync(path)
    _sync(path.parent)


def _sync(path: epath.Path) -> None:
    """Flushes a file, or a folder's entries, to disk. Writes to an object store are already durable."""
    if not is_remote(path) and os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
