"""Reads each process's shards of a checkpoint into host memory, and verifies their checksums across processes."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from zerojax.checkpoint import background, directory
from zerojax.checkpoint.manifest import ATTACHMENTS, REPAIR, Manifest
from zerojax.checkpoint.pieces import checksum, combine_checksums
from zerojax.checkpoint.writer import TRANSFER_SECONDS
from zerojax.errors import CheckpointError, format_list
from zerojax.hosts import Hosts
from zerojax.sharding.transfer import Region

Request = Mapping[str, Mapping[str, Mapping[Region, bool]]]
"""The regions to read, by item and array name.

A region's flag is true on only one of the processes that read it, which is the one that adds it to the checksum.
"""

Values = dict[str, dict[str, dict[Region, np.ndarray]]]

_TOPIC = "load a checkpoint"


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

    def read(self, request: Request) -> Values:
        def read_together() -> Values:
            with directory.as_checkpoint_error(f"could not load {self.folder}"):
                values = self.hosts.all_succeed(_TOPIC, lambda: self._read(request), TRANSFER_SECONDS)
                self._verify(request, values)
                return values

        return background.submit(read_together).result()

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

    def _read(self, request: Request) -> Values:
        from zerojax.checkpoint import orbax_io  # Orbax takes a second to import

        values: Values = {}
        for item, regions in request.items():
            records = self.manifest.arrays[item]
            stored = {name: parts for name, parts in regions.items() if math.prod(records[name].shape)}
            with directory.as_checkpoint_error(f"{self.folder / item} is damaged"):
                values[item] = {
                    name: {region: piece.view(jnp.dtype(records[name].dtype)) for region, piece in read.values.items()}
                    for name, read in orbax_io.read(self.folder / item, stored).items()
                }
            for name in regions.keys() - stored.keys():
                values[item][name] = dict.fromkeys(
                    regions[name], np.zeros(records[name].shape, jnp.dtype(records[name].dtype))
                )
        return values

    def _verify(self, request: Request, values: Values) -> None:
        local_checksums = {
            item: {
                name: checksum(values[item][name][region] for region, is_first in parts.items() if is_first)
                for name, parts in regions.items()
            }
            for item, regions in request.items()
        }
        checksums = list(self.hosts.exchange(_TOPIC, local_checksums, TRANSFER_SECONDS).values())
        for item, names in local_checksums.items():
            records = self.manifest.arrays[item]
            if bad := [name for name in names if combine_checksums(checksums, item, name) != records[name].checksum]:
                raise CheckpointError(
                    f"{self.folder / item} is damaged: the checksum of {format_list(bad)} is wrong; "
                    "restore it from a copy, or load an earlier step"
                )
