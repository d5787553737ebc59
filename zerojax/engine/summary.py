"""The table that says how each parameter is trained and where it lives."""

import collections
import html
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from zerojax.engine.program import Program
from zerojax.engine.spec import StepSpec
from zerojax.errors import format_list
from zerojax.params.layer_paths import by_pattern
from zerojax.params.spec import CUSTOM, UpdateSpec, split_dim
from zerojax.params.trees import PyTree
from zerojax.pipeline.assignment import LayerAssignment
from zerojax.sharding.axes import TENSOR, axis_size
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement


class Summary(str):
    """The table as text.

    Attributes:
        bytes_per_device: of `weights`, `optimizer` and `model_state`, which the engine keeps, and of
            `gradients`, which last for a step.
        groups: the number of parameter elements in each group that has any.
        offloaded_bytes: what each device keeps in host memory besides.
        kernels: the lines that say which kernels the step uses, and why it does without others.
    """

    bytes_per_device: dict[str, int]
    groups: dict[str, int]
    offloaded_bytes: int
    kernels: list[str]
    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def summarize(program: Program) -> Summary:
    spec, arrays = program.spec, program.step_arrays
    held: dict[str | None, int] = collections.Counter()
    for array in jax.tree.leaves(arrays):
        held[array.owner] += _bytes(array)
    groups: dict[str, int] = collections.Counter()
    rows = [("parameter", "shape", "group", "rate", "placement", "bytes/device")]
    stored = {path: param for param in spec.params.values() for path in param.model_paths}
    for path, param in spec.by_path.items():
        update, home = param.update, stored[path]
        groups[update.group] += math.prod(update.shape)
        placement, moments = (
            _placement(x, bool(home.members)) for x in (home.placements.master, home.placements.moments)
        )
        if update.trainable and moments != placement:
            placement += f"; moments {moments}"
        size = format_bytes(held[home.name] / len(home.model_paths))
        group = f"{update.group}, {param.quantised.code}" if param.quantised else update.group
        rows.append((" = ".join(param.paths), str(update.shape), group, _rate(update), placement, size))
    rows = _folded(rows)
    sizes = {
        "weights": _bytes((arrays.params, arrays.working)),
        "optimizer": _bytes((arrays.optimizer, arrays.ema)),
        "model_state": _bytes(arrays.model),
        "gradients": sum(
            param.placements.accumulator.bytes_per_device(spec.precision.accumulate) for param in spec.trained.values()
        ),
    }
    groups = {group: size for group, size in sorted(groups.items()) if size}
    offloaded = _bytes(arrays, host=True)
    axes = " x ".join(f"{axis} {size}" for axis, size in spec.mesh.shape.items())
    platform, stage = platform_of(spec.mesh), spec.zero.stage
    by_group = ", ".join(f"{group} {size:,}" for group, size in groups.items())
    by_kind = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(size)}" for kind, size in sizes.items() if size)
    above = [f"mesh: {axes} ({platform}), ZeRO stage {stage}, {spec.compute_dtype.name} compute"]
    above += filter(None, (*program.inspection.lines, program.memory_line))
    if spec.has_guessed_groups:
        above.append("muon: the first step reads the loss to find the hidden matrices; until then, groups are guesses")
    if spec.additions.is_guess:
        above.append("lora: the first step reads the loss to find the matrices; until then, the adapters are guesses")
    above += program.kernels.describe() + describe_splits(spec)
    above += _pipeline(spec, program.inspection.staged_layers, program.inspection.run_lengths)
    clipping = f"; gradients clipped to norm {limit:g}" if (limit := spec.optimizer_config.clip_norm) else ""
    below = [
        f"groups: {by_group}; {sum(groups.values()):,} parameters in all{clipping}",
        f"bytes per device: {by_kind}" + (f"; {format_bytes(offloaded)} for each on the host" if offloaded else ""),
    ]
    summary = Summary("\n".join([*above, *_align(rows), *below]))
    summary.bytes_per_device, summary.groups, summary._html = sizes, groups, _as_html(above, rows, below)
    summary.offloaded_bytes, summary.kernels = offloaded, program.kernels.describe()
    return summary


