"""What the engine learns by reading the loss at its first step, and what it tells the user of that."""

import collections
import itertools
import logging
import math
import re
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import jax

from zerojax.engine.losses import rewriting_helps, why_left_as_written
from zerojax.engine.spec import StepSpec
from zerojax.errors import ConfigError, format_list
from zerojax.float8.choosing import NARROWEST
from zerojax.optim import groups
from zerojax.sharding.axes import TENSOR, Dim, Dims, axis_size
from zerojax.sharding.mesh import platform_of
from zerojax.splitting.choosing import Choice
from zerojax.tracing.cutting import StageCut
from zerojax.tracing.findings import find_matrix, find_tables, large_constants
from zerojax.tracing.graph import Graph
from zerojax.tracing.paths import AUTO
from zerojax.tracing.pieces import Piece
from zerojax.tracing.rewriting import group_into_scans
from zerojax.tracing.rows import find_comparison

_log = logging.getLogger("zerojax")


class Inspection(NamedTuple):
    tables: frozenset[str] = frozenset()  # the parameters that the loss uses as embeddings
    staged_layers: int = 0  # how many layers of a plain loss the pipeline stages share out
    lines: tuple[str, ...] = ()  # for the summary
    splits: Mapping[str, Dims] = {}  # of the parameters that the tensor axis is to split


def needs_splits(spec: StepSpec) -> bool:
    """Whether it is still a guess how the tensor axis splits some parameter."""
    return spec.splits_by_trace and axis_size(spec.mesh, TENSOR) > 1 and len(spec.decided_dims) < len(spec.params)


def is_worth_inspecting(spec: StepSpec) -> bool:
    """A `Pipeline` names its own layers, so it is read only for splits, Muon's routing, float8 or compared rows."""
    has_guesses = any(param.form == "unknown" and param.update.group == "muon" for param in spec.params.values())
    has_guesses |= needs_splits(spec) or spec.precision.float8
    return spec.stack is None or has_guesses or bool(_ambiguous(spec)) or spec.batch.microbatches > 1


def inspect(
    spec: StepSpec, graph: Graph, pieces: list[Piece], choice: Choice | None, in_float8: set[str]
) -> Inspection:
    """Raises if the loss lacks the layers that the config names, or cannot be cut into the pipeline's stages."""
    _warn_with_matrix_rules(spec, graph)
    if spec.batch.microbatches > 1 and (op := find_comparison(graph, spec.batch.group)):
        warnings.warn(
            f"the loss compares rows with each other at {op.line}, but sees only one of {spec.batch.microbatches} "
            "microbatches at a time. If the rows that belong together are consecutive, set batch.group to their "
            f"number, which is now {spec.batch.group}. If each row needs all the others, set batch.microbatches to 1",
            stacklevel=1,
        )
    if spec.stack is None and spec.layers.path not in (AUTO, None) and not pieces:
        raise ConfigError(
            f"layers.path '{spec.layers.path}' gives no layers that the loss runs one after another; it should match "
            "each layer, as 'blocks/*' does, or name a stack that the model runs with a scan"
        )
    lines, staged = [], []
    if spec.stack is None and spec.schedule:
        staged = StageCut(graph, pieces, spec.schedule.stages, spec.schedule.virtual_stages).layers
        others = [piece.name for piece in pieces if piece not in staged]
        lines = [f"layers: {_span(staged)}, shared out among the stages"]
        lines += [f"layers on the first or last stage: {format_list(others)}"] if others else []
    elif spec.stack is None:
        lines = [_describe_layers(spec, pieces)]
    if spec.precision.float8:
        lines.append(_describe_float8(spec, in_float8, bool(pieces or spec.stack)))
    if constants := large_constants(graph):
        size = sum(value.size * value.aval.dtype.itemsize for value in constants) / 2**20
        lines.append(
            f"the loss closes over {size:,.1f} MiB of arrays ({format_list(map(str, constants), 3)}), which are whole "
            "on every device; to shard them, make them a part of the model and freeze it with lr_scale: 0"
        )
    if choice and (note := choice.shortfall()):
        lines.append(note)
        if jax.process_index() == 0:
            _log.warning("%s", note)
    return Inspection(find_tables(graph), len(staged), tuple(lines), choice.dims if choice else {})


