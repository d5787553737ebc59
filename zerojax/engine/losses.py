"""The user's loss as a function of arrays for one microbatch, run layer by layer where it has layers."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from zerojax.engine.batches import count_rows
from zerojax.engine.spec import StepSpec
from zerojax.float8.choosing import choose_products, weights_of_layers
from zerojax.float8.rewriting import in_float8, run_marked
from zerojax.kernels.attention import attention_dtype
from zerojax.loss import LossFn, LossSums, to_sums
from zerojax.offload.reading import layer_reader
from zerojax.params import changes
from zerojax.params.adapters import ModelArrays
from zerojax.params.writes import written_paths
from zerojax.pipeline.parts import add_block_sums
from zerojax.pipeline.protocol import Pipeline
from zerojax.pipeline.scan import scan_layers
from zerojax.pipeline.stack import is_under
from zerojax.sharding.axes import TENSOR, ZERO_AXES, axis_size
from zerojax.sharding.placement import Placement
from zerojax.shared import unwrapped
from zerojax.splitting.choosing import Choice
from zerojax.splitting.dataflow import Dataflow
from zerojax.splitting.running import run_split
from zerojax.tracing.autocast import autocast, autocast_jaxpr
from zerojax.tracing.graph import Graph, to_graph
from zerojax.tracing.pieces import Piece, find_pieces
from zerojax.tracing.rewriting import LayerRunner
from zerojax.trees import Arrays, PyTree

ArrayLoss = Callable[[ModelArrays, PyTree, jax.Array], tuple[LossSums, ModelArrays]]
"""From the model's arrays, a microbatch and a key, to the sums, and the written parameters and the state afterwards."""


