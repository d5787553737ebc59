"""A loss from its front end, through the passes."""

import functools
from typing import Any

import jax

from zerojax.engine.spec import StepSpec
from zerojax.frontends.base import FrontEnd
from zerojax.graph.graph import Graph, LossInputs
from zerojax.kernels.experts import awaiting_adapters
from zerojax.microbatches.division import Division, check_chunks, divide
from zerojax.passes import prepare, run_passes
from zerojax.passes.adapters import add_adapters
from zerojax.passes.spend import THRIFT, Spending, spend
from zerojax.shared import over_rows


class CompiledLoss:
    """Its methods take one microbatch's inputs, with the parameters as they are stored, or just their shapes."""

    def __init__(self, front_end: FrontEnd, spec: StepSpec, *, expands: bool = True) -> None:
        """Unless it `expands` them, its graph takes quantised weights as if they were not."""
        self.front_end, self.spec, self.evaluating = front_end, spec, front_end.evaluating
        has_reference, has_dropout = front_end.has_reference, not (front_end.evaluating or front_end.has_reference)
        self._adapt = functools.cache(
            lambda graph: add_adapters(graph, spec, has_reference=has_reference, has_dropout=has_dropout)
        )
        self._prepare = functools.cache(lambda graph: prepare(graph, spec))
        self._finish = functools.cache(lambda graph, division: run_passes(graph, spec, division, expands=expands))
        self._spend = functools.cache(lambda graph, spending: spend(graph, spec, spending))
        self._divisions: dict[tuple[Graph, int], Division | None] = {}

    def traced(self, inputs: LossInputs, *, in_chunks: bool = True) -> Graph:
        """The graph before any pass, whose parameters are the model's own, by their paths."""
        spec, dtypes = self.spec, dict[str, Any]()
        for name, weight in inputs.params.items():
            dtype = spec.compute_dtype if spec.params[name].quantised else jax.tree.leaves(weight)[0].dtype
            dtypes |= dict.fromkeys(spec.params[name].model_paths, dtype)
        own = {path: jax.ShapeDtypeStruct(info.shape, dtypes[path]) for path, info in spec.adapter.parameters.items()}
        chunks = spec.schedule.chunks if spec.schedule and in_chunks else 1
        with awaiting_adapters(bool(spec.additions.adapters)):
            return self.front_end.graph(inputs._replace(params=own), chunks, spec.autocast_dtype)

    def as_written(self, inputs: LossInputs, *, in_chunks: bool = True) -> Graph:
        """The graph that a model with its own code for its adapters would have."""
        return self._adapt(self.traced(inputs, in_chunks=in_chunks))

    def graph(
        self,
        inputs: LossInputs,
        division: Division | None = None,
        spending: Spending = THRIFT,
        *,
        in_chunks: bool = True,
    ) -> Graph:
        return self._spend(
            self._finish(self._prepare(self.as_written(inputs, in_chunks=in_chunks)), division), spending
        )

    def division(self, inputs: LossInputs, microbatches: int) -> Division | None:
        """How so many microbatches give the whole batch's loss, unless their sums simply add up to it."""
        part = self._prepare(self.as_written(inputs))
        if (part, microbatches) not in self._divisions:
            self._divisions[part, microbatches] = self._divide(inputs, part, microbatches)
        return self._divisions[part, microbatches]

    def _divide(self, inputs: LossInputs, part: Graph, microbatches: int) -> Division | None:
        def all_rows(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((max(microbatches, 2) * leaf.shape[0], *leaf.shape[1:]), leaf.dtype)

        def trace_whole() -> Graph:
            return self._prepare(self.as_written(inputs._replace(batch=over_rows(all_rows, inputs.batch))))

        schedule, group = self.spec.schedule, self.spec.batch.group
        if schedule and schedule.chunks > 1:
            check_chunks(part, trace_whole, group, microbatches)
            return None
        return divide(part, trace_whole, group, microbatches) if microbatches > 1 else None
