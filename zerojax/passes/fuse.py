"""Gives the attention that a model spells out to the fused kernel, and runs other large arrays in tiles."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zerojax.backends.weights import gather
from zerojax.engine.spec import StepSpec
from zerojax.fusion.attention import Fused
from zerojax.fusion.axes import Unproven
from zerojax.fusion.calls import with_masks_moved_in, with_softmaxes_opened
from zerojax.fusion.regions import Region, find_regions, is_large_product
from zerojax.fusion.scores import read_scores
from zerojax.fusion.sums import up_to_its_sum
from zerojax.fusion.tiles import Tiles
from zerojax.graph.builder import REWRITABLE, Builder, bodies, replace
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Op, Value
from zerojax.graph.operations import ATTENTION
from zerojax.graph.products import asks_for_precision
from zerojax.graph.rows import Rows
from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import shard_count

_Replacement = tuple[list[Value], Callable[[dict[Value, Any]], Sequence[jax.Array]]]
"""The values that it reads, and the function from their arrays to the region's exits."""


def fuse(graph: Graph, spec: StepSpec) -> Graph:
    if not spec.compiler.fuse or not any(map(is_large_product, Dataflow(graph).ops)):
        return graph
    opened = with_softmaxes_opened(with_masks_moved_in(graph))
    rows, lines, chosen = Rows(Dataflow(opened)), collections.Counter[str](), dict[Op, tuple[Region, _Replacement]]()
    for body, closed_call in _graphs(opened):
        regions = list(find_regions(body, rows))
        if body is opened and regions:
            regions[-1] = _summed_if_possible(regions[-1], body, rows, spec)
        for region in regions:
            region.obstacle = f"it is inside {closed_call}" if closed_call else region.obstacle
            verdict, replacement = _choose(region, rows, spec)
            product = region.products[0]
            kind = "logits" if region.is_of_weights else "scores"
            lines[f"{kind} {product.outputs[0]} at {product.line}: {verdict}"] += 1
            chosen |= {
                value.producer: (region, replacement) for value in region.exits if replacement and value.producer
            }
    made: dict[Value, Value] = {}

    def rule(op: Op, build: Builder) -> list[Value] | None:
        if op not in chosen:
            return None
        region, (inputs, function) = chosen[op]
        if region.exits[0] not in made:
            results = build.call(lambda arrays: function(dict(zip(inputs, arrays, strict=True))), build.early(inputs))
            made.update(zip(region.exits, results, strict=True))
        return [made.get(old, new) for old, new in zip(op.outputs, build.copy(op), strict=True)]

    notes = [line if count == 1 else f"{line} ({count} times)" for line, count in lines.items()]
    return functools.reduce(Graph.with_note, notes, replace(opened, rule) if chosen else graph)


def _graphs(graph: Graph) -> list[tuple[Graph, str | None]]:
    """The graph and its bodies, each with the call around it that no pass may change. Our own are as they should be."""
    found: list[tuple[Graph, str | None]] = [(graph, None)]
    for each, closed_call in found:  # which grows
        calls = (op for op in each.ops if op.name in (*REWRITABLE, "cond", "while") and ATTENTION not in op.scope)
        inside = {
            body: closed_call or (None if op.name in REWRITABLE else op.name) for op in calls for body in bodies(op)
        }
        found += inside.items()
    return found


def _summed_if_possible(region: Region, graph: Graph, rows: Rows, spec: StepSpec) -> Region:
    """Not in float16, whose gradients need the loss scale, which comes only in the backward pass."""
    may = region.is_of_weights and not region.obstacle and spec.compute_dtype != "float16"
    summed = up_to_its_sum(region, graph) if may else None
    return summed if summed and not _tiles(summed, rows).obstacle else region


def _tiles(region: Region, rows: Rows) -> Tiles:
    out = region.products[0].outputs[0]
    shards = shard_count(Dim.ROWS if region.axes[out][0] in rows.digits.get(out, ()) else Dim.TOKENS)
    return Tiles(region, shards, shard_count(Dim.ROWS) * shard_count(Dim.TOKENS))


def _choose(region: Region, rows: Rows, spec: StepSpec) -> tuple[str, _Replacement | None]:
    tiles = _tiles(region, rows)
    if tiles.obstacle or not region.exits:
        return f"left whole, since {tiles.obstacle or 'nothing reads it'}", None

    def in_tiles(arrays: dict[Value, Any]) -> list[jax.Array]:
        return tiles.run(arrays, lambda value, array: gather(value, array, spec) if value.sources else array)

    if region.is_of_weights:
        return f"in {tiles.count} tiles, each computed {'once' if region.total else 'twice'}", (tiles.inputs, in_tiles)
    try:
        precisions = [op.params["precision"] for op in region.ops if op.name == "dot_general"]
        if any(asks_for_precision({"precision": x}) and type(x) is tuple for x in precisions):
            raise Unproven("it asks for the highest precision")
        fused = Fused(read_scores(region, rows), spec.autocast_dtype)
    except Unproven as reason:
        return f"in {tiles.count} tiles and not fused, since {reason}", (tiles.inputs, in_tiles)
    inputs = list(dict.fromkeys([*fused.inputs, *(tiles.inputs if fused.is_checked else ())]))
    unless = ", or in tiles for a batch that the kernel would get wrong" if fused.is_checked else ""
    return f"fused attention ({fused}){unless}", (inputs, lambda x: [fused.run(x, lambda: in_tiles(x)[0])])
