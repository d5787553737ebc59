"""What both back ends need to know of a weight in a graph: where it is stored, and how a layer gathers it."""

import jax
from jax.sharding import PartitionSpec

from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Value, sliced_from
from zerojax.params.spec import ParamSpec, ParamSpecs
from zerojax.sharding.axes import PIPELINE
from zerojax.sharding.hints import constrain, gather_weight


def stored_at(value: Value, params: ParamSpecs) -> tuple[ParamSpec | None, int | None]:
    """The parameter that `value` is, or the stack of which it is a layer, with that layer's index."""
    whole, index = sliced_from([value]) or (value, None)
    return (params[whole.param], index) if whole.param else (None, None)


def like_a_parameter(value: Value, params: ParamSpecs) -> ParamSpec | None:
    """A parameter that `value` is made of, and whose last dims it has."""
    sources = (params[name] for name in sorted(value.sources))
    return next((param for param in sources if param.shape[len(param.shape) - value.ndim :] == value.shape), None)


def gather(value: Value, weight: jax.Array, spec: StepSpec) -> jax.Array:
    """All-gathers a `weight` over the ZeRO group. If it has the dims of a parameter, it keeps their tensor split."""
    param = like_a_parameter(value, spec.params)
    if not (param and value.ndim):
        return constrain(weight)
    summed = param.placements.accumulator.without(PIPELINE).axes[-value.ndim :]
    return gather_weight(weight, param.last_dims(value.ndim), PartitionSpec(*(axes or None for axes in summed)))


def is_trained(value: Value, params: ParamSpecs) -> bool:
    """The layers of a stack count as trained from the first that is."""
    stack, index = stored_at(value, params)
    if stack and index is not None and index < stack.update.trained_layers.start:
        return False
    return any(params[name].update.trainable for name in value.sources)
