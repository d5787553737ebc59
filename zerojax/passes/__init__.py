"""The passes that turn the loss as it is written into the loss as a step runs it.

Each is a function from a graph to a graph, and returns its argument if the config does not ask for it. It may add
lines for the summary to the graph. `zerojax.passes.adapters` comes before them all, since it adds parameters.
"""

import dataclasses

from zerojax.engine.spec import StepSpec
from zerojax.graph.graph import Graph
from zerojax.microbatches.division import Division
from zerojax.passes.activations import shard_activations
from zerojax.passes.autocast import autocast
from zerojax.passes.constraints import settle_constraints
from zerojax.passes.expand import expand_weights
from zerojax.passes.float8 import use_float8
from zerojax.passes.float32 import keep_float32
from zerojax.passes.fuse import fuse
from zerojax.passes.layers import find_layers
from zerojax.passes.line import end_at_line
from zerojax.passes.remat import choose_remat
from zerojax.passes.stacks import read_from_stacks
from zerojax.passes.summed_tiles import differentiate_summed_tiles
from zerojax.passes.tensor import split_products


def prepare(graph: Graph, spec: StepSpec) -> Graph:
    """The passes that all of a loss needs, even the part that runs once for the whole batch."""
    return keep_float32(settle_constraints(graph, spec), spec)


def run_passes(graph: Graph, spec: StepSpec, division: Division | None, *, expands: bool) -> Graph:
    """Those for the prepared graph of a microbatch."""
    graph, notes = end_at_line(graph, division), dict.fromkeys(division.notes if division else ())
    for rewrite in (
        read_from_stacks,  # from here on, parameters have the names under which they are stored
        fuse,  # while masks and the attention that reads them are still in one graph
        find_layers,  # from here on, a pass sees each kind of layer once
        choose_remat,
        autocast,
        use_float8,  # before any sharding, so that no layout changes which products it chooses
        shard_activations,
        split_products,  # after autocast, so that the devices exchange narrow arrays
        *[expand_weights] * expands,  # late, so that the others see quantised weights as the loss does
        differentiate_summed_tiles,  # last, since a pass that changed their inside would undo it
    ):
        graph = rewrite(graph, spec)
        notes |= dict.fromkeys(graph.notes)
    return dataclasses.replace(graph, notes=tuple(notes))
