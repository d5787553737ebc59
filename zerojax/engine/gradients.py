"""A batch's loss and gradients, added up over its microbatches by a scan or by pipeline stages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.backends.scan import run_by_scans
from zerojax.backends.stages import run_by_stages
from zerojax.compiler.loops import loop
from zerojax.engine.batches import count_microbatches, count_rows, in_batch_order, split_microbatches
from zerojax.engine.losses import CompiledLoss
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State
from zerojax.engine.whole_batch import over_whole_batch
from zerojax.graph.autocast import run_autocast
from zerojax.graph.graph import LossInputs, LossOutputs
from zerojax.loss import LossSums
from zerojax.metrics import among_zeros, combine, neutral, over_per_row
from zerojax.microbatches.division import Division
from zerojax.params.adapters import ModelArrays
from zerojax.params.held import held_form, hold, release
from zerojax.params.trees import Arrays, PyTree
from zerojax.passes.line import LINE, WithLine
from zerojax.passes.spend import THRIFT, Spending
from zerojax.pipeline.assignment import Residence
from zerojax.pipeline.schedules import Schedule, make_schedule
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement
from zerojax.shared import over_rows, rows_of, with_rows

_FLOAT32 = jnp.dtype("float32")


class Variant(NamedTuple):
    """What is chosen about a step once the loss has been read, or compiled. None of it changes the result."""

    lockstep: bool = False
    spending: Spending = THRIFT
    residence: Residence | None = None

    def in_model_order(self, arrays: Arrays) -> Arrays:
        return self.residence.in_model_order(arrays) if self.residence else arrays


class Accumulated(NamedTuple):
    sums: LossSums
    grads: Arrays  # for the trained parameters, of `factor` times the loss's total
    model: ModelArrays  # the parameters that the loss has written to, and the whole state


class _Work(NamedTuple):
    """One run of all the microbatches."""

    loss: CompiledLoss
    division: Division | None
    microbatches: PyTree  # a `WithLine` if there is a division
    keys: jax.Array
    has_backward: bool
    variant: Variant


def accumulate(loss: CompiledLoss, state: State, batch: PyTree, factor: Any, variant: Variant) -> Accumulated:
    """A loss for evaluation gets no gradients. `PerRow` metrics come in the batch's order."""
    spec = loss.spec
    run = _by_stages if spec.schedule else _by_scans

    def all_of_it() -> Accumulated:
        microbatches, keys = _microbatches(spec, state, batch)
        work = _Work(
            loss,
            loss.division(first_microbatch(spec, state, batch), len(keys)),
            microbatches,
            keys,
            not loss.evaluating,
            variant,
        )
        results = []

        def over_microbatches(work: _Work) -> tuple[LossSums, Arrays]:
            results.append(result := _holding(run, work, state, batch, factor))
            in_order = functools.partial(over_per_row, lambda array: in_batch_order(array, spec.batch))
            metrics = {name: x if name == LINE else in_order(x) for name, x in result.sums.metrics.items()}
            return result.sums._replace(metrics=metrics), result.grads

        def up_to_line(feeds: PyTree, cotangents: PyTree, has_backward: bool) -> tuple[LossSums, Arrays]:
            given = WithLine(microbatches, feeds, cotangents)
            return over_microbatches(work._replace(microbatches=given, has_backward=has_backward))

        if work.division:
            whole = LossInputs(_weights(spec, state), state.model, _cast(spec, batch), keys[0])
            sums, grads = over_whole_batch(
                work.division, spec, whole, up_to_line, factor if work.has_backward else None, variant.in_model_order
            )
        else:
            sums, grads = over_microbatches(work)
        return results[-1]._replace(sums=sums, grads=grads)

    return run_autocast(all_of_it, spec.autocast_dtype)


def _holding(run: Callable[..., Accumulated], work: _Work, state: State, batch: PyTree, factor: Any) -> Accumulated:
    """What `run` gives, with the held weights gathered before it and their gradients reduced after it."""
    stored, spending = work.loss.spec, work.variant.spending
    held = {name: held_form(stored.params[name], name in spending.unreduced) for name in sorted(spending.held)}
    weights = _weights(stored, state)
    weights |= {name: hold(weights[name], stored.params[name], form) for name, form in held.items()}
    result = run(work, dataclasses.replace(stored, held=held) if held else stored, weights, state, batch, factor)
    reduced = {name: release(result.grads[name], stored.params[name]) for name in held if name in result.grads}
    return result._replace(grads=result.grads | reduced)


