"""The splits that are known before the loss has been traced: those of rules, and a first guess at the others."""

import dataclasses
import math
from collections.abc import Collection, Mapping

from zerojax.config.schema import OptimizerConfig, Rule
from zerojax.errors import ConfigError, divisors
from zerojax.optim.groups import matching_rules
from zerojax.params.spec import ParamInfo, split_dim, split_dims
from zerojax.sharding.axes import Dim


def with_first_splits(
    parameters: Mapping[str, ParamInfo], config: OptimizerConfig, parts: int, stacked: Collection[str], smallest: int
) -> dict[str, ParamInfo]:
    """The parameters as `parts` devices hold them until the first step.

    A matrix of at least `smallest` elements of which nothing is declared is split along its longest dim. That makes a
    large model fit, and is already right for most weights. The `stacked` ones have a first dim of layers.
    """

    def first(path: str, info: ParamInfo) -> ParamInfo:
        free = range(path in stacked, len(info.shape))
        if rule := next((x for x in reversed(matching_rules(info, config)) if x.tensor is not None), None):
            if Dim.EXPERTS in info.dims:
                raise ConfigError(f"the rule '{rule.match}' has tensor, but {path} splits itself; narrow the pattern")
            dims = split_dims(len(info.shape), _dim_of(rule, info, free, parts))
            return dataclasses.replace(info, dims=dims, split_by="rule")
        if info.split_by == "annotation" and info.shape[split_dim(info.dims) or 0] < parts:  # such as one key head
            info = dataclasses.replace(info, dims=(None,) * len(info.shape), split_by=None)
        if parts == 1 or info.split_by or len(free) < 2 or math.prod(info.shape) < smallest:
            return info
        longest = max(free, key=lambda dim: (info.shape[dim], dim))
        return dataclasses.replace(info, dims=split_dims(len(info.shape), longest))

    return {path: first(path, info) for path, info in parameters.items()}


def _dim_of(rule: Rule, info: ParamInfo, free: range, parts: int) -> int | None:
    if rule.tensor is False or rule.tensor is None:
        return None
    path, shape = info.paths[0], info.shape
    asked, dim = f"the rule '{rule.match}' has tensor: {rule.tensor}", rule.tensor + len(shape) * (rule.tensor < 0)
    if dim not in free:
        layers = ", whose first dim is the Pipeline's layers" * free.start
        fix = f"name a dim from {free[0]} to {free[-1]}" if free else "set it to false"
        raise ConfigError(f"{asked}, but {path} has shape {shape}{layers}; {fix}, or narrow the pattern")
    if shape[dim] < parts:
        smaller = max(size for size in divisors(parts) if size <= max(shape[dim], 1))
        raise ConfigError(
            f"{asked}, but that dim of {path} {shape} is shorter than mesh.tensor {parts}; name another dim, narrow "
            f"the pattern, or try mesh.tensor {smaller}"
        )
    return dim
