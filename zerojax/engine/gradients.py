"""A batch's loss and gradients, added up over its microbatches by a scan or by pipeline stages."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.engine.batches import count_microbatches, count_rows, split_microbatches
from zerojax.engine.losses import MicrobatchLoss
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State
from zerojax.loss import LossSums
from zerojax.metrics import among_zeros, combine, neutral, over_per_row
from zerojax.params.adapters import ModelArrays
from zerojax.params.spec import ParamSpecs
from zerojax.pipeline.parts import BoundParts
from zerojax.pipeline.protocol import Pipeline
from zerojax.pipeline.schedules import Schedule, make_schedule
from zerojax.pipeline.stages import run_stages
from zerojax.sharding.placement import Placement
from zerojax.shared import over_rows, rows_of, with_rows
from zerojax.tracing.autocast import autocast
from zerojax.tracing.cutting import StageCut
from zerojax.tracing.staged import run_plain_loss
from zerojax.trees import Arrays, PyTree

_FLOAT32 = jnp.dtype("float32")


class Accumulated(NamedTuple):
    sums: LossSums
    grads: Arrays  # for the trained parameters, of `factor` times the loss's total
    model: ModelArrays  # the parameters that the loss has written to, and the whole state
    returned: Arrays | None = None  # weights that virtual stages have moved away and back, for `with_returned`


AccumulateFn = Callable[[State, PyTree, jax.Array | float], Accumulated]
"""From `(state, batch, factor)`."""


def accumulate_fn(loss: MicrobatchLoss, lockstep: bool) -> AccumulateFn:
    """Chooses between the scan and the stages. A loss for evaluation gets no gradients."""
    spec = loss.spec

    def by_scan(state: State, batch: PyTree, factor: jax.Array | float) -> Accumulated:
        weights, run = _weights(spec, state), loss.rewritten(state.params)

        def one(model: ModelArrays, microbatch: PyTree, key: jax.Array) -> Accumulated:
            now = weights | model.params

            def total(trained: Arrays) -> tuple[jax.Array, tuple[LossSums, ModelArrays]]:
                sums, after = run(ModelArrays(now | trained, model.state), microbatch, key)
                return factor * sums.total, (sums, after)

            if loss.evaluating:
                return Accumulated(total({})[1][0], {}, model)
            grads, (sums, after) = jax.grad(total, has_aux=True)({path: now[path] for path in spec.trained})
            written = {path: spec.params[path].cast(x, _FLOAT32) for path, x in (model.params | after.params).items()}
            return Accumulated(sums, grads, after._replace(params=written))

        model = ModelArrays(_written_weights(loss, state, batch), state.model)
        return _scan_microbatches(spec, one, model, *_microbatches(spec, state, batch))

    def by_stages(state: State, batch: PyTree, factor: jax.Array | float) -> Accumulated:
        assert spec.schedule
        (microbatches, keys), weights = _microbatches(spec, state, batch), _weights(spec, state)
        schedule = _evaluation_schedule(spec, len(keys)) if loss.evaluating else spec.schedule

        options: Any = {"grad_dtype": spec.precision.accumulate, "offload": spec.layers.offload, "lockstep": lockstep}
        options["rewrite"] = loss.with_float8
        if isinstance(loss.loss_fn, Pipeline) and spec.stack:
            parts = BoundParts(loss.loss_fn, spec.stack, spec.dims, state.model, loss.evaluating, loss.run_part)
            lent = _needed_again(spec) if schedule.has_backward and schedule.virtual_stages > 1 else []
            sums, grads, returned = run_stages(
                parts, schedule, spec.params, weights, microbatches, keys, factor=factor, lent=lent, **options
            )
            return Accumulated(sums, grads, ModelArrays({}, state.model), returned)

        def run(parts: Any, params: ParamSpecs, weights: Arrays, microbatches: PyTree) -> tuple[LossSums, Arrays]:
            return run_stages(parts, schedule, params, weights, microbatches, keys, factor=factor, **options)[:2]

        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first_microbatch(spec, state, batch))

        def cut() -> StageCut:
            return StageCut(*loss.read(*shapes), schedule.stages, schedule.virtual_stages)

        arrays = ModelArrays(weights, state.model)
        sums, grads, model_state = run_plain_loss(
            cut, run, spec.adapter, spec.params, spec.mesh, spec.zero, arrays, microbatches, keys
        )
        return Accumulated(sums, grads, ModelArrays({}, model_state))

    def accumulate(state: State, batch: PyTree, factor: jax.Array | float) -> Accumulated:
        # The loss is autocast before it is differentiated. This reaches custom derivatives, and the parts in stages.
        run = functools.partial(by_stages if spec.schedule else by_scan, state, batch, factor)
        return autocast(run, spec.autocast_dtype)()

    return accumulate


def with_returned(state: State, returned: Arrays | None) -> State:
    """The same state, made of the arrays that came back from the stages."""
    working = {path: weight for path, weight in (returned or {}).items() if path in state.working}
    masters = {path: weight for path, weight in (returned or {}).items() if path not in working}
    return state._replace(params=state.params | masters, working=state.working | working)


def first_microbatch(spec: StepSpec, state: State, batch: PyTree) -> tuple[ModelArrays, PyTree, jax.Array]:
    """The arguments that the loss gets for it."""
    microbatch, key = over_rows(lambda leaf: leaf[0], _microbatches(spec, state, batch))
    return ModelArrays(_weights(spec, state), state.model), microbatch, key


def batch_count(loss: MicrobatchLoss, state: State, batch: PyTree) -> jax.Array:
    """The loss's count over the batch. Unless it depends on the weights, XLA keeps nothing else of this pass."""
    weights = _weights(loss.spec, state) | _written_weights(loss, state, batch)
    run, arrays = loss.rewritten(state.params), ModelArrays(weights, state.model)
    inputs = _microbatches(loss.spec, state, batch)
    return jax.lax.map(lambda rows: run(arrays, *with_rows(inputs, rows))[0].count, rows_of(inputs)).sum()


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
        path: param.placements.working or param.placements.master
        for path, param in spec.params.items()
        if param.is_stacked
        and (param.placements.working or (param.dtype == spec.compute_dtype and not param.placements.master.host))
    }