def _folded(rows: Sequence[tuple[str, ...]]) -> list[Any]:
    """More than four rows that differ only in the first number of their paths become one."""
    alike = collections.defaultdict(list)
    for row in rows:
        alike[re.sub(r"(?<=[/_])\d+(?=/)", "*", row[0], count=1), *row[1:]].append(row)
    shown = {row: row for members in alike.values() if len(members) <= 4 for row in members}
    shown |= {x[0]: (f"{key[0]} (each of {len(x)})", *key[1:]) for key, x in alike.items() if len(x) > 4}
    return [shown[row] for row in rows if row in shown]


def describe_splits(spec: StepSpec) -> list[str]:
    """How the tensor axis splits the model, and what decided it."""
    if axis_size(spec.mesh, TENSOR) == 1:
        return []
    sources = {"rule": "optimizer.rules", "annotation": "Flax's annotations", "trace": "the traced loss"}
    lines = []
    for source, name in sources.items():
        dims = {path: split_dim(info.dims) for path, info in spec.infos.items() if info.split_by == source}
        shown = [
            f"{pattern} {'whole' if dim is None else f'dim {dim}'}"
            for dim in set(dims.values())
            if dim is not None or source == "rule"
            for pattern in by_pattern([path for path in dims if dims[path] == dim], spec.by_path)
        ]
        lines += [f"tensor: by {name}, {format_list(sorted(shown), 24)}"] if shown else []
    if spec.has_guessed_splits:
        return [*lines, "tensor: the first step reads the loss to choose splits; until then, the table has guesses"]
    sizes = [(math.prod(info.shape), split_dim(info.dims) is not None) for info in spec.infos.values()]
    share = sum(size for size, is_split in sizes if is_split) / sum(size for size, _ in sizes)
    return [*lines, f"tensor: {share:.1%} of the parameters are split"]


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def _bytes(arrays: PyTree, *, host: bool = False) -> int:
    """What a device holds of a tree of `StateArray`s, or with `host`, what is kept for it in host memory."""
    held = (array for array in jax.tree.leaves(arrays) if array.placement.host == host)
    return sum(array.placement.bytes_per_device(array.dtype) for array in held)


def _pipeline(spec: StepSpec, layers: int, lengths: tuple[int, ...] | None) -> list[str]:
    if not (schedule := spec.schedule):
        return []
    counts = LayerAssignment(layers, schedule.stages, schedule.virtual_stages, lengths).counts
    shares = f"{schedule.virtual_stages} virtual stages, " if schedule.virtual_stages > 1 else ""
    shares += f"layers {' then '.join('+'.join(map(str, runs)) for runs in counts.T)}, " if layers else ""
    line = (
        f"pipeline: {schedule.name}, {shares}{schedule.microbatches} microbatches x "
        f"{schedule.chunks} chunks, {schedule.ticks} ticks, bubble {float(schedule.bubble):.1%}"
    )
    return [line, schedule.draw()] if spec.report.draw_schedule else [line]


def _rate(update: UpdateSpec) -> str:
    if not update.trainable:
        return "0"
    if np.ndim(update.lr_scale) > 1:
        counts = collections.Counter(update.scales.flat).most_common()
        return ", ".join(f"{update.lr * scale:.3g} in {count}" for scale, count in counts) + " experts"
    rates = " ".join(f"{update.lr * scale:.3g}" for scale in update.scales.flat)
    return f"x {rates}" if update.group == CUSTOM else rates


def _placement(placement: Placement, is_a_stack: bool) -> str:
    """Of a stack of like parameters, it describes one layer."""
    shown = placement.layer() if is_a_stack else placement
    dims = [
        f"dim {dim} over {' and '.join(axes)}" + (f", padded to {stored}" if stored != shown.shape[dim] else "")
        for dim, (axes, stored) in enumerate(zip(shown.axes, shown.stored_shape, strict=True))
        if axes
    ]
    on_a_stage = ["on its stage"] if is_a_stack and placement.axes[0] else []
    return (", ".join(on_a_stage + dims) or "replicated") + (", on the host" if placement.host else "")


def _align(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]


def _as_html(above: Sequence[str], rows: Sequence[Sequence[str]], below: Sequence[str]) -> str:
    """Jupyter would typeset what stands between two dollar signs, were it not for the class."""

    def line(row: Sequence[str], tag: str) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row) + "</tr>"
        )

    top, bottom = ("<pre>" + html.escape("\n".join(lines)) + "</pre>" for lines in (above, below))
    table = f"<thead>{line(rows[0], 'th')}</thead><tbody>{''.join(line(row, 'td') for row in rows[1:])}</tbody>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{top}<table>{table}</table>{bottom}</div>'
