"""Finds the stacks of layers that a Python loop indexes, as in `params["w"][i]`.

A stack holds layers if each of its matrices multiplies what came of the one before. That is not so for experts, or for
the queries, keys and values that one array holds. Other stacks belong to those layers if they are read in step.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from zerojax.graph.builder import bodies
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.products import PRODUCTS
from zerojax.params.layer_paths import LayerPaths

_CASTS = ("convert_element_type", "copy", "sharding_constraint", "stop_gradient")
# What JAX does to an index on its way to a `dynamic_slice` or a `gather`.
_ON_INDICES: Mapping[str, Callable[..., Any]] = {
    "lt": lambda op, x, y: [x < y],
    "add": lambda op, x, y: [x + y],
    "select_n": lambda op, which, *cases: [np.choose(np.asarray(which, int), cases)],
    "iota": lambda op: [np.indices(op.outputs[0].shape)[op.params["dimension"]]],
    "unstack": lambda op, x: np.moveaxis(x, op.params["axis"], 0),
    "slice": lambda op, x: [x[op.params["start_indices"]]],
    **dict.fromkeys(["convert_element_type", "squeeze", "broadcast_in_dim"], lambda op, x: [x]),
}


@dataclasses.dataclass(eq=False)
class IndexedStack:
    """A parameter, or a cast of one, of which the loss takes single indices of the first dim."""

    value: Value
    path: str
    taken: dict[Value, int] = dataclasses.field(default_factory=dict)  # the index of each value that is taken from it
    reads: dict[int, int] = dataclasses.field(default_factory=dict)  # the position at which each index meets the batch
    follows: set[tuple[int, int]] = dataclasses.field(default_factory=set)  # the second multiplies what the first gave

    @property
    def is_a_chain(self) -> bool:
        return len(self.reads) > 1 and self.follows.issuperset(itertools.pairwise(self.reads))

    def is_in_step_with(self, other: "IndexedStack") -> bool:
        """Whether each of its indices is read after the other's previous index, and before the other's next."""
        if self.value.shape[0] != other.value.shape[0] or not self.reads or self.reads.keys() - other.reads.keys():
            return False
        return all(
            self.reads.get(index, -1) < other.reads[following]
            and other.reads[index] < self.reads.get(following, np.inf)
            for index, following in itertools.pairwise(other.reads)
        )


def find_indexed_layers(
    graph: Graph, paths: LayerPaths, path_of: Callable[[Value], str | None]
) -> list[list[IndexedStack]]:
    """The stacks of each run of layers. `path_of` gives the model's path of a value that is a parameter."""
    stacks = [stack for stack in _indexed(graph, path_of) if stack.path in paths.may_be_stacked]
    if not any(stack.value.ndim > 2 for stack in stacks):
        return []
    _follow(graph, stacks)
    runs, spans = [], list[range]()
    for chain in sorted((x for x in stacks if x.is_a_chain), key=lambda stack: -stack.value.size):
        if not any(position in span for span in spans for position in chain.reads.values()):
            run = [stack for stack in stacks if stack.is_in_step_with(chain)]
            stacks = [stack for stack in stacks if stack not in run]
            positions = [position for stack in run for position in stack.reads.values()]
            spans += [range(min(positions), max(positions) + 1)] if run else []
            if run and not _serves_numbered_layers(run, graph.ops[spans[-1].start : spans[-1].stop], paths, path_of):
                runs.append(run)
    return runs


def _indexed(graph: Graph, path_of: Callable[[Value], str | None]) -> list[IndexedStack]:
    found: dict[Value, IndexedStack] = {}
    for op in graph.ops:
        if op.inputs and op.inputs[0].sources and (indices := _indices_taken(op)):
            param = stack = op.inputs[0]
            while param.producer and param.producer.name in _CASTS:
                param = param.producer.inputs[0]
            if path := path_of(param):
                found.setdefault(stack, IndexedStack(stack, path)).taken.update(zip(op.outputs, indices, strict=True))
    return list(found.values())


def _indices_taken(op: Op) -> range | None:
    """For each result of `op`, the one index of its operand's first dim that it holds. Only a `slice` may hold less."""
    shape = op.inputs[0].shape
    if op.name == "unstack" and op.params["axis"] == 0:
        return range(shape[0])
    if op.name == "slice" and shape and op.params["limit_indices"][0] == op.params["start_indices"][0] + 1:
        return range(op.params["start_indices"][0], op.params["limit_indices"][0])
    if op.name not in ("dynamic_slice", "gather") or not shape or tuple(op.params["slice_sizes"]) != (1, *shape[1:]):
        return None
    if op.inputs[1].size == 1 and (op.name != "gather" or op.params["dimension_numbers"].start_index_map == (0,)):
        index = _known(op.inputs[1])
        if index is not None and 0 <= index.item() < shape[0]:
            return range(index.item(), index.item() + 1)
    return None


def _known(value: Value) -> np.ndarray | None:
    """The integers of an index that depends on nothing, in any shape if there is one of them."""
    if value.is_float or value.uses_weights or value.is_activation:
        return None
    if (op := value.producer) is None:
        return None if isinstance(value.constant, jax.core.Tracer) else np.asarray(value.constant)
    if op.name not in _ON_INDICES or (value.size > 1 and op.name != "iota"):
        return None
    operands = [*map(_known, op.inputs)]
    if any(operand is None for operand in operands):
        return None
    return np.asarray(_ON_INDICES[op.name](op, *operands)[op.outputs.index(value)])


def _follow(graph: Graph, stacks: list[IndexedStack]) -> None:
    """Fills in the stacks' `reads` and `follows`. Each index of each stack has a bit, in masks of what values hold."""
    bits = {key: 1 << bit for bit, key in enumerate({(x, index) for x in stacks for index in x.taken.values()})}
    weights = {value: {(stack, index)} for stack in stacks for value, index in stack.taken.items()}
    masks: dict[Value, int] = collections.defaultdict(int)
    for position, op in enumerate(graph.ops):
        read = set().union(*(weights.get(value, ()) for value in op.inputs))
        if not any(value.is_activation for value in op.inputs):
            weights |= dict.fromkeys(op.outputs, read) if read else {}
            continue
        mask = 0
        for value in op.inputs:
            mask |= masks[value]
        for stack, index in read if any(value.size > 1 for value in op.outputs) else ():
            stack.reads.setdefault(index, position)
            if stack.value.ndim > 2 and (op.name in PRODUCTS or bodies(op)):
                stack.follows.update((earlier, index) for earlier in stack.reads if mask & bits[stack, earlier])
        for key in read:
            mask |= bits[key]
        masks.update(dict.fromkeys(op.outputs, mask))


def _serves_numbered_layers(
    run: list[IndexedStack], ops: list[Op], paths: LayerPaths, path_of: Callable[[Value], str | None]
) -> bool:
    """Whether the stacks lie within one of many numbered layers, or are the smaller part of those that `ops` run."""
    homes = {paths.layer_of.get(stack.path) for stack in run}
    if len(homes) == 1 and (home := homes.pop()):
        return len(run[0].reads) <= len({x for x in paths.layer_of.values() if x.family == home.family})
    numbered = {value for op in ops for value in op.inputs if path_of(value) in paths.layer_of}
    own = {stack.value for stack in run}
    return sum(value.size for value in numbered - own) > sum(value.size for value in own)
