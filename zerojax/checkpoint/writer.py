"""Saves a checkpoint: the processes agree on a folder, each writes its own shards, and the leader commits."""

import concurrent.futures
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from zerojax.checkpoint import background, checksums, directory, ownership, retention
from zerojax.checkpoint.manifest import ATTACHMENTS, WEIGHTS, Lineage, Manifest
from zerojax.checkpoint.shards import Pieces
from zerojax.errors import CheckpointError
from zerojax.params.spec import FROZEN
from zerojax.runtime.hosts import Hosts

TRANSFER_SECONDS = 3600.0
"""How long the fastest process waits for the slowest to write or read."""

_log = logging.getLogger("zerojax")

Items = Mapping[str, Mapping[str, Pieces]]
"""The arrays to save, by item (`weights` or `state`) and then by name."""


class Claim(NamedTuple):
    """What the processes have agreed on before they write."""

    lineage: Lineage
    is_repeat: bool  # whether it is that of a checkpoint which holds this very state
    has_earlier: bool  # whether the folder has checkpoints of earlier steps


class Save:
    """One save. Every process calls `claim` and then `start`."""

    def __init__(
        self,
        path: directory.PathLike,
        manifest: Manifest,
        items: Items,
        attachments: Mapping[str, bytes],
        hosts: Hosts,
        keep: int | None,
        overwrite: bool,
    ) -> None:
        self._root, self._manifest, self._items = directory.resolve(path), manifest, items
        self._attachments, self._hosts, self._keep, self._overwrite = attachments, hosts, keep, overwrite
        self._topic = f"save step {manifest.step}"
        self._failure = f"could not save step {manifest.step} in {self._root}"

    def claim(self, seconds: float, *, is_new_run: bool) -> Claim:
        """Checks that the save can begin, waiting up to `seconds` for the other processes to make the same call."""
        return background.submit(lambda: self._claim(seconds, is_new_run)).result()

    def start(self, trials: retention.Trials) -> concurrent.futures.Future[None]:
        """Leaves the writing to the background thread."""

        def write() -> None:
            try:
                with directory.as_checkpoint_error(f"{self._failure}, whose earlier checkpoints are unharmed"):
                    self._write(trials)
            except CheckpointError as error:
                _log.error("%s", error)  # the caller may not look at the future until much later
                raise

        return background.submit(write)

    def drop_spare(self, written: concurrent.futures.Future[None]) -> concurrent.futures.Future[None]:
        """Prunes again, now that the saved weights are known to work."""

        def prune() -> None:
            written.result()
            with directory.as_checkpoint_error(f"could not remove the older checkpoints in {self._root}"):
                self._hosts.from_leader(self._topic, lambda: self._prune({self._manifest.step: True}), TRANSFER_SECONDS)

        return background.submit(prune)

    def _claim(self, seconds: float, is_new_run: bool) -> Claim:
        root, hosts, topic = self._root, self._hosts, self._topic

        def look() -> list[Any]:
            root.mkdir(parents=True, exist_ok=True)
            other = ownership.possible_repeat(root, self._manifest) if is_new_run else None
            return [self._manifest.lineage, other and other.model_dump()]

        def check() -> bool:
            if not self._overwrite:
                ownership.check_target(root, self._manifest)
            return any(step < self._manifest.step for step in directory.complete_folders(root))

        with directory.as_checkpoint_error(self._failure):
            roots = hosts.exchange(topic, str(root), seconds)
            if len(set(roots.values())) > 1:
                raise CheckpointError(f"{self._failure}: the processes name different directories, {roots}")
            lineage, fields = hosts.from_leader(topic, look, seconds)
            # An engine that has reached the very state of a checkpoint is as good as one that has loaded it.
            is_repeat = bool(fields) and Manifest.model_validate(fields).arrays == self._measured().arrays
            lineage = tuple(map(tuple, fields["lineage"] if is_repeat else lineage))
            self._manifest = self._manifest.model_copy(update={"lineage": lineage})
            return Claim(lineage, is_repeat, hosts.from_leader(topic, check, seconds))

    def _measured(self) -> Manifest:
        """The manifest with what only a pass over every process's values can tell."""
        manifest = self._manifest

        def own_part(item: str, name: str) -> int:
            values = self._items[item][name].values
            return checksums.hash_blocks(checksums.blocks_starting_in(values, manifest.arrays[item][name]), values)

        trained = (self._items[WEIGHTS][path] for path, how in manifest.training.items() if how.group != FROZEN)
        own = {
            "parts": {item: {name: own_part(item, name) for name in named} for item, named in manifest.arrays.items()},
            "has_blown_up": any(retention.has_blown_up(piece) for each in trained for piece in each.values.values()),
        }
        found = self._hosts.exchange(self._topic, own, TRANSFER_SECONDS).values()
        arrays = {item: dict(records) for item, records in manifest.arrays.items()}
        for item, records in arrays.items():
            for name, record in records.items():
                checksum = checksums.combine((theirs["parts"][item][name] for theirs in found), record)
                records[name] = record.model_copy(update={"checksum": checksum})
        return manifest.model_copy(update={"arrays": arrays, "has_blown_up": any(x["has_blown_up"] for x in found)})

    def _write(self, trials: retention.Trials) -> None:
        from zerojax.checkpoint import orbax_io  # Orbax takes a second to import

        root, items, hosts, topic = self._root, self._items, self._hosts, self._topic
        leader = hosts.processes[0]

        def begin() -> str:
            folder = directory.begin(root, self._manifest.step)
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
            for name, contents in self._attachments.items():
                (folder / ATTACHMENTS / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / ATTACHMENTS / name).write_bytes(contents)
            for item in items:
                orbax_io.finalize(folder / item, leader)
            is_best = manifest.is_best or ownership.replaces_best(root, manifest)
            directory.commit(folder, manifest.model_copy(update={"is_best": is_best}))

        def clear_up() -> None:
            ownership.set_rivals_aside(folder, manifest, self._overwrite)
            self._prune(trials)

        folder: epath.Path = root / hosts.from_leader(topic, begin, TRANSFER_SECONDS)
        try:
            hosts.all_succeed(topic, write_local_pieces, TRANSFER_SECONDS)
            manifest = self._measured()
            hosts.from_leader(topic, commit, TRANSFER_SECONDS)
        except Exception:
            if hosts.is_leader and folder not in directory.complete_folders(root).values():
                directory.discard(folder)  # frees the space, in case the disk is full
            raise
        hosts.from_leader(topic, clear_up, TRANSFER_SECONDS)

    def _prune(self, trials: retention.Trials) -> None:
        retention.prune(self._root, self._manifest, self._keep, trials, overwrite=self._overwrite)