def before_inspection(spec: StepSpec) -> tuple[str, ...]:
    """The summary's lines on layers and float8 until the loss has been read."""
    float8 = _float8_line(spec, "the layers' large weight products; the first step reads the loss to find them")
    return (*_expected_layers(spec), *[float8] * spec.precision.float8)


def _expected_layers(spec: StepSpec) -> tuple[str, ...]:
    if spec.stack is not None:
        return ()
    if spec.layers.path is None:
        return ("layers: not looked for, since layers.path is null",)
    layers = sorted(set(spec.layer_paths.layer_of.values()), key=lambda layer: layer.family)
    families = [f"{len([*same])} at {name}" for name, same in itertools.groupby(layers, lambda layer: layer.family)]
    by_paths = f"{format_list(families)} by their paths" if families else "none by their paths"
    return (f"layers: {by_paths}; the first step reads the loss to find them",)


def _describe_layers(spec: StepSpec, pieces: list[Piece]) -> str:
    if spec.layers.path is None:
        return _expected_layers(spec)[0]
    if pieces:
        reason = why_left_as_written(spec, pieces)
        runs = (list(run) for _, run in itertools.groupby(pieces, key=lambda piece: piece.repeat))
        found = format_list(map(_span, runs), 8)
        if not reason:
            scanned = sum(len(group) for group in group_into_scans(pieces, spec.params) if len(group) > 1)
            offload = ", inputs in host memory" if spec.layers.offload else ""
            remat = "dots" if spec.layers.remat == "none" and spec.zero.offload_params else spec.layers.remat
            return f"layers: {found}; {scanned} of {len(pieces)} scanned, remat {remat}{offload}"
    elif spec.layer_paths.layer_of:
        found, reason = "none found", "it does not run the parts with numbered paths one after another"
    else:
        found, reason = "none found", "no paths differ only in a number, and it scans over no weights; set layers.path"
    if rewriting_helps(spec) and (spec.layers.remat != "none" or spec.layers.offload):
        warnings.warn(f"layers.remat and layers.offload have no effect on this loss: {reason}", stacklevel=1)
    return f"layers: {found}; the loss runs as it is written, since {reason}"


def _describe_float8(spec: StepSpec, paths: set[str], has_layers: bool) -> str:
    if not paths:
        reason = (
            f"no layer multiplies by a matrix of at least {NARROWEST} x {NARROWEST} that qualifies; see docs/float8.md"
            if has_layers
            else "it applies only to layers, and none were found; set layers.path to a pattern that matches them"
        )
        warnings.warn(f"precision.float8 has no effect on this loss: {reason}", stacklevel=1)
        return f"float8: no product, since {reason}"
    sizes = {path: math.prod(param.shape) for path, param in spec.params.items()}
    by_pattern: dict[str, list[str]] = collections.defaultdict(list)
    for path in sizes:
        by_pattern[re.sub(r"\d+", "*", path, count=1)].append(path)
    names = []
    for pattern, own in by_pattern.items():
        names += [pattern] if len(own) > 1 and paths.issuperset(own) else [path for path in own if path in paths]
    share = sum(sizes[path] for path in paths) / sum(sizes.values())
    return _float8_line(spec, f"the products with {format_list(names, 24)}; {share:.1%} of the parameters")


def _float8_line(spec: StepSpec, products: str) -> str:
    label = "float8, emulated on CPUs" if platform_of(spec.mesh) == "cpu" else "float8"
    has_experts = any(Dim.EXPERTS in param.dims for param in spec.params.values())
    return f"{label}: {products}" + f"; the routed experts' products stay in {spec.compute_dtype}" * has_experts


def _span(pieces: list[Piece]) -> str:
    return f"{len(pieces)} from {pieces[0].name} to {pieces[-1].name}" if len(pieces) > 1 else pieces[0].name


def _ambiguous(spec: StepSpec) -> list[str]:
    return groups.ambiguous(spec.params, spec.optimizer_config) if spec.optimizer.for_params else []


def _warn_with_matrix_rules(spec: StepSpec, graph: Graph) -> None:
    paths = _ambiguous(spec)
    matrices = {path: find_matrix(graph.inputs[0].params[path]) for path in paths}
    if rules := groups.matrix_rules({path: matrix for path, matrix in matrices.items() if matrix}, spec.params):
        warnings.warn(
            f"by the way that the loss multiplies them, these optimizer.rules would give Muon the kernels that AdamW "
            f"now trains: {format_list(rules, 12)}",
            stacklevel=1,
        )
