"""A loss from its front end, through the passes."""

import jax

from zerojax.engine.spec import StepSpec
from zerojax.frontends.base import FrontEnd
from zerojax.graph.graph import Graph, LossInputs
from zerojax.passes import run_passes


class CompiledLoss:
    """Its methods take one microbatch's inputs, with the parameters as they are stored, or just their shapes."""

    def __init__(self, front_end: FrontEnd, spec: StepSpec) -> None:
        self.front_end, self.spec, self.evaluating = front_end, spec, front_end.evaluating
        self._graphs: dict[Graph, Graph] = {}

    def as_written(self, inputs: LossInputs, *, in_chunks: bool = True) -> Graph:
        """The graph before any pass, whose parameters have the model's own paths."""
        spec = self.spec
        by_path = {
            path: jax.ShapeDtypeStruct(spec.by_path[path].shape, weight.dtype)
            for name, weight in inputs.params.items()
            for path in spec.params[name].model_paths
        }
        chunks = spec.schedule.chunks if spec.schedule and in_chunks else 1
        return self.front_end.graph(inputs._replace(params=by_path), chunks, spec.autocast_dtype)

    def graph(self, inputs: LossInputs, *, in_chunks: bool = True) -> Graph:
        if (written := self.as_written(inputs, in_chunks=in_chunks)) not in self._graphs:
            self._graphs[written] = run_passes(written, self.spec)
        return self._graphs[written]
