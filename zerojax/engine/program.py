"""The engine's jitted functions, which take and return the state as it is stored."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from zerojax.checkpoint.arrays import StateArray
from zerojax.compiler.builds import Build, build
from zerojax.compiler.options import compiler_options, tracing_for
from zerojax.engine.additions import first_additions, with_traced_adapters
from zerojax.engine.batches import count_microbatches, count_rows
from zerojax.engine.compiled import CompiledByShape
from zerojax.engine.gradients import Variant, first_microbatch
from zerojax.engine.inspection import Findings, Inspection, before_inspection, inspect, read_findings
from zerojax.engine.losses import CompiledLoss
from zerojax.engine.moves import rearranged
from zerojax.engine.residence import resident_arrays
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State, describe_state, first_state, weights_of
from zerojax.engine.step import Health, make_evaluation_step, make_train_step
from zerojax.fitting.choice import describe, fit
from zerojax.fitting.offers import find_offers
from zerojax.frontends.base import FrontEnd
from zerojax.graph.graph import Graph
from zerojax.kernels.grouped_float8 import experts_in_float8
from zerojax.kernels.norm_backends import choose_kernel
from zerojax.kernels.selection import KernelSelection
from zerojax.params.adapters import ModelArrays
from zerojax.params.copies import model_copier
from zerojax.params.trees import Arrays, PyTree
from zerojax.passes.spend import THRIFT, Spending
from zerojax.pipeline.lockstep import build_safely, can_deadlock
from zerojax.runtime.hosts import Hosts
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.other_meshes import overriding_other_meshes
from zerojax.sharding.stored import make_stored, pack, shardings, unpack, unpack_resident

T = TypeVar("T")

_PATIENCE = 3600  # seconds by which one host may finish compiling later than another


class Program:
    """The step and the evaluation for one `StepSpec`. It holds no arrays.

    Attributes:
        arrays: a `StateArray` for each array of the state.
        placements: the `Placement` of each.
        kernels: which of them the step uses, as far as it has been traced.
        findings: what the loss shows about the parameters, once there has been a batch to read it with.
        inspection: what the passes make of the loss, or until then, what is expected.
        spending: what `layers.remat: auto` has chosen for the last shape of batch. `memory_line` says it in words.
    """

    def __init__(self, spec: StepSpec, model_shapes: ModelArrays, training: FrontEnd, evaluation: FrontEnd) -> None:
        self.spec, self.model_shapes = spec, model_shapes
        self.loss, self._evaluation_loss = CompiledLoss(training, spec), CompiledLoss(evaluation, spec)
        self.findings: Findings | None = None
        self.spending, self.memory_line = THRIFT, ""
        self.inspection: Inspection = before_inspection(spec, training.layer_count)
        stored = {name: jax.ShapeDtypeStruct(param.shape, param.dtype) for name, param in spec.params.items()}
        logical = jax.eval_shape(functools.partial(first_state, spec), model_shapes._replace(params=stored))  # type: ignore[arg-type]
        self.arrays = describe_state(spec, logical)
        self.placements: State = jax.tree.map(lambda array: array.placement, self.arrays)
        self.model_placements = ModelArrays(self.placements.params, self.placements.model)
        averaged = self.model_placements._replace(params=weights_of(self.placements, True))
        self.copy_model, self.copy_average = (
            model_copier(spec.adapter, each, spec.params, spec.by_path, spec.additions)
            for each in (self.model_placements, averaged)
        )
        self._norm_kernel = choose_kernel(spec.optimizer_config.norm_backend, spec.mesh)
        self.kernels = KernelSelection(spec.compiler.kernels, spec.mesh, self._options)
        self._everywhere = NamedSharding(spec.mesh, PartitionSpec())
        self._jit_variant = functools.cache(self._jit_step)
        self.evaluate = self._guarded(functools.partial(self._jit_evaluation, False))
        self.evaluate_average = self._guarded(functools.partial(self._jit_evaluation, True))

    @functools.cached_property
    def step(self) -> CompiledByShape | jax.stages.Wrapped:
        if not self.is_fitted:
            return self._guarded(self.jit_step)
        hosts = Hosts.of(self.spec.mesh, seconds=_PATIENCE)

        def fitted(state: State, batch: PyTree) -> Build:
            def built(lockstep: bool, spending: Spending) -> Build:
                return build(self.jit_step(lockstep, spending).lower(state, batch), self.state_bytes)

            return self.fit(batch, built, lambda size: max(hosts.exchange("fit a step", size).values()))

        return CompiledByShape(fitted, self.spec.memory.limit_gib and self.spec.memory_limit)  # type: ignore[arg-type]

    @functools.cached_property
    def trial(self) -> CompiledByShape | jax.stages.Wrapped:
        return self._guarded(self._jit_trial)

    @property
    def is_fitted(self) -> bool:
        """Whether the compiler's figure for the step's memory decides anything."""
        return self.spec.remat == "auto" or self.spec.memory.limit_gib is not None

    @property
    def step_arrays(self) -> State:
        """The `arrays` as the step takes and returns them, with stacks of layers in running order."""
        return resident_arrays(self.arrays, self.inspection.residence)

    @property
    def abstract_state(self) -> State:
        """A `jax.ShapeDtypeStruct` for each of the `step_arrays`."""
        return jax.tree.map(StateArray.abstract, self.step_arrays)

    @property
    def state_bytes(self) -> int:
        """On each device."""
        arrays: list[StateArray] = jax.tree.leaves(self.step_arrays)
        return sum(x.plain().placement.bytes_per_device(x.plain().dtype) for x in arrays if not x.placement.host)

    def fit(
        self, batch: PyTree, built: Callable[[bool, Spending], Build], largest: Callable[[int], int] = int
    ) -> Build:
        """The step for such a batch, with what `layers.remat: auto` can buy for it.

        Args:
            built: compiles the step, given whether it runs in lock-step.
            largest: gives the largest of all the processes' values, so that all make the same choice.
        """

        @functools.cache
        def safely(spending: Spending) -> Build:
            result = build_safely(lambda lockstep: built(lockstep, spending), self.spec.mesh)
            return result._replace(total=largest(result.total))

        if self.spec.remat != "auto":
            return safely(THRIFT)
        graph, limit = self.graph(batch), -largest(-(self.spec.memory_limit or 0))
        microbatches, residence = count_microbatches(count_rows(batch), self.spec.batch), self.inspection.residence
        with self.tracing():
            offers = find_offers(graph, self.spec, microbatches, residence and residence.assignment)
        if not self.inspection.can_keep_residuals:
            offers = offers._replace(all=[offer for offer in offers.all if not offer.kind.startswith("keep")])
        self.spending = fit(offers, self.state_bytes, limit, lambda spending: safely(spending).total)
        self.memory_line = describe(self.spending, graph, safely(self.spending).total, limit)
        return safely(self.spending)

    def _options_for(self, spending: Spending) -> dict[str, Any]:
        return compiler_options(self.spec.compiler, platform_of(self.spec.mesh), remats=spending.is_frugal)

    @property
    def _options(self) -> dict[str, Any]:
        return self._options_for(THRIFT)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Tells the kernels that are traced inside which of them may run, and how they will be compiled."""
        with (
            tracing_for(self._options),
            self.kernels.in_force(),
            overriding_other_meshes(self.spec.mesh),
            experts_in_float8(self.spec.precision.float8),
        ):
            yield

    def _guarded(self, jit: Callable[[bool], jax.stages.Wrapped]) -> CompiledByShape | jax.stages.Wrapped:
        """`jit` makes the jitted function, given whether its stages run in lock-step."""
        if not can_deadlock(mesh := self.spec.mesh):
            return jit(False)
        return CompiledByShape(
            lambda *arguments: build_safely(
                lambda lockstep: build(jit(lockstep).lower(*arguments), self.state_bytes), mesh
            )
        )

    def with_spec(self, spec: StepSpec) -> "Program":
        """This program, unless `spec` changes how a parameter is laid out or trained."""
        if (spec.infos, spec.updates, spec.additions) == (self.spec.infos, self.spec.updates, self.spec.additions):
            self.spec = spec
            return self
        program = Program(spec, self.model_shapes, self.loss.front_end, self._evaluation_loss.front_end)
        program.findings, program.inspection, program.kernels = self.findings, self.inspection, self.kernels
        return program

    def for_batch(self, batch: PyTree) -> "Program":
        """The program that reading the loss for a batch like this one leads to. It is read once, and not compiled."""
        if self.findings:
            return self
        program = self.with_spec(with_traced_adapters(self.spec, self._read(self.loss.traced, batch)))
        findings = read_findings(program._read(program.loss.as_written, batch), program.spec)
        spec = program.spec.with_dims(findings.dims)
        program = program.with_spec(spec.with_roles(findings.roles) if spec.roles is None else spec)
        program.inspection, program.findings = inspect(program.graph(batch), program.spec, findings), findings
        return program

    def graph(self, batch: PyTree) -> Graph:
        """The loss for one microbatch of such a batch, after all the passes."""
        count = count_microbatches(count_rows(batch), self.spec.batch)
        return self._read(lambda inputs: self.loss.graph(inputs, self.loss.division(inputs, count)), batch)

    def _read(self, read: Callable[[Any], Graph], batch: PyTree) -> Graph:
        inputs = jax.eval_shape(
            lambda state, batch: first_microbatch(self.spec, self._unpack(state), batch),
            jax.tree.map(StateArray.abstract, self.arrays),
            batch,
        )
        with self.tracing():
            return read(inputs)

    def jit_step(self, lockstep: bool = False, spending: Spending = THRIFT) -> jax.stages.Wrapped:
        """A bare jitted step, to trace or lower. To run one, use `step`, which knows when it needs `lockstep`."""
        return self._jit_variant(Variant(lockstep, spending, self.inspection.residence))

    def _jit_step(self, variant: Variant) -> jax.stages.Wrapped:
        train_step = make_train_step(self.loss, self._norm_kernel, variant)
        placements = jax.tree.map(lambda array: array.placement, self.step_arrays)

        def step(state: State, batch: PyTree) -> tuple[State, dict[str, Any], Health]:
            with self.tracing():
                state, metrics, health = train_step(self._unpack(state, placements), batch)
            self.kernels.finish_step()
            return pack(placements, state), metrics, health

        outputs = shardings(placements), self._everywhere, self._everywhere
        return jax.jit(
            step, out_shardings=outputs, donate_argnums=0, compiler_options=self._options_for(variant.spending) or None
        )

    def _jit_trial(self, lockstep: bool) -> jax.stages.Wrapped:
        """Whether a step would have a finite loss and be applied. The compiler drops the update itself."""
        train_step = make_train_step(
            self.loss, self._norm_kernel, Variant(lockstep, Spending(offloads_inputs=self.spending.offloads_inputs))
        )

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

    def _unpack(self, stored: State, placements: State | None = None) -> State:
        state = unpack_resident(placements or self.placements, stored)
        if not self.spec.has_own_optimizer:
            return state
        # The user's own optimizer cannot be updated in pieces, so all its state comes to the devices.
        return state._replace(optimizer=unpack(self.placements.optimizer, stored.optimizer))

    def by_record(self, state: State) -> dict[StateArray, jax.Array]:
        return dict(zip(jax.tree.leaves(self.arrays), jax.tree.leaves(state), strict=True))

    def from_records(self, arrays: dict[StateArray, jax.Array]) -> State:
        return jax.tree.map(arrays.__getitem__, self.arrays)

    def first_state(self, model: ModelArrays) -> State:
        """The state before any step, from the arrays of `model`, which are stored by path as `spec.by_path` says."""
        stored = self._stacked(model.params, jax.tree.leaves(self.arrays.params))
        params = {array.name: value for array, value in stored.items()}
        rest = self._first(ModelArrays(params, model.state), lambda state: state._replace(params={}, model={}))
        return rest._replace(params=dict(sorted(params.items())), model=model.state)

    def _stacked(self, params: Arrays, wanted: list[StateArray]) -> dict[StateArray, jax.Array]:
        alone = {
            dataclasses.replace(part, placement=self.spec.by_path[part.name].placements.master): params[part.name]
            for array in wanted
            for part in array.parts
        }
        return rearranged(alone, wanted)

    def take_over(self, other: "Program", state: State) -> dict[StateArray, Any]:
        """The arrays of another program's `state` by this one's records, with None for those that it lacks.

        Adapters that it lacks get their first values.
        """
        arrays = rearranged(other.by_record(state), jax.tree.leaves(self.arrays))
        new = [array for array in jax.tree.leaves(self.arrays.params) if arrays[array] is None]
        added = first_additions(self.spec, [part.name for array in new for part in array.parts], {}, {})
        return arrays | self._stacked(added, new)

    def moved_from(self, other: "Program", state: State) -> State:
        """Another program's `state` as this one's, with first values for what it lacks."""
        arrays = self.take_over(other, state)
        if missing := [array for array, value in arrays.items() if value is None]:
            arrays |= zip(missing, self.first_values(arrays, missing), strict=True)
        return self.from_records(arrays)

    def first_values(self, arrays: dict[StateArray, jax.Array], wanted: Iterable[StateArray]) -> list[jax.Array]:
        """The values that the `wanted` arrays would start with, for the weights and model state among `arrays`."""
        state = self.from_records(arrays)
        return self._first(ModelArrays(state.params, state.model), lambda x: list(map(self.by_record(x).get, wanted)))  # type: ignore[arg-type]

    def _first(self, model: ModelArrays, pick: Callable[[State], T]) -> T:
        """What `pick` takes of the state that `model` would start with, without making the rest."""

        def picked(model: ModelArrays) -> T:
            return pick(pack(self.placements, first_state(self.spec, unpack(self.model_placements, model))))

        return make_stored(picked, pick(self.placements), model)
