"""Reads each process's shards of a checkpoint into host memory, and verifies their checksums across processes."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from zerojax.checkpoint import background, checksums, directory
from zerojax.checkpoint.lineage import lineage_of
from zerojax.checkpoint.manifest import ATTACHMENTS, REPAIR, WEIGHTS, Lineage, Manifest
from zerojax.checkpoint.writer import TRANSFER_SECONDS
from zerojax.errors import CheckpointError, format_list
from zerojax.runtime.hosts import Hosts
from zerojax.sharding.transfer import Region

Request = Mapping[str, Mapping[str, Mapping[Region, bool]]]
"""The regions to read, by item and array name.

A region's flag is true on only one of the processes that read it, which answers for the blocks that start in it.
"""

Values = dict[str, dict[str, dict[Region, np.ndarray]]]

_TOPIC = "load a checkpoint"
_BLOCKS_AT_ONCE = 8  # bounds the memory for blocks that are read only to be verified


@dataclasses.dataclass(frozen=True)
class CheckpointReader:
    folder: epath.Path
    manifest: Manifest
    hosts: Hosts

    @classmethod
    def open(cls, path: directory.PathLike, step: int | None, hosts: Hosts, seconds: float) -> "CheckpointReader":
        """The leader picks the step, so that all processes open the same one."""
        root = directory.resolve(path)

        def open_together() -> CheckpointReader:
            with directory.as_checkpoint_error(f"could not load from {root}"):
                folder = root / hosts.from_leader(_TOPIC, lambda: directory.find(root, step).name, seconds)
                return cls(
                    folder, hosts.all_succeed(_TOPIC, lambda: directory.open_folder(folder), TRANSFER_SECONDS), hosts
                )

        return background.submit(open_together).result()

    @classmethod
    def open_alone(cls, path: directory.PathLike, step: int | None) -> "CheckpointReader":
        """For this process only, whatever the others are doing."""
        return cls.open(path, step, Hosts((jax.process_index(),)), seconds=1)

    @property
    def lineage(self) -> Lineage:
        return lineage_of(self.manifest, self.folder.parent)

    def read(self, request: Request) -> Values:
        def read_together() -> Values:
            with directory.as_checkpoint_error(f"could not load {self.folder}"):
                values = self.hosts.all_succeed(_TOPIC, lambda: self._read(request), TRANSFER_SECONDS)
                parts = self.hosts.all_succeed(_TOPIC, lambda: self._own_parts(request, values), TRANSFER_SECONDS)
                self._verify(parts)
                return values

        return background.submit(read_together).result()

    def read_whole(self, item: str, name: str) -> np.ndarray:
        whole = tuple((0, size) for size in self.manifest.arrays[item][name].shape)
        return self.read({item: {name: {whole: self.hosts.is_leader}}})[item][name][whole]

    def attachments(self, prefix: str = "") -> dict[str, bytes]:
        """The attached files whose names start with `prefix`, by the rest of their names. One process may call it."""
        found = {}
        for name, digest in self.manifest.attachments.items():
            if name.startswith(prefix):
                with directory.as_checkpoint_error(f"could not read {(path := self.folder / ATTACHMENTS / name)}"):
                    contents = path.read_bytes()
                if hashlib.sha256(contents).hexdigest() != digest:
                    raise CheckpointError(f"{path} is damaged: its checksum is wrong; {REPAIR}")
                found[name.removeprefix(prefix)] = contents
        return found

    def check_attachments(self) -> None:
        """Raises on every process if one is damaged."""
        with directory.as_checkpoint_error(f"could not load {self.folder}"):
            self.hosts.from_leader("check the attachments", lambda: len(self.attachments()), TRANSFER_SECONDS)

    def _read(self, request: Request) -> Values:
        from zerojax.checkpoint import orbax_io  # Orbax takes a second to import

        values: Values = {}
        for item, regions in request.items():
            records = self.manifest.arrays[item]
            stored = {name: parts for name, parts in regions.items() if math.prod(records[name].shape)}
            values[item] = {}
            for folder, names in self._by_folder(item, stored).items():
                with directory.as_checkpoint_error(f"{folder} is damaged"):
                    for name, read in orbax_io.read(folder, {name: stored[name] for name in names}).items():
                        dtype = jnp.dtype(records[name].dtype)
                        values[item][name] = {region: piece.view(dtype) for region, piece in read.values.items()}
            for name in regions.keys() - stored.keys():
                values[item][name] = dict.fromkeys(
                    regions[name], np.zeros(records[name].shape, jnp.dtype(records[name].dtype))
                )
        return values

    def _by_folder(self, item: str, names: Iterable[str]) -> dict[epath.Path, list[str]]:
        frozen, found = self.manifest.frozen, collections.defaultdict(list)
        shared = set(frozen.paths if frozen and item == WEIGHTS else ())
        for name in names:
            found[self.folder.parent / frozen.folder if frozen and name in shared else self.folder / item].append(name)
        return found

    def _own_parts(self, request: Request, values: Values) -> dict[str, dict[str, int]]:
        """What this process adds to each array's checksum."""

        def own_part(item: str, name: str) -> int:
            record, held = self.manifest.arrays[item][name], values[item][name]
            firsts = [region for region, is_first in request[item][name].items() if is_first]
            if record.shard is None:
                return checksums.sum_of_bits(held[region] for region in firsts)
            blocks = {x: checksums.is_covered(x, held) for x in checksums.blocks_starting_in(firsts, record)}
            part = checksums.hash_blocks((block for block in blocks if blocks[block]), held)
            # In another layout than the one that was saved, a block may reach into the shards of other processes.
            shared = [block for block in blocks if not blocks[block]]
            for start in range(0, len(shared), _BLOCKS_AT_ONCE):
                some = dict.fromkeys(shared[start : start + _BLOCKS_AT_ONCE], True)
                part += checksums.hash_blocks(some, self._read({item: {name: some}})[item][name])
            return part

        return {item: {name: own_part(item, name) for name in named} for item, named in request.items()}

    def _verify(self, own: dict[str, dict[str, int]]) -> None:
        parts = self.hosts.exchange(_TOPIC, own, TRANSFER_SECONDS).values()
        for item, names in own.items():
            records = self.manifest.arrays[item]
            found = {name: checksums.combine((part[item][name] for part in parts), records[name]) for name in names}
            for folder, bad in self._by_folder(item, (x for x in names if found[x] != records[x].checksum)).items():
                raise CheckpointError(
                    f"{folder} is damaged: the checksum of {format_list(bad)} is wrong; "
                    "restore it from a copy, or load an earlier step"
                )
