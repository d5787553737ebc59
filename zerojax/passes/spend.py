"""The last pass, which spends spare memory on speed. `zerojax.fitting` decides on what."""

from typing import NamedTuple

from zerojax.backends.remat import Remat
from zerojax.engine.spec import StepSpec
from zerojax.graph.builder import Builder, replace
from zerojax.graph.graph import Graph, Layer, Op, Value
from zerojax.passes.copies import with_copies


class Spending(NamedTuple):
    """What a step keeps in memory so as not to compute or send it again. None of it changes the result."""

    remat: Remat = "full"  # of the layers
    last_remat: Remat = "full"  # of the last `last_layers`, whose backward pass is the first to free what they keep
    last_layers: int = 0
    unrolls: bool = False  # whether the scans over layers become straight code, which copies no residual
    offloads_inputs: bool = False
    held: frozenset[str] = frozenset()  # the parameters that stay gathered for all the microbatches
    unreduced: frozenset[str] = frozenset()  # those among them whose gradients are reduced only after the last

    @property
    def is_frugal(self) -> bool:
        """Whether it buys nothing."""
        return self._replace(offloads_inputs=False) == THRIFT


THRIFT = Spending()
"""It leaves a graph as it is."""


def spend(graph: Graph, spec: StepSpec, spending: Spending) -> Graph:
    if spending == THRIFT:
        return graph
    last = graph.layers[len(graph.layers) - spending.last_layers :]

    def rule(op: Op, build: Builder) -> list[Value] | None:
        if not (isinstance(op, Layer) and op.remat):
            return None
        remat = spending.last_remat if op in last else spending.remat
        offloads = op.offloads_input or spending.offloads_inputs
        return build.copy(op, remat=remat, offloads_input=offloads, is_unrolled=spending.unrolls)

    return with_copies(replace(graph, rule, inside_calls=False), spec, spending.unreduced)
