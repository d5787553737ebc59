"""The first values of the parameters that an engine adds, and the adapters that reading the loss leads to."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from zerojax.analysis.matrices import find_roles
from zerojax.engine.inspection import looped_stacks
from zerojax.engine.spec import StepSpec
from zerojax.errors import ConfigError, format_list
from zerojax.graph.graph import Graph
from zerojax.params.additions import factor_paths, reference_path
from zerojax.params.trees import Arrays
from zerojax.sharding.stored import make_stored, pack, unpack
from zerojax.sharding.transfer import to_devices


def first_additions(spec: StepSpec, names: Collection[str], own: Arrays, keys: Mapping[str, Any]) -> Arrays:
    """These added parameters, as `spec.by_path` stores them.

    Args:
        own: the model's parameters, of which references are copies.
        keys: those of the model's seeds.
    """
    additions, placements = spec.additions, {path: param.placements.master for path, param in spec.by_path.items()}
    given = {
        name: to_devices(factor, placements[name], spec.by_path[name].dtype)
        for path, seed in spec.targets.seeds.items()
        for name, factor in zip(factor_paths(path), seed.factors or (), strict=False)
        if name in names
    }
    wanted = {name: placements[name] for name in names if name not in given}
    copied = {path: own[path] for path in additions.references if reference_path(path) in wanted}

    def made(copied: Arrays) -> Arrays:
        logical = unpack({path: placements[path] for path in copied}, copied)
        values = {reference_path(path): weight.copy() for path, weight in logical.items()}
        for path in additions.adapters:
            values |= additions.first_factors(path, spec.infos[path].shape, spec.seed, keys.get(path))
        return pack(wanted, {name: values[name].astype(spec.by_path[name].dtype) for name in wanted})

    with jax.set_mesh(spec.mesh):
        return given | (make_stored(made, wanted, copied) if wanted else {})


def with_traced_adapters(spec: StepSpec, graph: Graph) -> StepSpec:
    """The step with adapters on the matrices that the loss shows. Raises if a parameter was wrongly quantised."""
    is_unsure = any(spec.infos[path].form == "unknown" for path in spec.quantised)
    if not (spec.additions.is_guess or is_unsure):
        return spec
    roles = find_roles(graph)
    spec.targets.check_quantised(
        spec.quantised, roles, [x for x, value in graph.inputs.params.items() if value.consumers]
    )
    if not spec.additions.is_guess:
        return spec
    adapters = spec.targets.adapters(roles, looped_stacks(graph, spec))
    return spec.with_additions(dataclasses.replace(spec.additions, adapters=adapters, is_guess=False))


def check_none_is_lost(guessed: StepSpec, traced: StepSpec, read: Callable[[str], np.ndarray]) -> None:
    """Raises if an adapter that the loss shows to be a wrong guess has been given values."""
    wrong = (path for path, x in guessed.additions.adapters.items() if traced.additions.adapters.get(path) != x)
    if changed := [path for path in wrong if read(factor_paths(path)[1]).any()]:
        raise ConfigError(
            f"the adapters of {format_list(changed)} were set before the loss showed their matrices, and do not fit "
            "those; call engine.summary(batch) before you set them"
        )


def check_merge(spec: StepSpec) -> None:
    """Warns if a copy of the model has its adapters merged in 16 bits."""
    adapted = (record for record in spec.adapter.records if record.path in spec.additions.adapters)
    if narrow := {record.dtype.name for record in adapted if record.dtype.itemsize < 4}:
        warnings.warn(
            f"the model came in {min(narrow)}, which rounds away much of what adapters add to a weight; to keep all "
            "of it in engine.model, build the model in float32, and store it narrower with precision.frozen",
            stacklevel=4,
        )
