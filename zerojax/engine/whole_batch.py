"""The sums and gradients of a loss that is not a sum over its microbatches, as the whole batch would give them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Evaluator, LossInputs, Value
from zerojax.loss import LossSums, add_layer_sums
from zerojax.microbatches.division import Crossing, Division, Passes
from zerojax.params.stacks import unstacked
from zerojax.params.trees import Arrays
from zerojax.passes.line import LINE

_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.max,
    "reduce_and": jnp.min,
}

Stacks = list[jax.Array]
"""Arrays with a first dim of microbatches."""


def over_whole_batch(
    division: Division,
    spec: StepSpec,
    inputs: LossInputs,
    run: Callable[[Stacks, Stacks, bool], tuple[LossSums, Arrays]],
    factor: Any,
    in_model_order: Callable[[Arrays], Arrays],
) -> tuple[LossSums, Arrays]:
    """The sums, and unless `factor` is None, the gradients of that times their total.

    Args:
        inputs: those of the whole batch, with the parameters as they are stored.
        run: runs all the microbatches with these feeds and cotangents, and backward too if it is told to.
    """
    whole, count, line = division.whole, division.microbatches, division.line
    wanted = line[: division.differentiable]
    read = [name for name, param in spec.params.items() if not division.weights.isdisjoint(param.model_paths)]

    def evaluator(trained: Arrays, stacks: Stacks) -> Evaluator:
        weights = unstacked(in_model_order({name: inputs.params[name] for name in read} | trained), spec.params)
        tail = Evaluator(whole.inputs[1:], inputs[1:])
        values = {path: whole.inputs.params[path] for path in weights}
        tail.learn(values, {path: weight.astype(values[path].dtype) for path, weight in weights.items()})
        tail.learn([crossing.value for crossing in line], list(map(_joined, line, stacks)))
        return tail

    def total(trained: Arrays, moving: Stacks, stacks: Stacks) -> tuple[jax.Array, LossSums]:
        sums = jax.tree.map(jnp.asarray, evaluator(trained, moving + stacks[len(moving) :])(whole.outputs.sums))
        return factor * sums.total, sums

    def differentiate(stacks: Stacks) -> tuple[LossSums, Arrays, Stacks]:
        trained = {name: inputs.params[name] for name in read if name in spec.trained}
        (grads, cotangents), sums = jax.grad(total, (0, 1), has_aux=True)(trained, stacks[: len(wanted)], stacks)
        return sums, grads, [cotangent / factor for cotangent in cotangents]

    zeros = [jnp.zeros_like(_cut(x, jnp.zeros(x.value.shape), count), _dtype(x.value)) for x in line]
    before = evaluator({}, zeros)
    feeds = [_cut(crossing, jnp.asarray(before(crossing.value)), count) for crossing in division.feeds]
    if factor is None:
        stacks, of_layers = _parted(run(feeds, zeros[: len(wanted)], False)[0])
        return add_layer_sums(jax.tree.map(jnp.asarray, evaluator({}, stacks)(whole.outputs.sums)), of_layers), {}

    # A gradient that is scaled afterwards could leave float16's range before that.
    is_float16 = spec.scales_loss or spec.precision.accumulate == "float16"
    passes = Passes.TWO if division.passes is Passes.SCALED and is_float16 else division.passes
    first = _parted(run(feeds, zeros[: len(wanted)], False)[0])[0] if passes is Passes.TWO else zeros
    sums, direct, cotangents = differentiate(first)
    handed_over, grads = run(feeds, [jnp.ones(count)] if passes is Passes.SCALED else cotangents, True)
    stacks, of_layers = _parted(handed_over)
    if passes is not Passes.TWO:
        sums, direct, cotangents = differentiate(stacks)
    if passes is Passes.SCALED:
        grads = {name: (grad * cotangents[0][0]).astype(grad.dtype) for name, grad in grads.items()}
    for name, grad in direct.items():
        grads[name] += spec.params[name].placements.accumulator.constrain(grad.astype(grads[name].dtype))
    return add_layer_sums(sums, of_layers), grads


def _parted(sums: LossSums) -> tuple[Stacks, LossSums]:
    """The values on the line, and the sums that a `Pipeline`'s blocks have added."""
    return sums.metrics[LINE].value, sums._replace(metrics={k: x for k, x in sums.metrics.items() if k != LINE})


def _dtype(value: Value) -> Any:
    return jnp.float32 if value.is_float else int


def _cut(crossing: Crossing, whole: jax.Array, count: int) -> jax.Array:
    """What each microbatch gets of an array. They take the groups of rows by stride, as in `split_microbatches`."""
    if (digit := crossing.digit) is None:
        return jnp.broadcast_to(whole, (count, *whole.shape))
    before, after = whole.shape[: digit.dim], whole.shape[digit.dim + 1 :]
    stacked = jnp.moveaxis(whole.reshape(*before, -1, count, digit.inner, *after), digit.dim + 1, 0)
    return stacked.reshape(count, *before, -1, *after)


def _joined(crossing: Crossing, stack: jax.Array) -> jax.Array:
    value, digit = crossing.value, crossing.digit
    if digit:
        by_group = stack.reshape(len(stack), *value.shape[: digit.dim], -1, digit.inner, *value.shape[digit.dim + 1 :])
        whole = jnp.moveaxis(by_group, 0, digit.dim + 1).reshape(value.shape)
    elif crossing.reduction:
        whole = _REDUCTIONS[crossing.reduction](stack, 0)
    else:
        whole = stack.sum(0) if crossing.ratio == 1 else stack.sum(0) * crossing.ratio
    return (whole if value.is_float else jnp.round(whole)).astype(value.dtype)
