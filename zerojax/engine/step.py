"""The training step and the evaluation step, as pure functions of arrays in logical shapes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.engine.adapters import ModelArrays
from zerojax.engine.batches import count_rows, cut
from zerojax.engine.loss import LossFn, Tally, tally
from zerojax.engine.state import Blueprint, State
from zerojax.kernels.norm import power_sums
from zerojax.kernels.norm_backends import Kernel
from zerojax.optim.clipping import clip
from zerojax.trees import Arrays, PyTree

_STEP_METRICS = ("loss", "grad_norm", "lr", "skipped", "step")
_EVALUATION_METRICS = ("loss", "count")
_Sums = tuple[Tally, Arrays]  # with the gradient of the total


class Health(NamedTuple):
    """What the host needs to say why a step was skipped."""

    skipped_in_a_row: jax.Array
    step: jax.Array
    counted: jax.Array
    squares: jax.Array  # of each trained leaf's gradient norm


def train_step(
    plan: Blueprint, loss_fn: LossFn, norm_kernel: Kernel, state: State, batch: PyTree
) -> tuple[State, dict[str, Any], Health]:
    """Split, accumulate, norm, update, commit or skip."""
    trained, config = plan.trained, plan.config
    weights = _weights(plan, state)
    frozen = {path: weight for path, weight in weights.items() if path not in trained}

    def gradient(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Arrays, _Sums]:
        def total(live: Arrays) -> tuple[jax.Array, tuple[Tally, Arrays]]:
            model = plan.adapter.for_loss(ModelArrays(live | frozen, model_state))
            sums, returned = tally(loss_fn(model, microbatch, key), count_rows(microbatch), _STEP_METRICS)
            plan.adapter.check_metrics(sums.metrics)
            return sums.total, (sums, plan.adapter.state_after(model, model_state, returned))

        grads, (sums, model_state) = jax.grad(total, has_aux=True)({path: weights[path] for path in trained})
        return model_state, (sums, {path: grad.astype(jnp.float32) for path, grad in grads.items()})

    model_state, (sums, grads) = _accumulate(gradient, plan, state, batch, config.batch.microbatches)

    placements = [plan.layouts[path].optimizer for path in trained]
    grads = {
        path: placement.constrain(treatment.where_trained(grads[path], 0.0))
        for (path, treatment), placement in zip(trained.items(), placements, strict=True)
    }
    # The kernel reads the sums as they lie. Their 1/count, like the clip factor, is fused into the update.
    squares = power_sums(list(grads.values()), placements, 2, norm_kernel)
    norm = jnp.where(sums.count == 0, 0.0, jnp.sqrt(squares.sum()) / sums.count)
    grads = clip({path: grad / sums.count for path, grad in grads.items()}, norm, config.optimizer.clip_norm)

    masters = {path: plan.layouts[path].optimizer.constrain(state.params[path]) for path in trained}
    means = sums.means()
    updates, optimizer = plan.optimizer.update(grads, state.optimizer, masters, value=means["loss"])
    params = {path: trained[path].where_trained(master + updates[path], master) for path, master in masters.items()}

    applied = jnp.isfinite(norm) & (sums.count > 0)
    params, optimizer, model_state = jax.tree.map(
        lambda new, old: jnp.where(applied, new, old).astype(old.dtype),
        (params, optimizer, model_state),
        (masters, state.optimizer, state.model),
    )
    after = state._replace(
        params=state.params | params,
        working=state.working | plan.working_copies(params),
        optimizer=optimizer,
        model=model_state,
        step=state.step + 1,
        skipped_in_a_row=jnp.where(applied, 0, state.skipped_in_a_row + 1),
    )
    metrics = means | {
        "grad_norm": norm,
        "lr": plan.optimizer.rate(state.optimizer),
        "skipped": ~applied,
        "step": after.step,
    }
    if config.report.leaf_grad_norms:
        norms = jnp.where(sums.count == 0, 0.0, jnp.sqrt(squares) / sums.count)
        metrics |= {f"grad_norm/{path}": norms[index] for index, path in enumerate(trained)}
    return after, metrics, Health(after.skipped_in_a_row, after.step, sums.count, squares)


def evaluation_step(plan: Blueprint, eval_fn: LossFn, state: State, batch: PyTree) -> dict[str, Any]:
    weights = _weights(plan, state)

    def measure(model_state: Arrays, microbatch: PyTree, key: jax.Array) -> tuple[Arrays, _Sums]:
        model = plan.adapter.for_loss(ModelArrays(weights, model_state), evaluating=True)
        sums, _ = tally(eval_fn(model, microbatch, key), count_rows(microbatch), _EVALUATION_METRICS)
        return model_state, (sums, {})

    # Held-out data ends in a batch of any size, so take as many microbatches as its rows allow.
    rows_each, left_over = divmod(count_rows(batch), plan.mesh.size)
    microbatches = 1 if left_over else math.gcd(rows_each, plan.config.batch.microbatches)
    _, (sums, _) = _accumulate(measure, plan, state, batch, microbatches)
    return sums.means() | {"count": sums.count}


def _weights(plan: Blueprint, state: State) -> Arrays:
    """The parameters as the loss sees them."""
    return {
        path: state.working[path] if path in state.working else plan.cast(path, master)
        for path, master in state.params.items()
    }


def _accumulate(
    function: Callable[[Arrays, PyTree, jax.Array], tuple[Arrays, _Sums]],
    plan: Blueprint,
    state: State,
    batch: PyTree,
    microbatches: int,
) -> tuple[Arrays, _Sums]:
    """Adds up the sums that `function` gives for each microbatch, passing the model's state along."""
    keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), microbatches)
    if microbatches == 1:
        return function(state.model, batch, keys[0])

    function = jax.jit(function)  # so that finding the sums' shapes does not trace the loss a second time

    def placed(sums: _Sums) -> _Sums:
        return sums[0], {path: plan.layouts[path].accumulator.constrain(grad) for path, grad in sums[1].items()}

    def add(carry: tuple[Arrays, _Sums], inputs: tuple[PyTree, jax.Array]) -> tuple[tuple[Arrays, _Sums], None]:
        model_state, part = function(carry[0], *inputs)
        return (model_state, placed(jax.tree.map(jnp.add, placed(carry[1]), placed(part)))), None

    inputs = cut(batch, microbatches), keys
    _, shapes = jax.eval_shape(function, state.model, *jax.tree.map(lambda x: x[0], inputs))
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    model_state, sums = jax.lax.scan(add, (state.model, placed(zeros)), inputs)[0]
    return model_state, placed(sums)
