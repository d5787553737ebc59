"""What an engine remembers from one save or load to the next."""

import concurrent.futures
import contextlib
import functools
import uuid
from collections.abc import Mapping
from typing import Any

import jax

from zerojax.checkpoint import directory as directories
from zerojax.checkpoint import frozen, snapshot, writer
from zerojax.checkpoint.directory import PathLike
from zerojax.checkpoint.forms import adapter_records, quantised_records, saved_forms
from zerojax.checkpoint.lineage import continued
from zerojax.checkpoint.manifest import WEIGHTS, ArrayRecord, FrozenRecord, Lineage, Manifest
from zerojax.checkpoint.reader import CheckpointReader
from zerojax.checkpoint.roles import recorded
from zerojax.config import Config
from zerojax.engine.advice import explaining_memory
from zerojax.engine.program import Program
from zerojax.engine.state import State
from zerojax.errors import DeviceMemoryError
from zerojax.params.spec import FROZEN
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
        self._with_frozen: dict[str, Manifest] = {}  # by directory, a checkpoint with the present frozen weights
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
        root = str(directories.resolve(directory))
        shared, written = self._share_frozen(root, program, f"save step {step}")
        architecture = spec.adapter.architecture
        manifest, items = snapshot.snapshot(
            program.by_record(state),
            spec.by_path,
            spec.mesh,
            attachments,
            written=written,
            frozen=shared,
            adapters=adapter_records(spec.additions.adapters),
            references=spec.additions.references,
            quantised=quantised_records(spec.quantised),
            architecture=architecture and architecture.model_dump(mode="json"),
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
        remember = functools.partial(self._with_frozen.__setitem__, root)
        self._lineage, self._pending = claim.lineage, save.start(dict.fromkeys(self._failed, False), remember)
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
        self._with_frozen = {str(reader.folder.parent): reader.manifest}

    def forget_frozen(self) -> None:
        """The frozen weights have changed, so the next save writes them again."""
        self._with_frozen = {}

    def finish(self) -> None:
        """Waits for the save in progress, and raises if it failed."""
        if self._pending is not None:
            concurrent.futures.wait([self._pending])  # if this is interrupted, the save is still there to wait for
            finished, self._pending = self._pending, None
            finished.result()

    def _share_frozen(
        self, root: str, program: Program, topic: str
    ) -> tuple[FrozenRecord | None, dict[str, ArrayRecord]]:
        """The folder for the frozen weights, and their records if it has them already."""
        spec, changing = program.spec, program.findings.written if program.findings else ()
        params = {path: x for path, x in spec.by_path.items() if x.update.group == FROZEN and path not in changing}
        if not params:
            return None, {}
        known, earlier = self._with_frozen.get(root), None
        if known and known.frozen and set(known.frozen.paths) == params.keys() and saved_forms(known) == spec.quantised:
            records = {path: known.arrays[WEIGHTS][path] for path in params}
            earlier = known.frozen if all(records[x].dtype == params[x].dtype.name for x in params) else None

        def choose() -> str:
            is_there = earlier and frozen.is_whole(directories.resolve(root), earlier)
            return earlier.folder if earlier and is_there else frozen.new_name()

        with directories.as_checkpoint_error(f"could not {topic} in {root}"):
            name = Hosts.of(spec.mesh).from_leader(topic, choose, self._config.checkpoint.timeout_seconds)
        if earlier and name == earlier.folder:
            return earlier, records
        return FrozenRecord(folder=name, paths=tuple(params)), {}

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
