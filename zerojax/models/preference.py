"""Direct preference optimisation (DPO) of a built-in model, on pairs of answers."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.graph.operations import as_reference
from zerojax.loss import Loss
from zerojax.models.llama import Block, LanguageLoss, Llama, language_model_loss, log_probabilities
from zerojax.pipeline.parts import Unit
from zerojax.pipeline.protocol import Pipeline

Streams = tuple[jax.Array, jax.Array]
"""The activations of the model and of its reference, each with a row for every answer."""


class _WithReference(LanguageLoss):
    has_reference: ClassVar[bool] = True


def preference_loss(beta: float) -> Pipeline:
    """For batches of `tokens`, `targets` and `mask`, each [pairs, 2, length], with the chosen answer first.

    The reference is the model as the run began, without adapters. Neither has dropout, and experts add no losses.
    """

    def after(model: Llama, x: Streams, unit: Unit) -> Loss:
        inputs = zip(_both(model), (x[0], jax.lax.stop_gradient(x[1])), strict=True)
        logits = (jnp.dot(each.norm(x), each.head(), preferred_element_type=jnp.float32) for each, x in inputs)
        return _loss(beta, unit.batch, *logits)

    def translated(model: Any, batch: Any, key: jax.Array) -> Loss:
        return _loss(beta, batch, *(each(jax.lax.collapse(batch["tokens"], 0, 2)) for each in _both(model)))

    translated.has_reference = True  # type: ignore[attr-defined]
    parts: dict[str, Any] = {"before": _embed, "block": _block, "after": after}
    return _WithReference(
        layers="layers", remat=language_model_loss.remat, translated=((*parts.values(),), translated), **parts
    )


def _both(module: nnx.Module) -> tuple[Any, Any]:
    module.eval()
    return module, as_reference(module)


def _by_answer(unit: Unit) -> Unit:
    answers = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), unit.batch)
    return dataclasses.replace(unit, batch=answers, whole=answers)


def _embed(model: Llama, unit: Unit) -> Streams:
    own, reference = (language_model_loss.before(each, _by_answer(unit)) for each in _both(model))
    return own, jax.lax.stop_gradient(reference)


def _block(layer: Block, x: Streams, unit: Unit) -> Streams:
    inputs = x[0], jax.lax.stop_gradient(x[1])
    own, reference = (each(x, _by_answer(unit))[0] for each, x in zip(_both(layer), inputs, strict=True))
    return own, reference


def _loss(beta: float, batch: Any, *logits: jax.Array) -> Loss:
    """From the `logits` of the model and of its reference."""
    targets, mask = (jax.lax.collapse(batch[name], 0, 2) for name in ("targets", "mask"))
    own, reference = (jnp.where(mask, log_probabilities(each, targets), 0).sum(-1).reshape(-1, 2) for each in logits)
    rewards, counts = beta * (own - reference), batch["mask"].any((1, 2)).astype(jnp.float32)
    margins = rewards[:, 0] - rewards[:, 1]
    metrics = {
        "margin": margins,
        "accuracy": margins > 0,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }
    means = {name: (counts * values).sum() / jnp.maximum(counts.sum(), 1) for name, values in metrics.items()}
    return Loss(total=-(counts * jax.nn.log_sigmoid(margins)).sum(), count=counts.sum(), metrics=means)
