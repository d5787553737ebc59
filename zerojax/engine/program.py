"""The engine's jitted functions, which take and return the state as it is stored."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zerojax.checkpoint.arrays import StateArray
from zerojax.compiler import compiler_options, tracing_for
from zerojax.engine.gradients import first_microbatch
from zerojax.engine.inspection import Inspection, inspect, is_worth_inspecting, needs_splits
from zerojax.engine.losses import MicrobatchLoss
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State, describe_state, first_state, weights_of
from zerojax.engine.step import Health, make_evaluation_step, make_train_step
from zerojax.kernels.norm_backends import choose_kernel
from zerojax.kernels.selection import KernelSelection
from zerojax.loss import LossFn
from zerojax.params.adapters import ModelArrays
from zerojax.params.copies import model_copier
from zerojax.pipeline.lockstep import GuardedJit, can_deadlock
from zerojax.pipeline.protocol import Pipeline
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.stored import make_stored, pack, shardings, unpack, unpack_resident
from zerojax.trees import PyTree

T = TypeVar("T")


class Program:
    """The step and the evaluation for one `StepSpec`. It holds no arrays.

    Attributes:
        arrays: a `StateArray` for each array of the state.
        placements: the `Placement` of each.
        abstract_state: a `jax.ShapeDtypeStruct` for each, as it is stored.
        kernels: which of them the step uses, as far as it has been traced.
        inspection: what reading the loss has shown, once there has been a batch to read it with.
    """

    def __init__(self, spec: StepSpec, model_shapes: ModelArrays, loss_fn: LossFn, eval_fn: LossFn) -> None:
        self.spec, self.model_shapes, self.loss_fn = spec, model_shapes, loss_fn
        self._loss = MicrobatchLoss(spec, loss_fn, evaluating=False)
        self._evaluation_loss = MicrobatchLoss(spec, eval_fn, evaluating=True)
        self.inspection: Inspection | None = None
        self.arrays = describe_state(spec, jax.eval_shape(lambda model: first_state(spec, model), model_shapes))
        self.placements: State = jax.tree.map(lambda array: array.placement, self.arrays)
        self.model_placements = ModelArrays(self.placements.params, self.placements.model)
        self.abstract_state: State = jax.tree.map(StateArray.abstract, self.arrays)
        averaged = self.model_placements._replace(params=weights_of(self.placements, True))
        self.copy_model, self.copy_average = (model_copier(spec.adapter, x) for x in (self.model_placements, averaged))
        self._norm_kernel = choose_kernel(spec.optimizer_config.norm_backend, spec.mesh)
        # A plain model's layers may lie directly in the loop over microbatches, each in its own checkpoint.
        unrolls = spec.stack is not None or bool(spec.schedule) or spec.batch.microbatches <= 2
        self._options = compiler_options(spec.compiler, platform_of(spec.mesh), unrolls=unrolls)
        self.kernels = KernelSelection(spec.compiler.kernels, spec.mesh, self._options)
        self._everywhere = NamedSharding(spec.mesh, PartitionSpec())
        self.step = self._guarded(self.jit_step)
        self.trial = self._guarded(self._jit_trial)
        self.evaluate = self._guarded(functools.partial(self._jit_evaluation, False))
        self.evaluate_average = self._guarded(functools.partial(self._jit_evaluation, True))

    @functools.cached_property
    def remat(self) -> str:
        """What the layers keep without stages: a `Pipeline`'s own setting, or else `layers.remat`."""
        loss_fn, adapter, found = self.loss_fn, self.spec.adapter, [self.spec.layers.remat]
        if isinstance(loss_fn, Pipeline) and self.spec.stack:
            jax.eval_shape(lambda arrays: found.append(loss_fn.remat_of(adapter.for_loss(arrays))), self.model_shapes)  # type: ignore[arg-type]
        return found[-1]

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Tells the kernels that are traced inside which of them may run, and how they will be compiled."""
        with tracing_for(self._options), self.kernels.in_force():
            yield

    def _guarded(self, jit: Callable[[bool], jax.stages.Wrapped]) -> GuardedJit | jax.stages.Wrapped:
        return GuardedJit(jit, self.spec.mesh) if can_deadlock(self.spec.mesh) else jit(False)

    def with_spec(self, spec: StepSpec) -> "Program":
        program = Program(spec, self.model_shapes, self.loss_fn, self._evaluation_loss.loss_fn)
        program.inspection, program.kernels = self.inspection, self.kernels
        return program

    def with_tables(self, tables: frozenset[str]) -> "Program":
        """This program, unless knowing of these embeddings changes how a parameter is trained."""
        spec = self.spec.with_tables(tables)
        if any(param.update != self.spec.params[path].update for path, param in spec.params.items()):
            return self.with_spec(spec)
        self.spec = spec
        return self

    def with_chosen_splits(self) -> "Program":
        """This program, unless its splits are guesses and the loss has been read."""
        if self.inspection is None or not needs_splits(self.spec):
            return self
        return self.with_spec(self.spec.with_splits(self.inspection.splits))

    def inspect(self, batch: PyTree) -> Inspection:
        """Reads the loss for a batch like this one, once. Nothing is compiled."""

        def read(state: State, batch: PyTree) -> None:
            with self.tracing():
                arguments = first_microbatch(self.spec, self._unpack(state), batch)
                graph, pieces = self._loss.read(*arguments, unsplit=True)
                choice = self._loss.choose_splits(*arguments) if needs_splits(self.spec) else None
                in_float8 = self._loss.float8_weights(pieces, *arguments) if self.spec.precision.float8 else set()
            self.inspection = inspect(self.spec, graph, pieces, choice, in_float8)

        if self.inspection is None and is_worth_inspecting(self.spec):
            jax.eval_shape(read, self.abstract_state, batch)
        self.inspection = self.inspection or Inspection(self.spec.tables)
        return self.inspection

    def jit_step(self, lockstep: bool = False) -> jax.stages.Wrapped:
        """A bare jitted step, to trace or lower. To run one, use `step`, which knows when it needs `lockstep`."""
        train_step = make_train_step(self._loss, self._norm_kernel, lockstep)

        def step(state: State, batch: PyTree) -> tuple[State, dict[str, Any], Health]:
            with self.tracing():
                state, metrics, health = train_step(self._unpack(state), batch)
            self.kernels.finish_step()
            return pack(self.placements, state), metrics, health

        outputs = shardings(self.placements), self._everywhere, self._everywhere
        return jax.jit(step, out_shardings=outputs, donate_argnums=0, compiler_options=self._options or None)

    def _jit_trial(self, lockstep: bool) -> jax.stages.Wrapped:
        """Whether a step would have a finite loss and be applied. The compiler drops the update itself."""
        train_step = make_train_step(self._loss, self._norm_kernel, lockstep)

        def trial(state: State, batch: PyTree) -> jax.Array:
            with self.tracing():
                metrics = train_step(self._unpack(state), batch)[1]
            return jax.numpy.isfinite(metrics["loss"]) & ~metrics["skipped"]

        return jax.jit(trial, out_shardings=self._everywhere, compiler_options=self._options or None)

    def _jit_evaluation(self, ema: bool, lockstep: bool) -> jax.stages.Wrapped:
        evaluation_step = make_evaluation_step(self._evaluation_loss, ema, lockstep)

        def evaluate(state: State, batch: PyTree) -> dict[str, Any]:
            with self.tracing():
                return evaluation_step(self._unpack(state), batch)

        return jax.jit(evaluate, out_shardings=self._everywhere, compiler_options=self._options or None)

    def _unpack(self, stored: State) -> State:
        state = unpack_resident(self.placements, stored)
        if self.spec.optimizer.for_params:
            return state
        # The user's own optimizer cannot be updated in pieces, so all its state comes to the devices.
        return state._replace(optimizer=unpack(self.placements.optimizer, stored.optimizer))

    def by_record(self, state: State) -> dict[StateArray, jax.Array]:
        return dict(zip(jax.tree.leaves(self.arrays), jax.tree.leaves(state), strict=True))

    def from_records(self, arrays: dict[StateArray, jax.Array]) -> State:
        return jax.tree.map(arrays.__getitem__, self.arrays)

    def first_state(self, model: ModelArrays) -> State:
        """The state before any step, around the stored arrays of `model`."""
        rest = self._first(model, lambda state: state._replace(params={}, model={}))
        return rest._replace(params=dict(sorted(model.params.items())), model=model.state)

    def first_values(self, arrays: dict[StateArray, jax.Array], wanted: Iterable[StateArray]) -> list[jax.Array]:
        """The values that the `wanted` arrays would start with, for the weights and model state among `arrays`."""
        state = self.from_records(arrays)
        return self._first(ModelArrays(state.params, state.model), lambda x: list(map(self.by_record(x).get, wanted)))  # type: ignore[arg-type]

    def _first(self, model: ModelArrays, pick: Callable[[State], T]) -> T:
        """What `pick` takes of the state that `model` would start with, without making the rest."""

        def picked(model: ModelArrays) -> T:
            return pick(pack(self.placements, first_state(self.spec, unpack(self.model_placements, model))))

        return make_stored(picked, pick(self.placements), model)
