"""`Engine` holds the training state and delegates."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from zerojax.checkpoint.adapters_file import read_adapters
from zerojax.checkpoint.directory import PathLike
from zerojax.checkpoint.names import Selection
from zerojax.config import Config
from zerojax.engine import batches
from zerojax.engine.additions import check_merge, check_none_is_lost
from zerojax.engine.advice import explaining_memory
from zerojax.engine.loading import load_checkpoint, spec_for_adapters
from zerojax.engine.program import Program
from zerojax.engine.residence import LiveState
from zerojax.engine.saves import Saves
from zerojax.engine.skips import SkipWatch
from zerojax.engine.state import State, weights_of
from zerojax.engine.summary import Summary, summarize
from zerojax.errors import ConfigError
from zerojax.metrics import over_batches, without_kinds
from zerojax.params.adapters import ModelArrays
from zerojax.params.copies import Params, checked_values, with_values
from zerojax.params.spec import UpdateSpec
from zerojax.params.trees import PyTree
from zerojax.pipeline.schedules import Schedule
from zerojax.runtime.compat import is_tracing, printing_in_stages
from zerojax.runtime.hosts import Hosts
from zerojax.runtime.interrupts import uninterrupted


class Engine:
    """A model in training. Make one with `zerojax.initialize`."""

    def __init__(self, program: Program, state: State, config: Config) -> None:
        self._config = config
        self._program = program
        self._live = LiveState(state)
        self._rows_seen = 0
        self._shapes_run: set[tuple[Any, ...]] = set()  # of the batches that a step has been seen to fit for
        self._skips = self._new_watch()
        self._saves = Saves(config)
        self._views: weakref.WeakValueDictionary[bool, Params] = weakref.WeakValueDictionary()  # by whether averaged

    def step(self, batch: PyTree) -> dict[str, Any]:
        """One update from a pytree of arrays with rows first: the global batch, or this process's rows.

        The batch may also hold scalars and `zerojax.Shared` trees, which the loss gets whole.
        Returns `loss`, `grad_norm` (before clipping), `lr`, `skipped`, `step` and the loss's metrics,
        as arrays that may still be in the making: this waits for the previous step, and for its own only
        if the batch has new shapes, to see that it fits in memory.
        A non-finite gradient or a count of zero skips the update.

        Raises:
            DivergedError: if the last `optimizer.max_skipped_steps` steps were all skipped.
            DeviceMemoryError: if a device runs out of memory, after which the state may be lost.
        """
        self._saves.last_batch = None  # frees its memory
        with jax.set_mesh(self.mesh), explaining_memory(self._program, "placing a batch"):
            batch = self._saves.last_batch = self._place_for_training(batch)
        rows, shapes = batches.count_rows(batch), tuple(leaf.shape for leaf in jax.tree.leaves(batch))
        with explaining_memory(self._program, "running a step", rows):
            if self._skips.may_stop_the_run:
                self._skips.follow(None)
            with jax.set_mesh(self.mesh), printing_in_stages(), uninterrupted():
                self._detach_params()
                state = self._live.in_running_order(self._program.arrays, self._program.inspection.residence)
                self._live.arrays, metrics, health = self._program.step(state, batch)
                self._rows_seen += rows
            self._skips.follow(health)  # only now, so that the devices go from one step straight to the next
            if shapes not in self._shapes_run:
                health.skipped.block_until_ready()
                self._shapes_run.add(shapes)
        return metrics

    def evaluate(self, batch: PyTree, *, ema: bool = False) -> dict[str, Any]:
        """`loss`, `count` and metrics from `eval_fn`, with modules in evaluation mode. Changes nothing.

        With `ema`, the loss gets the moving average of the weights.
        """
        return without_kinds(self._evaluate(batch, ema))

    def evaluate_all(self, batches: Iterable[PyTree], *, ema: bool = False) -> dict[str, Any]:
        """What `evaluate` would give for all these batches as one, as NumPy values. They may differ in size."""
        return over_batches(jax.device_get(self._evaluate(batch, ema)) for batch in batches)

    def lower(self, batch: PyTree) -> jax.stages.Lowered:
        """The step for batches like `batch`, which may hold `jax.ShapeDtypeStruct`s."""
        with jax.set_mesh(self.mesh), printing_in_stages():
            batch = self._place_for_training(batch)
            return self._program.step.lower(self._program.abstract_state, batch)

    def summary(self, batch: PyTree = None) -> Summary:
        """A table of each leaf's shape, group, rate and placement, with bytes per device.

        Args:
            batch: as for `lower`. The loss is then read as the first step would read it, so that the summary can show
                its layers, its kernels, the matrices that Muon trains and how the tensor axis splits it. Under
                `layers.remat: auto` the step is compiled too, to show what it keeps.
        """
        if batch is not None:
            with jax.set_mesh(self.mesh):
                batch = self._place_for_training(batch)
                program = self._program
                (program.step.lower if program.spec.remat == "auto" else program.jit_step().trace)(
                    program.abstract_state, batch
                )
        return summarize(self._program)

    def save(
        self,
        directory: PathLike,
        *,
        keep: int | None = None,
        extra: Any = None,
        attachments: Mapping[str, bytes] | None = None,
        best: bool = False,
        interim: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Copies the state to host memory, and writes it as this step's checkpoint in the background.

        Every process must call it. It first waits for the previous save, and raises if that failed.

        Args:
            directory: a local path or a `gs://` one, which holds a folder for each step.
            keep: how many of the newest steps to keep; by default `checkpoint.keep` if the config sets it, else all.
            extra: anything that JSON can hold, scalar arrays too, for `zerojax.read_manifest(directory).extra`.
            attachments: files to keep in the checkpoint's `attachments` folder, by name. Process 0's are written.
            best: marks it as the best so far, so that it is kept until a later one is marked.
            interim: leaves it out of the count of `keep`, so that it displaces no other and the next save removes it.
            overwrite: allows a directory with another run's checkpoints, which may then be replaced and pruned.
        """
        fields = {"rows_seen": self._rows_seen, "extra": extra, "is_best": bool(best), "is_interim": bool(interim)}
        self._saves.save(directory, self._program, self._state, attachments or {}, keep, overwrite, fields)

    def wait(self) -> None:
        """Waits for the last save and the last step.

        Raises:
            CheckpointError: if the save failed.
        """
        self._saves.finish()
        self._skips.follow(None)

    def load(
        self,
        directory: PathLike,
        step: int | None = None,
        *,
        weights_only: bool = False,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
    ) -> int:
        """Loads a checkpoint saved under any layout, by default the newest, and returns its step.

        Every process must call it. Given an export of a model's adapters by path, it loads just those.

        Args:
            weights_only: loads the parameters and the model's state, and leaves the optimizer, the step and the data
                position as they are. The next two need it.
            strict: if false, loads the weights whose paths and shapes match, and logs a warning that lists the rest.
            rename: replaces prefixes of the saved paths, as in `{"old/": "new/"}`. The longest that fits applies.

        Raises:
            CheckpointError: leaving the engine as it was.
        """
        selection = Selection(weights_only, strict, rename or {}, self._program.spec.adapter.former_parameters)
        selection.check()
        if saved := read_adapters(directory):
            spec = spec_for_adapters(self._program.spec, saved, directory)
            with jax.set_mesh(self.mesh):
                self._move_to(self._program.with_spec(spec))
            self.set_params(saved.arrays)
            return saved.step
        reader = self._saves.open(directory, step, Hosts.of(self.mesh))
        with jax.set_mesh(self.mesh), uninterrupted():
            self._detach_params()
            self._program, self._state = load_checkpoint(reader, self._program, self._state, selection)
            if weights_only:
                self._saves.forget_frozen()
                self._start_average_anew()
            else:
                self._rows_seen, self._skips = reader.manifest.rows_seen, self._new_watch()
                self._saves.resume(reader)
        return reader.manifest.step

    def set_params(self, values: Mapping[str, Any]) -> None:
        """Replaces the master weights at these paths with arrays of the same shapes, and keeps the optimizer's state.

        Every process must call it with the same values.
        """
        with jax.set_mesh(self.mesh):
            spec, placements, state = self._program.spec, self._program.placements, self._state
            checked = checked_values(values, spec.by_path)
            masters = with_values(state.params, placements.params, spec.params, checked)
            working = with_values(state.working, placements.working, spec.params, checked)
            with uninterrupted():
                self._detach_params()
                self._state = state._replace(params=masters, working=working)
                if not all(spec.updates[path].trainable for path in checked):
                    self._saves.forget_frozen()
                self._start_average_anew()

    def local_rows(self, rows: int) -> np.ndarray:
        """The indices of the rows that this process passes to `step`, of a global batch of `rows`."""
        batches.check_rows(rows, self.config.batch, self.mesh)
        return batches.local_rows(rows, self.mesh)

    @property
    def rows_seen(self) -> int:
        """The global rows given to `step` so far, across checkpoints: the position in the data."""
        return self._rows_seen

    @property
    def params(self) -> Params:
        """Every parameter by path, in float32 and its logical shape, as it is now.

        Each look-up makes a NumPy copy; with several processes, all must make the same look-ups.
        """
        return self._view(ema=False)

    @property
    def ema_params(self) -> Params:
        """Like `params`, but the moving average that `ema.decay` asks for."""
        return self._view(ema=True)

    @property
    def model(self) -> Any:
        """A copy of the model in the form it came in, with any adapters merged into its weights."""
        return self._copy(ema=False)

    @property
    def ema_model(self) -> Any:
        """Like `model`, but with the moving average of the weights."""
        return self._copy(ema=True)

    @property
    def abstract_model(self) -> Any:
        """The model with a `jax.ShapeDtypeStruct` for each array, which takes no memory."""
        return self._program.spec.adapter.abstract(self._program.model_shapes)

    @property
    def state(self) -> State:
        """The live pytree of every array that the engine keeps, as stored; valid until the next call."""
        return self._live.arrays

    @property
    def update_specs(self) -> Mapping[str, UpdateSpec]:
        """Each parameter's `shape`, `group`, `lr`, `lr_scale` and `weight_decay`, by path.

        Until a step or a `summary` has read the loss, or a run has been loaded, which are Muon's is a guess.
        """
        return dict(self._program.spec.updates)

    @property
    def config(self) -> Config:
        return self._config

    @property
    def schedule(self) -> Schedule | None:
        """The pipeline's table, with its `ticks`, `bubble` and `draw()`; None without stages or chunks."""
        return self._program.spec.schedule

    @property
    def mesh(self) -> Mesh:
        return self._program.spec.mesh

    @property
    def _state(self) -> State:
        """In the model's order."""
        return self._live.in_model_order()

    @_state.setter
    def _state(self, state: State) -> None:
        self._live = LiveState(state)

    def _evaluate(self, batch: PyTree, ema: bool) -> dict[str, Any]:
        self._check_average(ema)
        with jax.set_mesh(self.mesh), printing_in_stages():
            batch = batches.place(batches.marked(batch), self.config.batch, self.mesh)
            evaluate = self._program.evaluate_average if ema else self._program.evaluate
            # Waited for, since a long queue of sharded programs can deadlock CPU devices.
            with explaining_memory(self._program, "evaluating", batches.count_rows(batch)):
                return jax.block_until_ready(evaluate(self._state, batch))

    def _view(self, *, ema: bool) -> Params:
        self._check_average(ema)
        if (view := self._views.get(ema)) is None:
            stored, placements = weights_of(self._state, ema), weights_of(self._program.placements, ema)
            spec = self._program.spec
            view = self._views[ema] = Params(stored, placements, spec.params, spec.additions)
        return view

    def _copy(self, *, ema: bool) -> Any:
        if is_tracing():
            raise ConfigError(
                "engine.model cannot be read inside a loss or another jitted function; read it before the step and "
                "pass it in the batch, as in {'x': x, 'teacher': zerojax.Shared(other_engine.model)}"
            )
        self._check_average(ema)
        check_merge(self._program.spec)
        with jax.set_mesh(self.mesh):
            copy = self._program.copy_average if ema else self._program.copy_model
            return copy(ModelArrays(weights_of(self._state, ema), self._state.model))

    def _check_average(self, is_wanted: bool) -> None:
        if is_wanted and self.config.ema.decay is None:
            raise ConfigError("this engine keeps no moving average of its weights; set ema.decay, for example to 0.999")

    def _start_average_anew(self) -> None:
        """Weights that are replaced before the first update are the first weights, from which the average starts."""
        if self._state.ema and not int(self._state.optimizer.applied):
            wanted: dict[str, Any] = self._program.arrays.ema
            values = self._program.first_values(self._program.by_record(self._state), list(wanted.values()))
            self._state = self._state._replace(ema=dict(zip(wanted, values, strict=True)))

    def _place_for_training(self, batch: PyTree) -> PyTree:
        batch = batches.marked(batch)
        batches.check_rows(batches.global_rows(batch, self.config.batch, self.mesh), self.config.batch, self.mesh)
        batch = batches.place(batch, self.config.batch, self.mesh)
        if (program := self._program.for_batch(batch)) is not self._program:
            check_none_is_lost(self._program.spec, program.spec, lambda path: self.params[path])
            self._move_to(program)
        return batch

    def _move_to(self, program: Program) -> None:
        with uninterrupted():
            self._detach_params()
            self._program, self._state = program, program.moved_from(self._program, self._state)
            self._skips = self._new_watch()

    def _detach_params(self) -> None:
        for view in self._views.values():
            view.detach()
        self._views.clear()

    def _new_watch(self) -> SkipWatch:
        return SkipWatch(list(self._program.spec.trained), self.config.optimizer.max_skipped_steps)