def _by_scans(work: _Work, spec: StepSpec, weights: Arrays, state: State, batch: PyTree, factor: Any) -> Accumulated:
    loss, written = work.loss, _written_weights(work.loss, state, batch)

    if work.variant.spending.unrolls:  # or each microbatch would copy the held layers out of their stacks
        apart: dict[str, Any] = {name: [*jnp.unstack(weights[name])] for name, x in spec.held.items() if x.is_stacked}
        weights = weights | apart

    def one(model: ModelArrays, microbatch: PyTree, key: jax.Array) -> Accumulated:
        now = weights | model.params

        def total(trained: Arrays) -> tuple[jax.Array, LossOutputs]:
            inputs = LossInputs(now | trained, model.state, microbatch, key)
            outputs = _run(loss, spec, state, inputs, work.division, work.variant.spending)
            return factor * outputs.sums.total, outputs

        if work.has_backward:
            grads, after = jax.grad(total, has_aux=True)({name: now[name] for name in spec.trained})
            grads = {name: jnp.stack(grad) if isinstance(grad, list) else grad for name, grad in grads.items()}
        else:
            grads, after = {}, total({})[1]
        params = {name: spec.params[name].cast(x, _FLOAT32) for name, x in (model.params | after.params).items()}
        return Accumulated(after.sums, grads, model if loss.evaluating else ModelArrays(params, after.state))

    return _scan_microbatches(spec, one, ModelArrays(written, state.model), work.microbatches, work.keys)


def _run(
    loss: CompiledLoss,
    spec: StepSpec,
    state: State,
    inputs: LossInputs,
    division: Division | None = None,
    spending: Spending = THRIFT,
) -> LossOutputs:
    """An earlier microbatch may have left behind the master weights of a parameter that the loss writes to."""
    own = inputs._replace(batch=inputs.batch.batch) if division else inputs
    graph = loss.graph(own, division, spending, in_chunks=False)
    masters = {
        name: x for name, x in state.params.items() if name not in graph.outputs.params and name not in spec.held
    }
    return run_by_scans(graph, spec, inputs, masters)


def _by_stages(work: _Work, spec: StepSpec, weights: Arrays, state: State, batch: PyTree, factor: Any) -> Accumulated:
    loss, first = work.loss, first_microbatch(work.loss.spec, state, batch)
    inputs = LossInputs(weights, state.model, work.microbatches, work.keys)
    schedule = spec.schedule if work.has_backward else _evaluation_schedule(spec, len(inputs.key))
    assert schedule
    graph_here = functools.partial(loss.graph, first, work.division, work.variant.spending)
    options: dict[str, Any] = {"lockstep": work.variant.lockstep, "residence": work.variant.residence}
    sums, grads, model_state = run_by_stages(graph_here, spec, schedule, inputs, factor=factor, **options)
    return Accumulated(sums, grads, ModelArrays({}, model_state))


def first_microbatch(spec: StepSpec, state: State, batch: PyTree) -> LossInputs:
    microbatch, key = over_rows(lambda leaf: leaf[0], _microbatches(spec, state, batch))
    return LossInputs(_weights(spec, state), state.model, microbatch, key)


def batch_count(loss: CompiledLoss, state: State, batch: PyTree, variant: Variant) -> jax.Array:
    """The loss's count over the batch. Unless it depends on the weights, XLA keeps nothing else of this pass."""
    state = state._replace(params=variant.in_model_order(state.params), working=variant.in_model_order(state.working))
    weights = _weights(loss.spec, state) | _written_weights(loss, state, batch)
    microbatches = _microbatches(loss.spec, state, batch)

    def count(rows: PyTree) -> jax.Array:
        inputs = LossInputs(weights, state.model, *with_rows(microbatches, rows))
        return _run(loss, loss.spec, state, inputs).sums.count

    return jax.lax.map(count, rows_of(microbatches)).sum()


