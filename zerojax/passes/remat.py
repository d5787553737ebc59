"""Says of each layer what it keeps for its backward pass. The back ends act on that.

Under `auto` a layer keeps only its input here. `zerojax.passes.spend` then adds what there is room for.
"""

import itertools

from zerojax.analysis.layer_bounds import span
from zerojax.engine.spec import StepSpec
from zerojax.errors import format_list
from zerojax.graph.builder import replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Layer


def choose_remat(graph: Graph, spec: StepSpec) -> Graph:
    if spec.layers.path is None and not graph.layers:
        return graph.with_note("layers: not looked for, since layers.path is null")
    found = format_list((span(list(run)) for _, run in itertools.groupby(graph.layers, lambda x: x.repeat)), 8)
    if reason := _why_not_run_again(graph, spec):
        is_asked_for = spec.remat not in ("auto", "none") or spec.layers.offload
        warning = f"layers.remat and layers.offload have no effect on this loss: {reason}" if is_asked_for else None
        return graph.with_note(
            f"layers: {found or 'none found'}; the loss runs as it is written, since {reason}", warning
        )
    # With `none`, the backward pass would keep every layer that was read from the host.
    remat = "dots" if spec.remat == "none" and spec.zero.offload_params else spec.remat
    fields = {"remat": "full" if remat == "auto" else remat, "offloads_input": spec.layers.offload}
    graph = replace(
        graph, lambda op, build: build.copy(op, **fields) if isinstance(op, Layer) else None, inside_calls=False
    )
    offload = ", inputs in host memory" if spec.layers.offload else ""
    return graph.with_note(f"layers: {found}; remat {remat}{offload}")


def _why_not_run_again(graph: Graph, spec: StepSpec) -> str | None:
    if not graph.layers:
        if spec.layer_paths.layer_of:
            return "it does not run the parts with numbered paths one after another"
        return "no paths differ only in a number, and it loops over no stack of weights; set layers.path"
    for layer in (layer for layer in graph.layers if layer.effects):
        for op in Dataflow(layer.body).ops:
            if any("Debug" not in type(effect).__name__ for effect in op.effects):
                return f"{layer.label} calls {op.name}, which has side effects and so cannot be run again"
    return None
