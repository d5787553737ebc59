"""Saves a checkpoint: the processes agree on a folder, each writes its own shards, and the leader commits."""

import concurrent.futures
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from zerojax.checkpoint import background, checksums, directory, frozen, ownership, retention
from zerojax.checkpoint.manifest import ATTACHMENTS, WEIGHTS, Lineage, Manifest
from zerojax.checkpoint.shards import Pieces
from zerojax.errors import CheckpointError
from zerojax.params.spec import FROZEN
from zerojax.runtime.hosts import Hosts

TRANSFER_SECONDS = 3600.0
"""How long the fastest process waits for the slowest to write or read."""

_log = logging.getLogger("zerojax")

Items = Mapping[str, Mapping[str, Pieces]]
"""The arrays to write, by item (`weights` or `state`) and then by name. Frozen weights may have been written before."""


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

    def start(self, trials: retention.Trials, done: Callable[[Manifest], None]) -> concurrent.futures.Future[None]:
        """Leaves the writing to the background thread, which gives the final manifest to `done`."""

        def write() -> None:
            try:
                with directory.as_checkpoint_error(f"{self._failure}, whose earlier checkpoints are unharmed"):
                    done(self._write(trials))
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
            "parts": {item: {name: own_part(item, name) for name in named} for item, named in self._items.items()},
            "has_blown_up": any(retention.has_blown_up(piece) for each in trained for piece in each.values.values()),
        }
        found = self._hosts.exchange(self._topic, own, TRANSFER_SECONDS).values()
        arrays = {item: dict(records) for item, records in manifest.arrays.items()}
        for item, records in arrays.items():
            for name in self._items[item]:
                checksum = checksums.combine((theirs["parts"][item][name] for theirs in found), records[name])
                records[name] = records[name].model_copy(update={"checksum": checksum})
        return manifest.model_copy(update={"arrays": arrays, "has_blown_up": any(x["has_blown_up"] for x in found)})

    def _write(self, trials: retention.Trials) -> Manifest:
        from zerojax.checkpoint import orbax_io  # Orbax takes a second to import

        root, hosts, topic, shared = self._root, self._hosts, self._topic, self._manifest.frozen
        leader, is_shared_new = hosts.processes[0], bool(shared and not shared.files)

        def by_folder(folder: epath.Path) -> dict[epath.Path, Mapping[str, Pieces]]:
            trees = {folder / item: dict(named) for item, named in self._items.items()}
            if shared and is_shared_new:
                trees[root / shared.folder] = {path: trees[folder / WEIGHTS].pop(path) for path in shared.paths}
            return dict(trees)

        def begin() -> str:
            folder = directory.begin(root, self._manifest.step)
            try:
                for tree in by_folder(folder):
                    orbax_io.create(tree)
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
            trees = by_folder(folder)
            with concurrent.futures.ThreadPoolExecutor(len(trees)) as pool:  # so that their disk waits overlap
                list(pool.map(lambda tree: orbax_io.write(tree, trees[tree], leader), trees))

        def finalize() -> dict[str, int]:
            """Returns the sizes of the shared files."""
            for name, contents in self._attachments.items():
                (folder / ATTACHMENTS / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / ATTACHMENTS / name).write_bytes(contents)
            for tree in by_folder(folder):
                orbax_io.finalize(tree, leader)
            return shared.files or directory.flush(root / shared.folder) if shared else {}

        def commit() -> None:
            is_best = manifest.is_best or ownership.replaces_best(root, manifest)
            directory.commit(folder, manifest.model_copy(update={"is_best": is_best}))

        def clear_up() -> None:
            ownership.set_rivals_aside(folder, manifest, self._overwrite)
            self._prune(trials)

        folder: epath.Path = root / hosts.from_leader(topic, begin, TRANSFER_SECONDS)
        try:
            hosts.all_succeed(topic, write_local_pieces, TRANSFER_SECONDS)
            manifest, files = self._measured(), hosts.from_leader(topic, finalize, TRANSFER_SECONDS)
            manifest = manifest.model_copy(update={"frozen": shared and shared.model_copy(update={"files": files})})
            hosts.from_leader(topic, commit, TRANSFER_SECONDS)
        except Exception:
            if hosts.is_leader and folder not in directory.complete_folders(root).values():
                directory.discard(folder)  # frees the space, in case the disk is full
                frozen.remove_unused(root)
            raise
        hosts.from_leader(topic, clear_up, TRANSFER_SECONDS)
        return manifest

    def _prune(self, trials: retention.Trials) -> None:
        retention.prune(self._root, self._manifest, self._keep, trials, overwrite=self._overwrite)
        frozen.remove_unused(self._root)
