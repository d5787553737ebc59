"""The table that says how each parameter is trained and where it lives."""

import collections
import html
import math
from collections.abc import Sequence

import jax

from zerojax.engine.program import Program
from zerojax.engine.state import Blueprint
from zerojax.optim.treatment import CUSTOM, Treatment
from zerojax.pipeline.executor import layers_per_stage
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement
from zerojax.trees import PyTree


class Summary(str):
    """The table as text.

    Attributes:
        bytes_per_device: of `weights`, `optimizer` and `model_state`, which the engine keeps, and of
            `gradients`, which last for a step.
        groups: the number of parameter elements in each group that has any.
        offloaded_bytes: what each device keeps in host memory besides.
    """

    bytes_per_device: dict[str, int]
    groups: dict[str, int]
    offloaded_bytes: int
    _html: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def summarize(program: Program) -> Summary:
    plan, state = program.plan, program.abstract_state
    moments = _moment_bytes(program)
    groups: dict[str, int] = collections.Counter()
    rows = [("parameter", "shape", "group", "rate", "placement", "bytes/device")]
    for path, treatment in plan.treatments.items():
        layout = plan.layouts[path]
        groups[treatment.group] += math.prod(treatment.shape)
        placement = _placement(layout.master)
        if treatment.trainable and layout.moments != layout.master:
            placement += f"; moments {_placement(layout.moments)}"
        held = _bytes((state.params[path], state.working.get(path))) + moments[path]
        name = " = ".join(plan.adapter.parameters[path].paths)
        rows.append((name, str(treatment.shape), treatment.group, _rate(treatment), placement, format_bytes(held)))
    sizes = {
        "weights": _bytes((state.params, state.working)),
        "optimizer": _bytes(state.optimizer),
        "model_state": _bytes(state.model),
        "gradients": sum(
            plan.layouts[path].accumulator.bytes_per_device(plan.config.precision.accumulate) for path in plan.trained
        ),
    }
    groups = {group: size for group, size in sorted(groups.items()) if size}
    offloaded = _bytes(state, host=True)
    axes = " x ".join(f"{axis} {size}" for axis, size in plan.mesh.shape.items())
    platform, stage = platform_of(plan.mesh), plan.config.zero.stage
    by_group = ", ".join(f"{group} {size:,}" for group, size in groups.items())
    by_kind = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(size)}" for kind, size in sizes.items() if size)
    above = [f"mesh: {axes} ({platform}), ZeRO stage {stage}, {plan.compute_dtype.name} compute", *_pipeline(plan)]
    clipping = f"; gradients clipped to norm {limit:g}" if (limit := plan.config.optimizer.clip_norm) else ""
    below = [
        f"groups: {by_group}; {sum(groups.values()):,} parameters in all{clipping}",
        f"bytes per device: {by_kind}" + (f"; {format_bytes(offloaded)} for each on the host" if offloaded else ""),
    ]
    summary = Summary("\n".join([*above, *_align(rows), *below]))
    summary.bytes_per_device, summary.groups, summary._html = sizes, groups, _as_html(above, rows, below)
    summary.offloaded_bytes = offloaded
    return summary


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def _bytes(tree: PyTree, *, host: bool = False) -> int:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if (leaf.sharding.memory_kind == "pinned_host") == host]
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _moment_bytes(program: Program) -> dict[str | None, int]:
    sizes: dict[str | None, int] = collections.Counter()
    for keys, leaf in jax.tree.leaves_with_path(program.abstract_state.optimizer):
        sizes[program.plan.owner(keys)] += _bytes(leaf)
    return sizes


def _pipeline(plan: Blueprint) -> list[str]:
    if not (plan.schedule and plan.parts):
        return []
    schedule, layers = plan.schedule, layers_per_stage(plan.parts.layers, plan.schedule.stages)
    line = (
        f"pipeline: {schedule.name}, layers {'+'.join(map(str, layers))}, {schedule.microbatches} microbatches x "
        f"{schedule.chunks} chunks, {schedule.ticks} ticks, bubble {float(schedule.bubble):.1%}"
    )
    return [line, schedule.draw()] if plan.config.report.draw_schedule else [line]


def _rate(treatment: Treatment) -> str:
    if not treatment.trainable:
        return "0"
    rates = " ".join(f"{treatment.lr * scale:.3g}" for scale in treatment.scales.flat)
    return f"x {rates}" if treatment.group == CUSTOM else rates


def _placement(placement: Placement) -> str:
    dims = [
        f"dim {dim} over {' and '.join(axes)}" + (f", padded to {stored}" if stored != placement.shape[dim] else "")
        for dim, (axes, stored) in enumerate(zip(placement.axes, placement.stored_shape, strict=True))
        if axes
    ]
    return (", ".join(dims) or "replicated") + ", on the host" * placement.host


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
