"""What the engine needs of a loss, in whichever form it comes."""

import abc
from typing import Any

import jax

from zerojax.graph.builder import Builder, of_type
from zerojax.graph.graph import Graph, LossInputs, LossOutputs
from zerojax.kernels.attention import attention_dtype
from zerojax.params.adapters import ModelAdapter
from zerojax.runtime.compat import trace_context
from zerojax.shared import rows_of


class FrontEnd(abc.ABC):
    """Traces a loss into a graph. The attributes are what the loss declares before it has been traced.

    Attributes:
        stacked: the paths of the parameters that have a first dim of layers.
        layer_count: the number of those layers, or 0 if the layers are left to be found.
        remat: the model's own choice.
        can_chunk: whether the loss is exact on chunks of the sequence.
        has_reference: whether the loss reads the model `as_reference` too. Its adapters then have no dropout.
    """

    stacked: frozenset[str] = frozenset()
    layer_count, remat, can_chunk = 0, "auto", False

    def __init__(self, loss_fn: Any, adapter: ModelAdapter, *, evaluating: bool) -> None:
        self.adapter, self.evaluating = adapter, evaluating
        self.has_reference = getattr(loss_fn, "has_reference", False)
        self._graphs: dict[Any, Graph] = {}

    def graph(self, arrays: LossInputs, chunks: int, autocast_dtype: Any) -> Graph:
        """The graph for one of the `chunks` of a microbatch. Only the shapes and dtypes of `arrays` matter.

        The user's code runs once for each mesh and each set of shapes.
        """
        params, *rest = jax.tree.map(of_type, arrays)
        inputs = LossInputs(params, *rest)
        leaves, structure = jax.tree.flatten(inputs)
        key = structure, tuple(map(str, leaves)), chunks, autocast_dtype, trace_context()
        if key not in self._graphs:
            for path, value in params.items():
                value.param, value.uses_weights, value.sources = path, True, frozenset([path])
            for value in jax.tree.leaves(rows_of(inputs.batch)):
                value.uses_batch = True
            for value in jax.tree.leaves(rest):
                value.uses_state = not value.uses_batch
            build = Builder()
            with attention_dtype(autocast_dtype):
                self._graphs[key] = build.finish(*self._trace(build, inputs, chunks))
        return self._graphs[key]

    @abc.abstractmethod
    def _trace(self, build: Builder, inputs: LossInputs, chunks: int) -> tuple[LossInputs, LossOutputs]:
        """Adds the loss's operations to `build`, and returns the graph's inputs and outputs."""
