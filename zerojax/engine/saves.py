"""What an engine remembers from one save or load to the next."""

import concurrent.futures
import contextlib
import uuid
from collections.abc import Mapping
from typing import Any

import jax

from zerojax.checkpoint import snapshot, writer
from zerojax.checkpoint.directory import PathLike
from zerojax.checkpoint.lineage import continued
from zerojax.checkpoint.manifest import Lineage
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.checkpoint.roles import recorded
from zerojax.config import Config
from zerojax.engine.advice import explaining_memory
from zerojax.engine.program import Program
from zerojax.engine.state import State
from zerojax.errors import DeviceMemoryError
from zerojax.params.trees import PyTree
from zerojax.runtime.compat import printing_in_stages
from zerojax.runtime.hosts import Hosts


class Saves:
    """The run's lineage, and the save in progress.

    Attributes:
        last_batch: that of the last step, on which the weights are tried before they become the only checkpoint.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._lineage: Lineage = ()
        self._session: str | None = None  # the processes agree on it when they first save
        self._pending: concurrent.futures.Future[None] | None = None
        self._failed: set[int] = set()  # the steps whose weights have failed their trials
        self.last_batch: PyTree = None

    def save(
        self,
        directory: PathLike,
        program: Program,
        state: State,
        attachments: Mapping[str, bytes],
        keep: int | None,
        overwrite: bool,
        fields: Mapping[str, Any],
    ) -> None:
        """`Engine.save` describes the arguments, and `fields` go into the manifest."""
        self.finish()
        settings, spec, step = self._config.checkpoint, program.spec, int(state.step)
        keep = settings.keep if keep is None and "keep" in settings.model_fields_set else keep
        snapshot.check_keep(keep)
        manifest, items = snapshot.snapshot(
            program.by_record(state),
            spec.by_path,
            spec.mesh,
            attachments,
            step=step,
            lineage=continued(self._lineage, self._session or uuid.uuid4().hex[:16], step),
            config=self._config.model_dump(mode="json"),
            roles=None if spec.roles is None else recorded(spec.roles),
            **fields,
        )
        save = writer.Save(directory, manifest, items, dict(attachments), Hosts.of(spec.mesh), keep, overwrite)
        claim = save.claim(settings.timeout_seconds, is_new_run=not self._lineage)
        if claim.lineage != self._lineage and not claim.is_repeat:
            self._session = claim.lineage[-1][0]
        self._lineage, self._pending = claim.lineage, save.start(dict.fromkeys(self._failed, False))
        if keep == 1 and claim.has_earlier:
            works = self._try_weights(program, state)
            if works:
                self._pending = save.drop_spare(self._pending)
            elif works is not None:
                self._failed.add(step)

    def open(self, directory: PathLike, step: int | None, hosts: Hosts) -> CheckpointReader:
        self.finish()
        reader = CheckpointReader.open(directory, step, hosts, self._config.checkpoint.timeout_seconds)
        reader.check_attachments()
        return reader

    def resume(self, reader: CheckpointReader) -> None:
        """The engine now continues the run of this checkpoint."""
        self._lineage, self._session = reader.lineage, None
        self._failed = {step for step in self._failed if step <= reader.manifest.step}

    def finish(self) -> None:
        """Waits for the save in progress, and raises if it failed."""
        if self._pending is not None:
            concurrent.futures.wait([self._pending])  # if this is interrupted, the save is still there to wait for
            finished, self._pending = self._pending, None
            finished.result()

    def _try_weights(self, program: Program, state: State) -> bool | None:
        """Whether the last batch gives these weights a finite loss and gradient. None if that cannot be tried."""
        arrays = [leaf for leaf in jax.tree.leaves(self.last_batch) if isinstance(leaf, jax.Array)]
        if arrays and not any(array.is_deleted() for array in arrays):
            with (
                jax.set_mesh(program.spec.mesh),
                printing_in_stages(),
                contextlib.suppress(DeviceMemoryError),
                explaining_memory(program, "saving"),
            ):
                return bool(program.trial(state, self.last_batch))
        return None