def _evaluation_schedule(spec: StepSpec, microbatches: int) -> Schedule:
    """Evaluation leaves the state alone, so virtual stages need a copy of the layers that it reads as they are stored.

    It does without virtual stages if that copy would take more room than a step's gradients do.
    """
    assert spec.schedule
    copied = sum(placement.bytes_per_device(spec.compute_dtype) for placement in _read_as_stored(spec).values())
    room = sum(p.placements.accumulator.bytes_per_device(spec.precision.accumulate) for p in spec.trained.values())
    virtual_stages = spec.schedule.virtual_stages if copied <= room else 1
    return make_schedule("forward", spec.schedule.stages, microbatches, spec.schedule.chunks, virtual_stages)


def _read_as_stored(spec: StepSpec) -> dict[str, Placement]:
    """The stacked weights that the state holds on the devices in the compute dtype."""
    return {
        path: param.placements.resident
        for path, param in spec.params.items()
        if param.is_stacked
        and (param.placements.working or (param.dtype == spec.compute_dtype and not param.placements.master.host))
    }


def _weights(spec: StepSpec, state: State) -> Arrays:
    """The parameters in the compute dtype."""
    return {
        path: state.working[path] if path in state.working else spec.params[path].cast(master, spec.compute_dtype)
        for path, master in state.params.items()
    }


def _written_weights(loss: CompiledLoss, state: State, batch: PyTree) -> Arrays:
    """The parameters that the loss writes to. It gets them in float32, or each write would round the master weights."""
    paths = loss.graph(first_microbatch(loss.spec, state, batch)).outputs.params
    return {path: loss.spec.params[path].cast(state.params[path], _FLOAT32) for path in paths}


def _microbatches(spec: StepSpec, state: State, batch: PyTree) -> tuple[PyTree, jax.Array]:
    """The batch as [microbatches, rows, ...], and a random key for each microbatch."""
    count = count_microbatches(count_rows(batch), spec.batch)
    keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), count)
    return split_microbatches(_cast(spec, batch), count, spec.batch.group), keys


def _cast(spec: StepSpec, batch: PyTree) -> PyTree:
    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(spec.compute_dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return over_rows(cast, batch) if spec.precision.cast_inputs else batch


def _scan_microbatches(
    spec: StepSpec,
    function: Callable[[ModelArrays, PyTree, jax.Array], Accumulated],
    model: ModelArrays,
    microbatches: PyTree,
    keys: jax.Array,
) -> Accumulated:
    """Adds up what `function` gives for each microbatch, passing along what it changes in the `model`."""
    if len(keys) == 1:
        return function(model, *over_rows(lambda leaf: leaf[0], (microbatches, keys)))

    function = jax.jit(function)  # so that finding the sums' shapes does not trace the loss a second time

    def placed(grads: Arrays) -> Arrays:
        return {
            path: spec.params[path].placements.accumulator.constrain(grad.astype(spec.precision.accumulate))
            for path, grad in grads.items()
        }

    def for_microbatch(model: ModelArrays, index: Any) -> Accumulated:
        own = function(model, *over_rows(lambda leaf: leaf[index], (microbatches, keys)))
        return own._replace(sums=over_per_row(lambda array: among_zeros(array, index, len(keys)), own.sums))

    def add(index: jax.Array, so_far: Accumulated) -> Accumulated:
        new = for_microbatch(so_far.model, index)
        sums, grads = combine((so_far.sums, placed(so_far.grads)), (new.sums, placed(new.grads)))
        return Accumulated(sums, placed(grads), new.model)

    # If it knew their number, XLA for GPUs would overlap two trips, with a second copy of their code and residuals.
    trips: Any = jax.lax.optimization_barrier(jnp.int32(len(keys))) if platform_of(spec.mesh) == "gpu" else len(keys)
    start = neutral(jax.eval_shape(for_microbatch, model, jnp.int32(0)))
    total = loop(trips, len(keys), add, Accumulated(start.sums, placed(start.grads), model))
    return total._replace(grads=placed(total.grads))