class MicrobatchLoss:
    """Holds one jitted copy of the loss, so that reading it and running it take a single trace between them."""

    def __init__(self, spec: StepSpec, loss_fn: LossFn, *, evaluating: bool) -> None:
        self.spec, self.loss_fn, self.evaluating = spec, loss_fn, evaluating
        self._traced = jax.jit(self._on_arrays(self._with_unwrapped_batch))
        self._jitted = jax.jit(self._split) if spec.splits_by_trace or spec.precision.float8 else self._unsplit

    def written(self, arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> list[str]:
        """The paths of the parameters that the loss writes to. The parts of a `Pipeline` cannot write."""
        if self.evaluating or self.spec.stack:
            return []

        def replaced(params: Arrays) -> Arrays:
            return self._traced(arrays._replace(params=params), microbatch, key)[1].params

        return written_paths(replaced, arrays.params)

    def run_part(
        self, function: Callable[[Arrays], PyTree], weights: Arrays, rows: int, in_layers: Collection[str] = ()
    ) -> PyTree:
        """`function(weights)` for the loss or a part of it, sharded over the tensor and context axes.

        Its products with the weights of layers, which are a `Pipeline`'s stack or `in_layers`, are marked for float8.
        """
        in_layers = self.spec.stack.stacked if self.spec.stack else in_layers
        if self.spec.precision.float8 and not weights.keys().isdisjoint(in_layers):
            function = functools.partial(run_marked, function, in_layers, self.spec.autocast_dtype)
        with attention_dtype(self.spec.autocast_dtype):
            if not self.spec.splits_by_trace:
                return function(weights)
            dims = self.spec.decided_dims  # a block gets one layer of each stacked weight
            own = {path: dims[path][len(dims[path]) - x.ndim :] for path, x in weights.items() if path in dims}
            return run_split(function, weights, own, rows, self.spec.autocast_dtype)

    def with_float8(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`function` with the products that `run_part` has marked in float8, ready to be differentiated."""
        return in_float8(function) if self.spec.precision.float8 else function

    def float8_weights(self, pieces: list[Piece], arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> set[str]:
        """The paths of the weights that are multiplied in float8."""
        in_layers = self.spec.stack.stacked if self.spec.stack else weights_of_layers(pieces)
        products = choose_products(self._dataflow(arrays, microbatch, key), in_layers)
        return {path for product in products for path in product.weight.sources}

    def choose_splits(
        self, arrays: ModelArrays, microbatch: PyTree, key: jax.Array, parts: int | None = None
    ) -> Choice:
        """Over the tensor axis, or over so many `parts`."""
        flow = self._dataflow(arrays, microbatch, key)
        return Choice(flow, self.spec.decided_dims, parts or axis_size(self.spec.mesh, TENSOR), count_rows(microbatch))

    def read(
        self, arrays: ModelArrays, microbatch: PyTree, key: Any, *, unsplit: bool = False
    ) -> tuple[Graph, list[Piece]]:
        """The loss's graph and its layers. Only the arguments' shapes and dtypes matter.

        With `unsplit`, the graph is that of the user's own code, whatever axes the mesh has.
        """
        function = self._unsplit if unsplit else self._jitted
        jaxpr, result = jax.make_jaxpr(function, return_shape=True)(arrays, microbatch, key)
        if self.spec.autocast_dtype:
            jaxpr = autocast_jaxpr(jaxpr, self.spec.autocast_dtype)
        graph = to_graph(jaxpr, (arrays, microbatch, key), result, self.spec.layer_paths)
        return graph, find_pieces(graph, self.spec.layer_paths)

    def rewritten(self, masters: Arrays) -> ArrayLoss:
        """The loss as the step runs it. Layers that are kept in host memory are read from the `masters`."""
        spec, loss_fn = self.spec, self.loss_fn
        if isinstance(loss_fn, Pipeline) and not loss_fn.overrides_call:
            by_layer = self._on_arrays(self._layer_by_layer(loss_fn, masters))
            return self.with_float8(autocast(by_layer, spec.autocast_dtype))
        as_written = autocast(self._jitted, spec.autocast_dtype)

        def loss(arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> tuple[LossSums, ModelArrays]:
            graph, pieces = self.read(arrays, microbatch, key)
            if not pieces or why_left_as_written(spec, pieces):
                return as_written(arrays, microbatch, key)
            params = dict(spec.params)
            for path in graph.outputs[1].params:  # an earlier microbatch may have left its master weights behind
                params[path] = dataclasses.replace(
                    params[path], placements=params[path].placements.map(Placement.on_device)
                )
            runner = LayerRunner(spec.layers, params, masters, spec.compute_dtype, count_rows(microbatch))
            return runner.run(graph, pieces, graph.bind(arrays, microbatch, key))

        return self.with_float8(loss if rewriting_helps(spec) else as_written)

    def _unsplit(self, arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> tuple[LossSums, ModelArrays]:
        sums, after = self._traced(arrays, microbatch, key)
        written = self.written(arrays, microbatch, key) if after.params else []
        return sums, after._replace(params={path: after.params[path] for path in written})

    def _dataflow(self, arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> Dataflow:
        return Dataflow(lambda params: self._unsplit(arrays._replace(params=params), microbatch, key), arrays.params)

    def _split(self, arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> tuple[LossSums, ModelArrays]:
        def loss(params: Arrays) -> tuple[LossSums, ModelArrays]:
            return self._unsplit(arrays._replace(params=params), microbatch, key)

        pieces = self.read(arrays, microbatch, key, unsplit=True)[1] if self.spec.precision.float8 else []
        return self.run_part(loss, arrays.params, count_rows(microbatch), weights_of_layers(pieces))

    def _with_unwrapped_batch(self, model: Any, batch: PyTree, key: jax.Array) -> Any:
        """A `Pipeline` unwraps the batch for each of its parts."""
        is_in_parts = isinstance(self.loss_fn, Pipeline) and not self.loss_fn.overrides_call
        return self.loss_fn(model, batch if is_in_parts else unwrapped(batch), key)

    def _on_arrays(self, loss_fn: LossFn) -> ArrayLoss:
        adapter = self.spec.adapter

        def loss(arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> tuple[LossSums, ModelArrays]:
            model = adapter.for_loss(arrays, evaluating=self.evaluating)
            with attention_dtype(self.spec.autocast_dtype), changes.watching_updates(adapter, arrays.state) as updated:
                sums, returned = to_sums(loss_fn(model, microbatch, key), count_rows(microbatch))
            if self.evaluating:
                changes.check_evaluation_mode(updated, returned)
                return sums, arrays._replace(params={})
            changes.check_metrics(adapter, sums.metrics)
            after = changes.arrays_after(adapter, model, arrays, returned)
            changes.check_nothing_is_dropped(adapter, model, arrays.state, updated, returned)
            return sums, after

        return loss

    def _layer_by_layer(self, pipeline: Pipeline, masters: Arrays) -> LossFn:
        """`pipeline`, reading each layer from its master weights as it runs, with no backward pass for frozen ones."""
        spec = self.spec
        stacked = {path: param for path, param in spec.params.items() if is_under(path, pipeline.layers)}
        first_trained = [param.update.trained_layers.start for param in stacked.values() if param.update.trainable]
        read_layer = layer_reader(stacked, masters, spec.compute_dtype)
        is_offloaded = any(param.placements.master.host and not param.placements.working for param in stacked.values())

        def loss_fn(model: Any, batch: PyTree, key: jax.Array) -> LossSums:
            # With `none`, the backward pass would keep every layer that was read.
            remat = pipeline.remat_of(model)
            remat = "dots" if remat == "none" and is_offloaded else remat
            result, block_sums = scan_layers(
                pipeline,
                model,
                batch,
                key,
                remat=remat,
                dims=spec.dims,
                run_part=self.run_part,
                offload=spec.layers.offload,
                frozen_layers=0 if self.evaluating else min(first_trained, default=0),
                read_layer=None if remat == "none" else read_layer,
            )
            return add_block_sums(to_sums(result, count_rows(batch))[0], block_sums)

        return loss_fn


def rewriting_helps(spec: StepSpec) -> bool:
    """Whether the config asks for anything that is done layer by layer."""
    shards_weights = spec.zero.stage == 3 and axis_size(spec.mesh, *ZERO_AXES, TENSOR) > 1
    return shards_weights or spec.zero.offload_params or spec.layers.remat != "none" or spec.layers.offload


def why_left_as_written(spec: StepSpec, pieces: list[Piece]) -> str | None:
    """Why the layers that were found are not run under `jax.checkpoint`, if they are not."""
    for piece in pieces:
        for op in piece.ops:
            if op.has_effects and not op.name.startswith("debug_"):
                return f"{piece.name} calls {op.name}, which has side effects and so cannot be run again"
    return None if rewriting_helps(spec) else "no weights are sharded or offloaded, and layers.remat is none"
