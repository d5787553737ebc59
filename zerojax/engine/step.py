"""The training step and the evaluation step, as pure functions of arrays in logical shapes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.engine.accumulation import gradients, measure
from zerojax.engine.loss import LossFn
from zerojax.engine.state import Blueprint, State
from zerojax.kernels.norm import power_sums
from zerojax.kernels.norm_backends import Kernel
from zerojax.optim.clipping import clip
from zerojax.trees import PyTree

_STEP_METRICS = ("loss", "grad_norm", "lr", "skipped", "step")
_EVALUATION_METRICS = ("loss", "count")


class Health(NamedTuple):
    """What the host needs to say why a step was skipped."""

    skipped_in_a_row: jax.Array
    step: jax.Array
    counted: jax.Array
    squares: jax.Array  # of each trained leaf's gradient norm


def train_step(
    plan: Blueprint, loss_fn: LossFn, norm_kernel: Kernel, state: State, batch: PyTree
) -> tuple[State, dict[str, Any], Health]:
    """Accumulate, norm, update, commit or skip."""
    trained, config = plan.trained, plan.config
    model_state, (sums, grads) = gradients(plan, loss_fn, state, batch, _STEP_METRICS)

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
    sums = measure(plan, eval_fn, state, batch, _EVALUATION_METRICS)
    return sums.means() | {"count": sums.count}
