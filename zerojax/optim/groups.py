"""Applies `optimizer.rules`: each parameter's group, rate, decay and matrix."""

import fnmatch
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zerojax.config.schema import OptimizerConfig, Rule
from zerojax.errors import ConfigError, format_list, nearest
from zerojax.optim.roles import is_named_as_no_matrix
from zerojax.params.spec import BALANCE, CUSTOM, EMPTY, FROZEN, Matrix, ParamInfo, Role, Roles, UpdateSpec, as_tuples
from zerojax.sharding.axes import Dim
from zerojax.sharding.experts import ROUTED, ROUTING_BIAS


def assign(
    parameters: Mapping[str, ParamInfo], config: OptimizerConfig, roles: Roles, *, custom: bool = False
) -> dict[str, UpdateSpec]:
    """How each parameter is updated. It checks the rules, but for `split`, which needs the final `roles`.

    Args:
        custom: whether all that are not frozen form one group.
    """
    if not any(math.prod(parameter.shape) for parameter in parameters.values()):
        raise ConfigError("the model has no floating-point parameters to train; in NNX, wrap arrays in nnx.Param")
    paths = [path for parameter in parameters.values() for path in parameter.paths]
    for index, rule in enumerate(config.rules):
        for pattern in (rule.match, *rule.exceptions):
            if not _matches(paths, [pattern]):
                also = ", from model.lora.also_train" if rule.exceptions[:1] == ("*/lora/*",) else ""
                raise ConfigError(
                    f"optimizer.rules[{index}]{also}: the pattern '{pattern}' matches no parameter; it must match a "
                    f"whole path, with * for any part. The nearest paths are {', '.join(nearest(pattern, paths, 4))}"
                )
    ignored = [r.match for r in config.rules if r.use or r.matrix or r.split or r.weight_decay is not None]
    if custom and ignored:
        warnings.warn(
            f"with your own optimizer, only lr_scale has an effect in the rules {format_list(ignored)}", stacklevel=4
        )
    updates = update_specs(parameters, config, roles, custom=custom)
    if not any(update.trainable for update in updates.values()):
        freezing = [f"'{rule.match}'" for rule in config.rules if not np.all(rule.lr_scale)]
        if not freezing:
            raise ConfigError("the model itself has frozen every parameter; set requires_grad on those to train")
        raise ConfigError(
            f"every parameter is frozen, by lr_scale 0 on {format_list(freezing)}; narrow those optimizer.rules "
            "(scales multiply, so a later rule cannot undo a 0)"
        )
    return updates


def update_specs(
    parameters: Mapping[str, ParamInfo], config: OptimizerConfig, roles: Roles, *, custom: bool = False
) -> dict[str, UpdateSpec]:
    return {path: update_spec(info, config, roles.get(path), custom=custom) for path, info in parameters.items()}


def check_split_rules(
    parameters: Mapping[str, ParamInfo], updates: Mapping[str, UpdateSpec], config: OptimizerConfig
) -> None:
    """Raises unless each rule with `split` matches a matrix of Muon's or a frozen one, and divides Muon's outputs."""
    for index, rule in enumerate(config.rules):
        if not rule.split:
            continue
        own = {path: updates[path] for path, info in parameters.items() if rule in matching_rules(info, config)}
        matrices = {path: update.matrix for path, update in own.items() if update.matrix}
        if not matrices and all(update.trainable for update in own.values()):
            found = format_list(f"{path} ({update.group})" for path, update in own.items()) if own else "exceptions"
            raise ConfigError(
                f"optimizer.rules[{index}].split applies to no matrix that Muon trains: '{rule.match}' matches only "
                f"{found}. Remove split, or give Muon the parameter with 'use: muon' and, above rank 2, with "
                "matrix: {in: [...], out: [...]}"
            )
        shares, total = (rule.split, sum(rule.split)) if isinstance(rule.split, tuple) else ((1,), rule.split)
        for path, matrix in matrices.items():
            outputs = matrix.sizes(own[path].shape)[1]
            if own[path].shares == rule.split and any(outputs * share % total for share in shares):
                raise ConfigError(
                    f"optimizer.rules[{index}].split has {total} shares, which do not divide the {outputs} outputs "
                    f"of {path} {own[path].shape} in dims {list(matrix.out_dims)}; give a count or shares whose sum "
                    f"divides {outputs}, or narrow the pattern '{rule.match}'"
                )


