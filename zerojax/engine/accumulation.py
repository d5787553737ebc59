"""A batch's loss and gradients, added up over its microbatches: in a plain loop, or by the pipeline."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.adapters import ModelArrays
from zerojax.engine.batches import count_rows, cut
from zerojax.engine.loss import Tally, tally
from zerojax.engine.pipelined import run_pipeline
from zerojax.engine.state import Blueprint, State
from zerojax.pipeline.schedules import make_schedule
from zerojax.sharding.mesh import row_shards
from zerojax.trees import Arrays, PyTree

Sums = tuple[Tally, Arrays]  # with the gradient of the total, for the leaves that are trained


def gradients(
    plan: Blueprint, loss_fn: Any, state: State, batch: PyTree, reserved: tuple[str, ...]
) -> tuple[Arrays, Sums]:
    """The model's new state, and the sums. Frozen leaves are split off before `grad`."""
    weights, keys = _weights(plan, state), _keys(state, plan.config.batch.microbatches)
    if plan.schedule:
        return state.model, run_pipeline(plan, loss_fn, plan.schedule, weights, state.model, batch, keys, reserved)

    def gradient(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Arrays, Sums]:
        def total(live: Arrays) -> tuple[jax.Array, tuple[Tally, Arrays]]:
            model = plan.adapter.for_loss(ModelArrays(weights | live, model_state))
            sums, returned = tally(loss_fn(model, microbatch, key), count_rows(microbatch), reserved)
            plan.adapter.check_metrics(sums.metrics)
            return sums.total, (sums, plan.adapter.state_after(model, model_state, returned))

        grads, (sums, model_state) = jax.grad(total, has_aux=True)({path: weights[path] for path in plan.trained})
        return model_state, (sums, {path: grad.astype(jnp.float32) for path, grad in grads.items()})

    return _accumulate(gradient, plan, state.model, batch, keys)


def measure(plan: Blueprint, eval_fn: Any, state: State, batch: PyTree, reserved: tuple[str, ...]) -> Tally:
    # Held-out data ends in a batch of any size, so take as many microbatches as its rows allow.
    rows_each, left_over = divmod(count_rows(batch), row_shards(plan.mesh))
    microbatches = 1 if left_over else math.gcd(rows_each, plan.config.batch.microbatches)
    weights, keys = _weights(plan, state), _keys(state, microbatches)
    if plan.schedule:
        schedule = make_schedule("forward", plan.schedule.stages, microbatches, plan.schedule.chunks)
        return run_pipeline(plan, eval_fn, schedule, weights, state.model, batch, keys, reserved)[0]

    def loss(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Arrays, Sums]:
        model = plan.adapter.for_loss(ModelArrays(weights, model_state), evaluating=True)
        return model_state, (tally(eval_fn(model, microbatch, key), count_rows(microbatch), reserved)[0], {})

    _, (sums, _) = _accumulate(loss, plan, state.model, batch, keys)
    return sums


def _weights(plan: Blueprint, state: State) -> Arrays:
    """The parameters as the loss sees them."""
    return {
        path: state.working[path] if path in state.working else plan.cast(path, master)
        for path, master in state.params.items()
    }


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
        return sums[0], {path: plan.layouts[path].accumulator.constrain(grad) for path, grad in sums[1].items()}

    def add(carry: tuple[Arrays, Sums], inputs: tuple[PyTree, jax.Array]) -> tuple[tuple[Arrays, Sums], None]:
        model_state, part = function(carry[0], *inputs)
        return (model_state, placed(jax.tree.map(jnp.add, placed(carry[1]), placed(part)))), None

    inputs = cut(batch, len(keys)), keys
    _, shapes = jax.eval_shape(function, model_state, *jax.tree.map(lambda x: x[0], inputs))
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    model_state, sums = jax.lax.scan(add, (model_state, placed(zeros)), inputs)[0]
    return model_state, placed(sums)
