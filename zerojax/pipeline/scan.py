"""Runs a `Pipeline` without stages or chunks, as a scan over its layers."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.loss import LossSums
from zerojax.metrics import combine_stacked
from zerojax.offload.reading import LayerReader
from zerojax.params.adapters import split
from zerojax.pipeline.parts import BoundParts, PartRunner, Parts, Unit
from zerojax.pipeline.remat import layer_input, remat_policy
from zerojax.pipeline.stack import LayerStack
from zerojax.sharding.axes import Dims
from zerojax.trees import Arrays, PyTree


def scan_layers(
    parts: Parts,
    model: Any,
    batch: PyTree,
    key: jax.Array,
    *,
    remat: str,
    dims: Mapping[str, Dims] | None = None,
    run_part: PartRunner | None = None,
    offload: bool = False,
    frozen_layers: int = 0,
    read_layer: LayerReader | None = None,
) -> tuple[Any, LossSums | None]:
    """What `parts.after` returns, and the blocks' sums if they return any.

    Args:
        dims: the meanings of each parameter's dims, if they are not those that the model gives.
        run_part: as in `BoundParts`.
        offload: whether each layer's input waits for the backward pass in host memory.
        frozen_layers: how many of the first layers need no gradient. If what comes before them is frozen too, the
            backward pass stops short of them.
        read_layer: gives each layer's weights, in place of the model's own.
    """
    adapter, arrays = split(model)
    stack = LayerStack.of(parts.layers, adapter, arrays.params)
    outer, stacked = stack.divide(arrays.params)
    dims = dims or {path: info.dims for path, info in adapter.parameters.items()}
    bound, unit = BoundParts(parts, stack, dims, arrays.state, run_part=run_part), Unit(batch, batch, key)

    @functools.partial(jax.checkpoint, policy=remat_policy(remat, offload), prevent_cse=False)
    def layer(x: PyTree, inputs: tuple[Arrays, jax.Array]) -> tuple[PyTree, LossSums | None]:
        weights, index = inputs
        weights = read_layer(weights, index) if read_layer else weights
        y, _, sums = bound.block(weights, layer_input(x, offload), dataclasses.replace(unit, layer=index))
        return y, sums

    # On GPUs, XLA peels the first layer's backward pass off the loop. Fused into an embedding's gradient, it would
    # keep all the layers' inputs alive beside that gradient.
    x = jax.lax.optimization_barrier(bound.before(outer, unit))
    layers, sums_by_scan = (stacked, jnp.arange(stack.layers)), []
    if frozen_layers:
        frozen = jax.lax.stop_gradient(jax.tree.map(lambda leaf: leaf[:frozen_layers], layers))
        x, sums = jax.lax.scan(layer, x, frozen)
        layers, sums_by_scan = jax.tree.map(lambda leaf: leaf[frozen_layers:], layers), [sums]
    x, sums = jax.lax.scan(layer, x, layers)
    sums = combine_stacked(jax.tree.map(lambda *by_layer: jnp.concatenate(by_layer), *sums_by_scan, sums))
    return bound.after(outer, x, unit), sums
