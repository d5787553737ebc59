"""A batch's loss and gradients, added up over its microbatches by a scan or by pipeline stages."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.engine.batches import count_rows, split_microbatches
from zerojax.engine.spec import StepSpec
from zerojax.engine.state import State
from zerojax.loss import LossFn, LossSums, to_sums
from zerojax.offload.reading import layer_reader
from zerojax.params.adapters import ModelArrays
from zerojax.pipeline.parts import BoundParts, add_block_sums
from zerojax.pipeline.protocol import Pipeline
from zerojax.pipeline.scan import scan_layers
from zerojax.pipeline.schedules import make_schedule
from zerojax.pipeline.stack import is_under
from zerojax.pipeline.stages import run_stages
from zerojax.trees import Arrays, PyTree, by_path


class Accumulated(NamedTuple):
    sums: LossSums
    grads: Arrays  # for the trained parameters, of `factor` times the loss's total
    model_state: Arrays


AccumulateFn = Callable[[State, PyTree, jax.Array | float], Accumulated]
"""From `(state, batch, factor)`."""


def accumulate_fn(spec: StepSpec, loss_fn: LossFn, *, evaluating: bool = False, lockstep: bool = False) -> AccumulateFn:
    """Chooses between the scan and the stages. When `evaluating`, there are no gradients."""

    def by_scan(state: State, batch: PyTree, factor: jax.Array | float) -> Accumulated:
        weights, loss = _weights(spec, state), _microbatch_loss(spec, loss_fn, state, evaluating)

        def one(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> Accumulated:
            def total(trained: Arrays) -> tuple[jax.Array, tuple[LossSums, Arrays]]:
                sums, after = loss(ModelArrays(weights | trained, model_state), microbatch, key)
                return factor * sums.total, (sums, after)

            if evaluating:
                return Accumulated(total({})[1][0], {}, model_state)
            grads, (sums, after) = jax.grad(total, has_aux=True)({path: weights[path] for path in spec.trained})
            return Accumulated(sums, grads, after)

        return _scan_microbatches(spec, one, state.model, *_microbatches(spec, state, batch))

    def by_stages(state: State, batch: PyTree, factor: jax.Array | float) -> Accumulated:
        assert spec.stack and spec.schedule and isinstance(loss_fn, Pipeline)
        (microbatches, keys), schedule = _microbatches(spec, state, batch), spec.schedule
        sums, grads = run_stages(
            BoundParts(loss_fn, spec.stack, state.model, evaluating),
            make_schedule("forward", schedule.stages, len(keys), schedule.chunks) if evaluating else schedule,
            spec.params,
            _weights(spec, state),
            microbatches,
            keys,
            factor=factor,
            grad_dtype=spec.precision.accumulate,
            lockstep=lockstep,
        )
        return Accumulated(sums, grads, state.model)

    return by_stages if spec.schedule else by_scan


def batch_count(spec: StepSpec, loss_fn: LossFn, state: State, batch: PyTree) -> jax.Array:
    """The loss's count over the batch. Unless it depends on the weights, XLA keeps nothing else of this pass."""
    loss, arrays = _microbatch_loss(spec, loss_fn, state, False), ModelArrays(_weights(spec, state), state.model)
    return jax.lax.map(lambda inputs: loss(arrays, *inputs)[0].count, _microbatches(spec, state, batch)).sum()


def _microbatch_loss(
    spec: StepSpec, loss_fn: LossFn, state: State, evaluating: bool
) -> Callable[[ModelArrays, PyTree, jax.Array], tuple[LossSums, Arrays]]:
    """The loss as a function of arrays, which gives its sums and the model's state afterwards."""
    if isinstance(loss_fn, Pipeline) and not loss_fn.overrides_call:
        loss_fn = _layer_by_layer(spec, loss_fn, state.params, evaluating)

    def loss(arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> tuple[LossSums, Arrays]:
        model = spec.adapter.for_loss(arrays, evaluating=evaluating)
        sums, returned = to_sums(loss_fn(model, microbatch, key), count_rows(microbatch))
        if not evaluating:
            spec.adapter.check_metrics(sums.metrics)
            return sums, spec.adapter.state_after(model, arrays.state, returned)
        if by_path(returned):
            warnings.warn(
                "evaluate's loss returns state, so it seems to run in training mode; give initialize an eval_fn",
                stacklevel=1,
            )
        return sums, arrays.state

    return loss


def _layer_by_layer(spec: StepSpec, pipeline: Pipeline, masters: Arrays, evaluating: bool) -> LossFn:
    """`pipeline`, reading each layer from its master weights as it runs, with no backward pass for frozen layers."""
    stacked = {path: param for path, param in spec.params.items() if is_under(path, pipeline.layers)}
    first_trained = [param.update.trained_layers.start for param in stacked.values() if param.update.trainable]
    read_layer = layer_reader(stacked, masters, spec.compute_dtype)
    is_offloaded = any(param.placements.master.host and not param.placements.working for param in stacked.values())

    def loss_fn(model: Any, batch: PyTree, key: jax.Array) -> LossSums:
        # With `none`, the backward pass would keep every layer that was read.
        remat = pipeline.remat_of(model)
        remat = "dots" if remat == "none" and is_offloaded else remat
        result, block_sums = scan_layers(
            pipeline,
            model,
            batch,
            key,
            remat=remat,
            frozen_layers=0 if evaluating else min(first_trained, default=0),
            read_layer=None if remat == "none" else read_layer,
        )
        return add_block_sums(to_sums(result, count_rows(batch))[0], block_sums)

    return loss_fn


def _weights(spec: StepSpec, state: State) -> Arrays:
    """The parameters in the compute dtype."""
    return {
        path: state.working[path] if path in state.working else spec.params[path].cast(master, spec.compute_dtype)
        for path, master in state.params.items()
    }


def _microbatches(spec: StepSpec, state: State, batch: PyTree) -> tuple[PyTree, jax.Array]:
    """The batch as [microbatches, rows, ...], and a random key for each microbatch."""

    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(spec.compute_dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    # Held-out data ends in a batch of any size, which gets as many microbatches as its rows allow.
    count = math.gcd(count_rows(batch), spec.batch.microbatches)
    keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), count)
    return split_microbatches(jax.tree.map(cast, batch) if spec.precision.cast_inputs else batch, count), keys


def _scan_microbatches(
    spec: StepSpec,
    function: Callable[[Arrays, PyTree, jax.Array], Accumulated],
    model_state: Arrays,
    microbatches: PyTree,
    keys: jax.Array,
) -> Accumulated:
    """Adds up what `function` gives for each microbatch, passing the model's state along."""
    first = jax.tree.map(lambda leaf: leaf[0], (microbatches, keys))
    if len(keys) == 1:
        return function(model_state, *first)

    function = jax.jit(function)  # so that finding the sums' shapes does not trace the loss a second time

    def placed(grads: Arrays) -> Arrays:
        return {
            path: spec.params[path].placements.accumulator.constrain(grad.astype(spec.precision.accumulate))
            for path, grad in grads.items()
        }

    def add(so_far: Accumulated, inputs: tuple[PyTree, jax.Array]) -> tuple[Accumulated, None]:
        new = function(so_far.model_state, *inputs)
        sums, grads = jax.tree.map(jnp.add, (so_far.sums, placed(so_far.grads)), (new.sums, placed(new.grads)))
        return Accumulated(sums, placed(grads), new.model_state), None

    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(function, model_state, *first))
    total, _ = jax.lax.scan(add, Accumulated(zeros.sums, placed(zeros.grads), model_state), (microbatches, keys))
    return total._replace(grads=placed(total.grads))
