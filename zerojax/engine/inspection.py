"""What the engine learns by reading the loss at its first step, and what it tells the user of that."""

import itertools
import logging
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax

from zerojax.analysis.matrices import find_roles
from zerojax.analysis.splits import Splits
from zerojax.analysis.uses import large_constants, scanned_inputs
from zerojax.backends.balance import choose_residence, describe_stages, share_out
from zerojax.backends.cut import StageCut
from zerojax.backends.scan import group_into_scans
from zerojax.backends.stage_stacks import StageStacks
from zerojax.backends.stage_work import StageWork
from zerojax.engine.spec import StepSpec
from zerojax.errors import format_list
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph
from zerojax.optim.roles import from_trace
from zerojax.params.spec import Roles
from zerojax.passes.float8 import describe_float8
from zerojax.passes.indexing import indexed_layers
from zerojax.pipeline.assignment import Residence
from zerojax.sharding.axes import TENSOR, Dim, Dims, axis_size

_log = logging.getLogger("zerojax")


class Findings(NamedTuple):
    """What the loss as it is written shows about the parameters."""

    roles: Roles
    dims: Mapping[str, Dims]  # with the splits that it suggests, and the layers of the stacks that it scans over
    written: frozenset[str]  # the parameters that it writes to
    lines: tuple[str, ...]  # for the summary


class Inspection(NamedTuple):
    """What the passes have made of the loss."""

    lines: tuple[str, ...]  # for the summary
    staged_layers: int = 0  # how many layers the pipeline stages share out
    run_lengths: tuple[int, ...] | None = None  # of the stages' runs of layers, if their arithmetic has decided them
    residence: Residence | None = None
    can_keep_residuals: bool = True


def read_findings(graph: Graph, spec: StepSpec) -> Findings:
    flow, parts, lines = Dataflow(graph), axis_size(spec.mesh, TENSOR), []
    if constants := large_constants(flow):
        size = sum(value.nbytes for value in constants) / 2**20
        lines.append(
            f"the loss closes over {size:,.1f} MiB of arrays ({format_list(map(str, constants), 3)}), which are whole "
            "on every device; to shard them, make them a part of the model and freeze it with lr_scale: 0"
        )
    dims = {path: info.dims for path, info in spec.infos.items()}
    if spec.has_guessed_splits:
        splits = Splits(flow, {path: dims[path] for path, info in spec.infos.items() if info.split_by}, parts)
        dims = {path: splits.dims.get(path, (None,) * len(dims[path])) for path in dims}
        if note := splits.shortfall():
            lines.append(note)
            if jax.process_index() == 0:
                _log.warning("%s", note)
    for path in looped_stacks(graph, spec):
        if dims[path][0] is None and spec.infos[path].shape[0] >= spec.stages:
            dims[path] = (Dim.LAYERS, *dims[path][1:])
    return Findings(read_roles(graph, spec), dims, frozenset(graph.outputs.params), (*graph.notes, *lines))


def looped_stacks(graph: Graph, spec: StepSpec) -> set[str]:
    """The parameters that the loss scans over, or indexes in a loop."""
    stacks = [value for op in graph.ops for value in scanned_inputs(op)]
    stacks += [x.value for run in indexed_layers(graph, spec.layer_paths, lambda value: value.param)[1] for x in run]
    return {value.param for value in stacks if value.param and value.param in spec.layer_paths.may_be_stacked}


def read_roles(graph: Graph, spec: StepSpec) -> Roles:
    return from_trace(spec.parameters, find_roles(graph))


def inspect(graph: Graph, spec: StepSpec, findings: Findings) -> Inspection:
    """Raises if the graph, which has been through the passes, cannot be cut into the pipeline's stages."""
    notes = sorted(graph.notes, key=lambda note: not note.startswith("layers:"))
    (layers, *lines), staged = dict.fromkeys((*notes, *findings.lines)), []
    lengths, imbalance, residence, can_keep = None, None, None, True
    if spec.schedule:
        cut = StageCut(graph, spec.schedule.stages, spec.schedule.virtual_stages)
        residence = choose_residence(cut, spec, spec.schedule.virtual_stages)
        assignment = residence.assignment if residence else share_out(cut, spec, spec.schedule.virtual_stages)
        (layers, *more), imbalance = describe_stages(cut, spec, assignment)
        can_keep = StageWork(cut, StageStacks(cut, spec, assignment), spec, 1, {}, None).can_keep_residuals
        if not can_keep and spec.remat != "full":
            more.append(
                "remat full, since the stages' layers differ in code or in what is frozen, or have side effects"
            )
        lines, staged, lengths = [*more, *lines], cut.layers, assignment.lengths
    elif graph.layers and graph.layers[0].remat:
        scanned = sum(len(group) for group in group_into_scans(graph.layers, spec.params) if len(group) > 1)
        layers = layers.replace("; remat ", f"; {scanned} of {len(graph.layers)} scanned, remat ")
    for warning in filter(None, (*graph.warnings, imbalance)):
        warnings.warn(warning, stacklevel=1)
    return Inspection((layers, *lines), len(staged), lengths, residence, can_keep)


def before_inspection(spec: StepSpec, declared_layers: int) -> Inspection:
    """What can be said until the loss has been read."""
    lines = []
    if spec.layers.path is None and not declared_layers:
        lines.append("layers: not looked for, since layers.path is null")
    elif not declared_layers:
        names = sorted(set(spec.layer_paths.layer_of.values()), key=lambda layer: layer.family)
        families = [f"{len([*same])} at {name}" for name, same in itertools.groupby(names, lambda layer: layer.family)]
        lines.append(
            f"layers: {format_list(families) or 'none'} by their paths; the first step reads the loss to find them"
        )
    if spec.precision.float8:
        lines.append(
            describe_float8(spec, "the layers' large weight products; the first step reads the loss to find them")
        )
    return Inspection(tuple(lines), declared_layers)
