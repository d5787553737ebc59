"""Saves a checkpoint: the processes agree on a folder, each writes its own shards, and the leader commits."""

import concurrent.futures
import logging
from collections.abc import Mapping

import jax
from etils import epath

from zerojax.checkpoint import background, directory, retention
from zerojax.checkpoint.manifest import ATTACHMENTS, WEIGHTS, Manifest, differences
from zerojax.checkpoint.pieces import Pieces, checksum, combine_checksums
from zerojax.errors import CheckpointError, format_list
from zerojax.hosts import Hosts

TRANSFER_SECONDS = 3600.0
"""How long the fastest process waits for the slowest to write or read."""

_RUN_IDENTITY_SECTIONS = ("seed", "optimizer", "schedule", "model")
_log = logging.getLogger("zerojax")

Items = Mapping[str, Mapping[str, Pieces]]
"""The arrays to save, by item (`weights` or `state`) and then by name."""


def save(
    path: directory.PathLike,
    manifest: Manifest,
    items: Items,
    attachments: Mapping[str, bytes],
    hosts: Hosts,
    *,
    keep: int | None,
    overwrite: bool,
    seconds: float,
) -> concurrent.futures.Future[None]:
    """Checks that the save can begin, and leaves the writing to the background thread.

    Args:
        seconds: how long to wait for the other processes to make the same call.
    """
    root, topic = directory.resolve(path), f"save step {manifest.step}"
    failure = f"could not save step {manifest.step} in {root}"

    def check() -> None:
        with directory.as_checkpoint_error(failure):
            roots = hosts.exchange(topic, str(root), seconds)
            if len(set(roots.values())) > 1:
                raise CheckpointError(f"{failure}: the processes name different directories, {roots}")
            hosts.from_leader(topic, lambda: _check_target(root, manifest, overwrite), seconds)

    def write() -> None:
        try:
            with directory.as_checkpoint_error(f"{failure}, whose earlier checkpoints are unharmed"):
                _write(root, manifest, items, attachments, hosts, keep, topic)
        except CheckpointError as error:
            _log.error("%s", error)  # the caller may not look at the future until much later
            raise

    background.submit(check).result()
    return background.submit(write)


def _check_target(root: epath.Path, manifest: Manifest, overwrite: bool) -> None:
    """Refuses to overwrite another run's step, or to save beside another model's steps, which `keep` would delete."""
    root.mkdir(parents=True, exist_ok=True)
    folders = directory.complete_folders(root)
    if overwrite or not folders:
        return
    fix = "choose another directory, or pass overwrite=True"
    for step in {max(folders), manifest.step} & folders.keys():
        try:
            other = directory.open_folder(folders[step])
        except CheckpointError as error:
            if step == manifest.step:
                raise CheckpointError(
                    f"{folders[step]} exists and is not a readable checkpoint ({error}); {fix}"
                ) from None
            continue
        if changes := differences(other.arrays[WEIGHTS], manifest.arrays[WEIGHTS], WEIGHTS):
            raise CheckpointError(f"{root} holds checkpoints of another model ({'; '.join(changes)}); {fix}")
        changed = [
            section for section in _RUN_IDENTITY_SECTIONS if other.config.get(section) != manifest.config.get(section)
        ]
        if step == manifest.step and changed:
            raise CheckpointError(f"{root} holds step {step} of a run that differs in {format_list(changed)}; {fix}")
    if max(folders) > manifest.step:
        _log.warning("saving step %d in %s, but load will choose its step %d", manifest.step, root, max(folders))


def _write(
    root: epath.Path,
    manifest: Manifest,
    items: Items,
    attachments: Mapping[str, bytes],
    hosts: Hosts,
    keep: int | None,
    topic: str,
) -> None:
    from zerojax.checkpoint import orbax_io  # Orbax takes a second to import

    leader = hosts.processes[0]

    def begin() -> str:
        folder = directory.begin(root, manifest.step)
        try:
            for item in items:
                orbax_io.create(folder / item)
        except Exception:
            directory.discard(folder)
            raise
        return folder.name

    def write_local_pieces() -> None:
        if not directory.has_marker(folder):
            raise CheckpointError(
                f"process {jax.process_index()} does not see {folder}, which process {leader} made; "
                "checkpoints need a file system that all hosts share, or a gs:// path"
            )
        with concurrent.futures.ThreadPoolExecutor(len(items)) as pool:  # so that the items' disk waits overlap
            list(pool.map(lambda item: orbax_io.write(folder / item, items[item], leader), items))

    def commit() -> None:
        for name, contents in attachments.items():
            (folder / ATTACHMENTS / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / ATTACHMENTS / name).write_bytes(contents)
        for item in items:
            orbax_io.finalize(folder / item, leader)
        records = {
            item: {
                name: r.model_copy(update={"checksum": combine_checksums(checksums, item, name)})
                for name, r in arrays.items()
            }
            for item, arrays in manifest.arrays.items()
        }
        directory.commit(folder, manifest.model_copy(update={"arrays": records}))

    folder = root / hosts.from_leader(topic, begin, TRANSFER_SECONDS)
    try:
        hosts.all_succeed(topic, write_local_pieces, TRANSFER_SECONDS)
        local_checksums = {
            item: {name: checksum(p.values.values()) for name, p in arrays.items()} for item, arrays in items.items()
        }
        checksums = list(hosts.exchange(topic, local_checksums, TRANSFER_SECONDS).values())
        hosts.from_leader(topic, commit, TRANSFER_SECONDS)
    except Exception:
        if hosts.is_leader and folder not in directory.complete_folders(root).values():
            directory.discard(folder)  # frees the space, in case the disk is full
        raise
    hosts.from_leader(topic, lambda: retention.prune(root, manifest.step, keep), TRANSFER_SECONDS)
