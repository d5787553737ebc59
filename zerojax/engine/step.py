"""The training step and the evaluation step, as pure functions of arrays in logical shapes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.engine.accumulation import gradients, measure
from zerojax.engine.loss import LossFn
from zerojax.engine.loss_scale import next_scale
from zerojax.engine.offload import update_in_pieces
from zerojax.engine.state import Blueprint, State
from zerojax.kernels.norm import power_sums
from zerojax.kernels.norm_backends import Kernel
from zerojax.optim.clipping import clip
from zerojax.optim.elementwise import Commit
from zerojax.optim.optimizer import OptimizerState
from zerojax.trees import Arrays, PyTree

_STEP_METRICS = ("loss", "grad_norm", "lr", "skipped", "step", "loss_scale")
_EVALUATION_METRICS = ("loss", "count")


class Health(NamedTuple):
    """What the host needs to say why a step was skipped."""

    skipped: jax.Array
    skipped_in_a_row: jax.Array
    step: jax.Array
    counted: jax.Array
    squares: jax.Array  # of each trained leaf's gradient norm
    next_scale: jax.Array | None  # a dynamic loss scale


def train_step(
    plan: Blueprint, loss_fn: LossFn, norm_kernel: Kernel, state: State, batch: PyTree
) -> tuple[State, dict[str, Any], Health]:
    """Accumulate, norm, update, commit or skip."""
    trained, config, scaling = plan.trained, plan.config, plan.config.precision.loss_scale
    scale = state.loss_scale.get("scale", jnp.float32(scaling.initial)) if plan.scales_loss else None
    model_state, (sums, grads), divisor = gradients(plan, loss_fn, state, batch, _STEP_METRICS, scale)

    placements = {path: plan.layouts[path].optimizer for path in trained}
    grads = {path: placements[path].constrain(trained[path].where_trained(grads[path], 0.0)) for path in trained}
    # The kernel reads the sums as they lie. Their divisor, like the clip factor, is fused into the update.
    squares = power_sums(list(grads.values()), list(placements.values()), 2, norm_kernel)
    norm, leaf_norms = (jnp.where(sums.count == 0, 0.0, jnp.sqrt(x) / divisor) for x in (squares.sum(), squares))
    applied = jnp.isfinite(norm) & (sums.count > 0)

    def finish(grad: jax.Array) -> jax.Array:
        return clip(grad.astype(jnp.float32) / divisor, norm, config.optimizer.clip_norm)

    def commit(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(applied, new, old).astype(old.dtype)

    if plan.offloads and plan.optimizer.for_leaves:
        params, optimizer = update_in_pieces(plan, state, grads, finish, applied)
    else:
        params, optimizer = _update(plan, state, jax.tree.map(finish, grads), commit, sums.means()["loss"])

    loss_scale, is_mendable = next_scale(scaling, state.loss_scale, ~jnp.isfinite(norm), applied)
    after = state._replace(
        params=state.params | params,
        working=state.working | plan.working_copies(params),
        optimizer=optimizer,
        model=jax.tree.map(commit, model_state, state.model),
        step=state.step + 1,
        skipped_in_a_row=jnp.where(applied | is_mendable, 0, state.skipped_in_a_row + 1),
        loss_scale=loss_scale,
    )
    metrics = {"grad_norm": norm, "lr": plan.optimizer.rate(state.optimizer), "skipped": ~applied, "step": after.step}
    if scale is not None:
        metrics["loss_scale"] = scale
    if config.report.leaf_grad_norms:
        metrics |= {f"grad_norm/{path}": leaf_norms[index] for index, path in enumerate(trained)}
    health = Health(~applied, after.skipped_in_a_row, after.step, sums.count, squares, loss_scale.get("scale"))
    return after, sums.means() | metrics, health


def _update(
    plan: Blueprint, state: State, grads: Arrays, commit: Commit, loss: jax.Array
) -> tuple[Arrays, OptimizerState]:
    """All leaves at once."""
    layouts, trained = plan.layouts, plan.trained
    masters = {
        path: layouts[path].optimizer.constrain(layouts[path].master.fetch(state.params[path])) for path in trained
    }
    updates, optimizer = plan.optimizer.update(grads, state.optimizer, masters, commit=commit, value=loss)
    params = {path: trained[path].where_trained(master + updates[path], master) for path, master in masters.items()}
    return jax.tree.map(commit, params, masters), optimizer


def evaluation_step(plan: Blueprint, eval_fn: LossFn, state: State, batch: PyTree) -> dict[str, Any]:
    sums = measure(plan, eval_fn, state, batch, _EVALUATION_METRICS)
    return sums.means() | {"count": sums.count}
