"""The training step and the evaluation step, as pure functions of arrays in logical shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.engine.gradients import Variant, accumulate, batch_count
from zerojax.engine.losses import CompiledLoss
from zerojax.engine.moving_average import next_average, with_averaged_weights
from zerojax.engine.precision import float16_sum_factor, next_scale
from zerojax.engine.residence import resident_spec
from zerojax.engine.state import State, working_copies
from zerojax.errors import ConfigError
from zerojax.kernels.norm import power_sums
from zerojax.kernels.norm_backends import Kernel
from zerojax.loss import LossSums
from zerojax.metrics import without_kinds
from zerojax.offload.update import update_in_pieces
from zerojax.optim.clipping import clip
from zerojax.optim.optimizer import update_all
from zerojax.params.spec import ParamSpec, ParamSpecs
from zerojax.params.stacks import unstacked
from zerojax.params.trees import Arrays, PyTree

_STEP_METRICS = ("loss", "grad_norm", "lr", "skipped", "step", "loss_scale")
_EVALUATION_METRICS = ("loss", "count")


class Health(NamedTuple):
    """What the host needs to say why a step was skipped."""

    skipped: jax.Array
    skipped_in_a_row: jax.Array
    step: jax.Array
    counted: jax.Array
    squares: jax.Array  # the squared gradient norm of each trained parameter
    next_scale: jax.Array | None  # if the loss scale is dynamic


def make_train_step(
    loss: CompiledLoss, norm_kernel: Kernel, variant: Variant
) -> Callable[[State, PyTree], tuple[State, dict[str, Any], Health]]:
    spec = resident_spec(loss.spec, variant.residence)
    trained, scaling = spec.trained, spec.precision.loss_scale
    update = update_in_pieces if spec.offloads and not spec.has_own_optimizer else update_all

    def train_step(state: State, batch: PyTree) -> tuple[State, dict[str, Any], Health]:
        # Accumulate. With a loss scale, the backward pass sees the mean loss times that scale.
        factor: Any = 1.0
        if spec.scales_loss:
            scale = state.loss_scale.get("scale", jnp.float32(scaling.initial))
            count = batch_count(loss, state, batch, variant)
            factor = scale / jnp.where(count > 0, count, 1)
        elif spec.precision.accumulate == "float16":
            factor = float16_sum_factor(batch_count(loss, state, batch, variant))
        sums, grads, model = accumulate(loss, state, batch, factor, variant)
        means, divisor = _metrics(sums, _STEP_METRICS), factor * sums.count

        # Take the norm. The kernel reads the sums as they lie; their divisor is fused into the update.
        grads = {
            path: p.placements.update.constrain(p.update.where_trained(grads[path], 0.0)) for path, p in trained.items()
        }
        squares = power_sums(list(grads.values()), [p.placements.update for p in trained.values()], 2, norm_kernel)

        def to_norm(squares: jax.Array) -> jax.Array:
            return jnp.where(sums.count == 0, 0.0, jnp.sqrt(squares) / divisor)

        norm = to_norm(squares.sum())
        applied = jnp.isfinite(norm) & (sums.count > 0)

        def rescale(grad: jax.Array) -> jax.Array:
            return clip(grad.astype(jnp.float32) / divisor, norm, spec.optimizer_config.clip_norm)

        # Update, or skip. As in a plain loop, the update starts from what the loss has written to a parameter.
        written = {
            path: _kept(spec.params[path], new, state.params[path], applied) for path, new in model.params.items()
        }
        params, optimizer = update(
            spec.optimizer, state.params | written, state.optimizer, grads, rescale, applied, means["loss"]
        )
        params = written | params
        loss_scale, scale_may_help = next_scale(scaling, state.loss_scale, ~jnp.isfinite(norm), applied)
        after = state._replace(
            params=state.params | params,
            working=state.working | working_copies(spec, params),
            optimizer=optimizer,
            model=jax.tree.map(lambda new, old: jnp.where(applied, new, old), model.state, state.model),
            step=state.step + 1,
            skipped_in_a_row=jnp.where(applied | scale_may_help, 0, state.skipped_in_a_row + 1),
            loss_scale=loss_scale,
            ema=next_average(spec, state.ema, params, applied),
        )

        metrics = {
            "grad_norm": norm,
            "lr": spec.optimizer.rate(state.optimizer),
            "skipped": ~applied,
            "step": after.step,
        }
        if spec.scales_loss:
            metrics["loss_scale"] = scale
        if spec.report.leaf_grad_norms:
            metrics |= {
                f"grad_norm/{path}": to_norm(x) for path, x in _by_path(squares, grads, trained, variant).items()
            }
        health = Health(~applied, after.skipped_in_a_row, after.step, sums.count, squares, loss_scale.get("scale"))
        return after, without_kinds(means) | metrics, health

    return train_step


def make_evaluation_step(loss: CompiledLoss, ema: bool, lockstep: bool) -> Callable[[State, PyTree], dict[str, Any]]:
    spec = loss.spec

    def evaluation_step(state: State, batch: PyTree) -> dict[str, Any]:
        sums = accumulate(
            loss, with_averaged_weights(spec, state) if ema else state, batch, 1.0, Variant(lockstep)
        ).sums
        return _metrics(sums, _EVALUATION_METRICS) | {"count": sums.count}

    return evaluation_step


def _by_path(squares: jax.Array, grads: Arrays, trained: ParamSpecs, variant: Variant) -> Arrays:
    """The squared norm of each of the model's own parameters, given `squares` for the stored ones."""
    by_name = dict(zip(trained, squares, strict=True))
    stacks = {name: grads[name].astype(jnp.float32) for name, param in trained.items() if param.members}
    by_layer = {name: jnp.square(stack).sum(tuple(range(1, stack.ndim))) for name, stack in stacks.items()}
    return unstacked(by_name | variant.in_model_order(by_layer), trained)


def _kept(param: ParamSpec, written: jax.Array, master: jax.Array, applied: jax.Array) -> jax.Array:
    """What the loss has `written` if the step is `applied`, and else the `master` weights, stored as those are."""
    held = param.placements.master
    kept = jnp.where(applied, written.astype(param.dtype), held.fetch(master))
    return held.pack(kept) if held.host else kept


def _metrics(sums: LossSums, reserved: tuple[str, ...]) -> dict[str, Any]:
    if taken := [name for name in sums.metrics if name in reserved]:
        raise ConfigError(f"the loss has a metric named '{taken[0]}', which the engine reports itself; rename it")
    return sums.means()
