"""A batch's loss and gradients, added up over its microbatches: in a plain loop, or by the pipeline."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.adapters import ModelArrays
from zerojax.engine.batches import count_rows, cut
from zerojax.engine.fetching import fetching_layers
from zerojax.engine.loss import Tally, tally
from zerojax.engine.pipelined import run_pipeline
from zerojax.engine.protocol import Pipeline
from zerojax.engine.state import Blueprint, State
from zerojax.pipeline.schedules import make_schedule
from zerojax.sharding.mesh import row_shards
from zerojax.trees import Arrays, PyTree, by_path

Sums = tuple[Tally, Arrays]  # with the gradient of the total, for the leaves that are trained


def gradients(
    plan: Blueprint, loss_fn: Any, state: State, batch: PyTree, reserved: tuple[str, ...], scale: jax.Array | None
) -> tuple[Arrays, Sums, jax.Array]:
    """The model's new state, the sums, and what to divide the gradients by to get those of the mean loss.

    Frozen leaves are split off before `grad`. With a loss `scale`, the backward pass sees the mean times that.
    """
    (weights, loss_fn), batch = _weights(plan, state, loss_fn), _inputs(plan, batch)
    keys = _keys(state, plan.config.batch.microbatches)

    def run(live: Arrays, model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Tally, Arrays]:
        model = plan.adapter.for_loss(ModelArrays(weights | live, model_state))
        sums, returned = tally(loss_fn(model, microbatch, key), count_rows(microbatch), reserved)
        plan.adapter.check_metrics(sums.metrics)
        return sums, plan.adapter.state_after(model, model_state, returned)

    factor: Any = 1.0
    if scale is not None:
        # A count seldom depends on the weights, and then the compiler keeps nothing else of this pass.
        count = jax.lax.map(lambda x: run({}, state.model, *x)[0].count, (cut(batch, len(keys)), keys)).sum()
        factor = scale / jnp.where(count > 0, count, 1)

    def gradient(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Arrays, Sums]:
        def total(live: Arrays) -> tuple[jax.Array, tuple[Tally, Arrays]]:
            result = run(live, model_state, microbatch, key)
            return factor * result[0].total, result

        grads, (sums, after) = jax.grad(total, has_aux=True)({path: weights[path] for path in plan.trained})
        return after, (sums, grads)

    if plan.schedule:
        model_state = state.model
        sums = run_pipeline(plan, loss_fn, plan.schedule, weights, model_state, batch, keys, reserved, factor)
    else:
        model_state, sums = _accumulate(gradient, plan, state.model, batch, keys)
    return model_state, sums, factor * sums[0].count


def measure(plan: Blueprint, eval_fn: Any, state: State, batch: PyTree, reserved: tuple[str, ...]) -> Tally:
    # Held-out data ends in a batch of any size, so take as many microbatches as its rows allow.
    rows_each, left_over = divmod(count_rows(batch), row_shards(plan.mesh))
    microbatches = 1 if left_over else math.gcd(rows_each, plan.config.batch.microbatches)
    (weights, eval_fn), batch = _weights(plan, state, eval_fn), _inputs(plan, batch)
    keys = _keys(state, microbatches)
    if plan.schedule:
        schedule = make_schedule("forward", plan.schedule.stages, microbatches, plan.schedule.chunks)
        return run_pipeline(plan, eval_fn, schedule, weights, state.model, batch, keys, reserved)[0]

    def loss(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Arrays, Sums]:
        model = plan.adapter.for_loss(ModelArrays(weights, model_state), evaluating=True)
        sums, returned = tally(eval_fn(model, microbatch, key), count_rows(microbatch), reserved)
        if by_path(returned):
            warnings.warn(
                "evaluate's loss returns state, so it seems to run in training mode; give initialize an eval_fn",
                stacklevel=1,
            )
        return model_state, (sums, {})

    _, (sums, _) = _accumulate(loss, plan, state.model, batch, keys)
    return sums


def _weights(plan: Blueprint, state: State, loss_fn: Any) -> tuple[Arrays, Any]:
    """The parameters as the loss sees them, and the loss, which may have to fetch its layers itself."""
    weights = {
        path: state.working[path] if path in state.working else plan.cast(path, master)
        for path, master in state.params.items()
    }
    if isinstance(loss_fn, Pipeline) and not plan.schedule:
        return weights, fetching_layers(plan, state.params, loss_fn)
    return weights, loss_fn


def _inputs(plan: Blueprint, batch: PyTree) -> PyTree:
    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(plan.compute_dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, batch) if plan.config.precision.cast_inputs else batch


def _keys(state: State, microbatches: int) -> jax.Array:
    return jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), microbatches)


def _accumulate(
    function: Callable[[Arrays, PyTree, jax.Array], tuple[Arrays, Sums]],
    plan: Blueprint,
    model_state: Arrays,
    batch: PyTree,
    keys: jax.Array,
) -> tuple[Arrays, Sums]:
    """Adds up what `function` gives for each key's microbatch, passing the model's state along."""
    if len(keys) == 1:
        return function(model_state, batch, keys[0])

    function = jax.jit(function)  # so that finding the sums' shapes does not trace the loss a second time

    def placed(sums: Sums) -> Sums:
        dtype = plan.config.precision.accumulate
        return sums[0], {path: plan.layouts[path].accumulator.constrain(g.astype(dtype)) for path, g in sums[1].items()}

    def add(carry: tuple[Arrays, Sums], inputs: tuple[PyTree, jax.Array]) -> tuple[tuple[Arrays, Sums], None]:
        model_state, part = function(carry[0], *inputs)
        return (model_state, placed(jax.tree.map(jnp.add, placed(carry[1]), placed(part)))), None

    inputs = cut(batch, len(keys)), keys
    _, shapes = jax.eval_shape(function, model_state, *jax.tree.map(lambda x: x[0], inputs))
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    model_state, sums = jax.lax.scan(add, (model_state, placed(zeros)), inputs)[0]
    return model_state, placed(sums)
