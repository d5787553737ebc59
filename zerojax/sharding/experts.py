"""The paths of the parameters of a `MixtureOfExperts`, and what their dims mean."""

import re

from zerojax.sharding.axes import Dim, Dims

ROUTED = "routed_experts"
ROUTING_BIAS = "routing_bias"

_ROUTING = re.compile(rf"(^|/)(router/kernel|{ROUTING_BIAS})$")
_PROJECTION = re.compile(rf"(?:^|/)({ROUTED}|shared_experts)/(gate|up|down)/(?:lora/([ab])/)?kernel$")


def is_routing(path: str) -> bool:
    """Whether this is the path of a router's matrix or bias."""
    return bool(_ROUTING.search(path))


def expert_dims(path: str, ndim: int) -> Dims | None:
    """The meanings of the dims of the parameter at `path`, or None if an expert layer has no such path."""
    if not (found := _PROJECTION.search(path)):
        return (None,) * ndim if is_routing(path) else None
    group, projection, adapter = found.groups()
    inputs = Dim.HIDDEN if projection == "down" and adapter != "b" else None
    outputs = Dim.HIDDEN if projection != "down" and adapter != "a" else None
    last = (*[Dim.EXPERTS] * (group == ROUTED), inputs, outputs)
    return (*[None] * (ndim - len(last)), *last) if ndim >= len(last) else None