def _needed_again(spec: StepSpec) -> list[str]:
    """Those of `_read_as_stored` that outlast the last tick. The update replaces a trained weight's working copy."""
    return [
        path for path in _read_as_stored(spec) if not (path in spec.trained and spec.params[path].placements.working)
    ]


def _weights(spec: StepSpec, state: State) -> Arrays:
    """The parameters in the compute dtype."""
    return {
        path: state.working[path] if path in state.working else spec.params[path].cast(master, spec.compute_dtype)
        for path, master in state.params.items()
    }


def _written_weights(loss: MicrobatchLoss, state: State, batch: PyTree) -> Arrays:
    """The parameters that the loss writes to. It gets them in float32, or each write would round the master weights."""
    paths = loss.written(*first_microbatch(loss.spec, state, batch))
    return {path: loss.spec.params[path].cast(state.params[path], _FLOAT32) for path in paths}


def _microbatches(spec: StepSpec, state: State, batch: PyTree) -> tuple[PyTree, jax.Array]:
    """The batch as [microbatches, rows, ...], and a random key for each microbatch."""

    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(spec.compute_dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    count = count_microbatches(count_rows(batch), spec.batch)
    keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), count)
    batch = over_rows(cast, batch) if spec.precision.cast_inputs else batch
    return split_microbatches(batch, count, spec.batch.group), keys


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

    def for_microbatch(model: ModelArrays, inputs: tuple[PyTree, jax.Array, jax.Array]) -> Accumulated:
        rows, key, index = inputs
        own = function(model, with_rows(microbatches, rows), key)
        return own._replace(sums=over_per_row(lambda array: among_zeros(array, index, len(keys)), own.sums))

    def add(so_far: Accumulated, inputs: tuple[PyTree, jax.Array, jax.Array]) -> tuple[Accumulated, None]:
        new = for_microbatch(so_far.model, inputs)
        sums, grads = combine((so_far.sums, placed(so_far.grads)), (new.sums, placed(new.grads)))
        return Accumulated(sums, placed(grads), new.model), None

    inputs = rows_of(microbatches), keys, jnp.arange(len(keys))
    start = neutral(jax.eval_shape(for_microbatch, model, jax.tree.map(lambda leaf: leaf[0], inputs)))
    total, _ = jax.lax.scan(add, Accumulated(start.sums, placed(start.grads), model), inputs)
    return total._replace(grads=placed(total.grads))
