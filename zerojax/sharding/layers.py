"""Puts single layers into a stored stack, and takes them out of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.runtime.compat import without_callers
from zerojax.sharding.placement import Placement
from zerojax.sharding.transfer import Region, from_regions, region_of, resharded, slices, to_host


def take_layer(stack: jax.Array, placement: Placement, index: int) -> jax.Array:
    """A copy of one layer, as `placement.layer()` stores it. If `stack` spans processes, all must call this."""
    with jax.set_mesh(placement.sharding.mesh), without_callers():  # type: ignore[arg-type]
        return _taker(placement)(stack, index)


def stack_layers(layers: Sequence[jax.Array], sources: tuple[Placement, ...], target: Placement) -> jax.Array:
    """The stack of `layers`, which `sources` store. One for host memory may be too large to pass through a device."""
    if not target.host:
        return _stacker(sources, target)(*layers)
    on_host = (to_host(layer, source) for layer, source in zip(layers, sources, strict=True))
    return with_layers(dict(enumerate(map(reader_of, on_host))), target, layers[0].dtype)


def reader_of(layer: np.ndarray) -> Callable[[Region], np.ndarray]:
    return lambda region: layer[slices(region)]


def with_layers(
    layers: Mapping[int, Callable[[Region], np.ndarray]],
    placement: Placement,
    dtype: Any,
    rest: jax.Array | None = None,
) -> jax.Array:
    """A new stored stack. `layers` give the regions of some of its layers, and the stack `rest` has the others."""
    shards = {} if rest is None else {region_of(x.index, placement): x.data for x in rest.addressable_shards}

    def values(region: Region) -> np.ndarray:
        sizes = [stop - start for start, stop in region]
        stack = np.array(shards[region])[tuple(map(slice, sizes))] if shards else np.empty(sizes, dtype)
        for index in layers.keys() & range(*region[0]):
            stack[index - region[0][0]] = layers[index](region[1:])
        return stack

    return from_regions(values, placement)


@functools.lru_cache(maxsize=64)
def _taker(placement: Placement) -> Callable[[jax.Array, int], jax.Array]:
    def take(stack: jax.Array, index: jax.Array) -> jax.Array:
        return jax.device_put(jax.lax.dynamic_slice_in_dim(stack, index, 1), jax.memory.Space.Device)[0]

    return jax.jit(take, out_shardings=placement.layer().sharding)


@functools.lru_cache(maxsize=64)
def _stacker(sources: tuple[Placement, ...], target: Placement) -> Callable[..., jax.Array]:
    def stack(*layers: jax.Array) -> jax.Array:
        logical = jnp.stack([source.unpack(layer) for source, layer in zip(sources, layers, strict=True)])
        like_layers = sources[0].stacked(target.shape)
        return resharded(like_layers.constrain(logical), like_layers, target)

    return jax.jit(stack, out_shardings=target.stored_sharding)