def _matches(paths: Sequence[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(path, pattern) for path in paths for pattern in patterns)


def matching_rules(parameter: ParamInfo, config: OptimizerConfig) -> list[Rule]:
    paths = parameter.paths
    return [rule for rule in config.rules if _matches(paths, [rule.match]) and not _matches(paths, rule.exceptions)]


def update_spec(
    parameter: ParamInfo, config: OptimizerConfig, role: Role | None = None, *, custom: bool = False
) -> UpdateSpec:
    shape, rules = parameter.shape, matching_rules(parameter, config)
    if math.prod(shape) == 0:
        return UpdateSpec(shape, EMPTY)
    lr_scale = 0.0 if parameter.is_frozen or parameter.is_reference else _lr_scale(parameter, rules)
    if not np.any(lr_scale):
        return UpdateSpec(shape, FROZEN, lr_scale=0.0)
    if parameter.stays_float32 and parameter.paths[0].endswith(ROUTING_BIAS):
        return UpdateSpec(shape, BALANCE, config.routing_bias_rate, lr_scale)
    if custom:
        return UpdateSpec(shape, CUSTOM, 1.0, lr_scale)

    weight_decay = next((r.weight_decay for r in reversed(rules) if r.weight_decay is not None), config.weight_decay)
    asked = next((rule.use for rule in reversed(rules) if rule.use), None)
    group: str = asked or config.name
    if group == "muon":
        matrix = _matrix(
            parameter, role or Role(), rules, per_layer=isinstance(lr_scale, tuple), is_required=bool(asked)
        )
        if matrix:
            lr = config.lr if config.muon.lr is None else config.muon.lr
            shares = next((rule.split for rule in reversed(rules) if rule.split), 1)
            return UpdateSpec(shape, group, lr, lr_scale, weight_decay, matrix, shares=shares)
        group = "adamw"
    return UpdateSpec(shape, group, config.lr, lr_scale, weight_decay)


def _lr_scale(parameter: ParamInfo, rules: list[Rule]) -> float | tuple[Any, ...]:
    product = np.ones(())
    for rule in rules:
        if (rule.layers or isinstance(rule.lr_scale, tuple)) and parameter.dims[:1] == (Dim.EXPERTS,):
            raise ConfigError(
                f"the rule '{rule.match}' picks layers of a stack, but the first dim of {parameter.paths[0]} is its "
                "experts; pick layers with the pattern, and experts with the key experts"
            )
        if isinstance(rule.lr_scale, tuple) and parameter.shape[:1] != (len(rule.lr_scale),):
            raise ConfigError(
                f"the rule '{rule.match}' has {len(rule.lr_scale)} values of lr_scale, but {parameter.paths[0]} has "
                f"shape {parameter.shape}; give one value for each layer along the first dim, or narrow the pattern"
            )
        # Transposed, arrays broadcast by their first dims.
        is_picked = _picked_layers(rule, parameter).T & _picked_experts(rule, parameter).T
        product = product * np.where(is_picked, rule.lr_scale, 1.0)
    return as_tuples(product.T)


def _picked_layers(rule: Rule, parameter: ParamInfo) -> np.ndarray:
    if not rule.layers:
        return np.array(True)
    is_picked = np.zeros(parameter.shape[:1] or 0, bool)
    is_picked[slice(*(int(bound) if bound else None for bound in rule.layers.split(":")))] = True
    if not is_picked.any():
        raise ConfigError(
            f"the rule '{rule.match}' has layers '{rule.layers}', which picks none of the first dim of "
            f"{parameter.paths[0]} {parameter.shape}; change the slice, or narrow the pattern"
        )
    return is_picked


def _picked_experts(rule: Rule, parameter: ParamInfo) -> np.ndarray:
    """For each index of the parameter's dims up to that of its experts, whether the rule applies there."""
    named = (rule.experts or ()) + (rule.except_experts or ())
    if not named:
        return np.array(True)
    if Dim.EXPERTS not in parameter.dims:
        raise ConfigError(
            f"the rule '{rule.match}' picks experts, but {parameter.paths[0]} has none; narrow the pattern, as in "
            f"'*{ROUTED}/*', and freeze the other parameters with another rule"
        )
    shape = parameter.shape[: parameter.dims.index(Dim.EXPERTS) + 1]
    if outside := [number for number in named if not 0 <= number < shape[-1]]:
        raise ConfigError(
            f"the rule '{rule.match}' names expert {outside[0]}, but {parameter.paths[0]} has {shape[-1]} experts; "
            f"number them from 0 to {shape[-1] - 1}"
        )
    numbers = np.broadcast_to(np.arange(shape[-1]), shape)
    return np.isin(numbers, rule.experts or numbers) & ~np.isin(numbers, rule.except_experts or ())


def _matrix(
    parameter: ParamInfo, role: Role, rules: list[Rule], *, per_layer: bool, is_required: bool
) -> Matrix | None:
    """The matrix for Muon, or None for AdamW. `is_required` says that a rule has `use: muon`."""
    path, shape = parameter.paths[0], parameter.shape
    is_vector = len(shape) - per_layer < 2
    rule = next((rule for rule in reversed(rules) if rule.matrix), None)
    is_described = rule is not None or (role.matrix is not None and any(each.split for each in rules))
    # A rule that describes a matrix asks for Muon, but its pattern often matches the layer's bias too.
    is_named_by_a_rule = is_described and not is_named_as_no_matrix(parameter)
    if not is_required and (is_vector or not (role.is_hidden or is_named_by_a_rule)):
        return None
    if is_vector:
        raise ConfigError(f"a rule has 'use: muon' for {path}, whose shape {shape} is not a matrix; narrow the pattern")
    if rule:
        matrix = read_matrix(rule, parameter)
    elif role.matrix:
        matrix = _for_each_layer(role.matrix) if per_layer else role.matrix
    elif len(shape) == 2:
        matrix = Matrix((0,), (1,))
    else:
        raise ConfigError(
            f"a rule has 'use: muon' for {path}, whose shape {shape} is not a matrix; "
            "add matrix: {in: [...], out: [...]} to the rule"
        )
    if per_layer and 0 in matrix.dims:
        raise ConfigError(
            f"{path} {shape} has an lr_scale for each layer, but its first dim is part of its matrix; "
            "give it one lr_scale, or narrow the pattern"
        )
    return matrix


def _for_each_layer(matrix: Matrix) -> Matrix:
    """With a rate for each of its indices, the first dim is a stack, even if one product takes all of it at once."""
    return Matrix(*(tuple(dim for dim in side if dim != 0) or side for side in matrix))


def read_matrix(rule: Rule, parameter: ParamInfo) -> Matrix:
    assert rule.matrix
    ndim, dims = len(parameter.shape), rule.matrix.in_dims + rule.matrix.out_dims
    if any(not -ndim <= dim < ndim for dim in dims) or len({dim % ndim for dim in dims}) < len(dims):
        raise ConfigError(
            f"the rule '{rule.match}' has the matrix dims {list(dims)}, but {parameter.paths[0]} has shape "
            f"{parameter.shape}; name dims from 0 to {ndim - 1}, each once, or narrow the pattern"
        )
    return Matrix(*(tuple(dim % ndim for dim in side) for side in (rule.matrix.in_dims, rule.matrix.out_dims)))
