"""Runs a layer that treats each position alone over long rows, a tile of positions at a time."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.errors import ConfigError, format_list
from zerojax.params.trees import by_path
from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import constrain, shard_count, shard_tokens

# Both count the positions of one row on one context shard.
_LONGEST_UNTILED = 2**15
_TILE_LENGTH = 2**14


def in_tiles(function: Callable[..., jax.Array], modules: Sequence[object], x: jax.Array) -> jax.Array:
    """`function(*modules, x)`, a tile of positions at a time if the rows are long. The backward pass recomputes a tile.

    A tile takes the same stretch from each device's positions, so no activation moves between devices.

    >>> up, down = jnp.ones((4, 16)), jnp.ones((16, 4))
    >>> in_tiles(lambda up, down, x: jnp.tanh(x @ up) @ down, (up, down), jnp.ones((2, 8, 4))).shape
    (2, 8, 4)

    Args:
        function: returns [rows, length, any width]. It must treat each position alone, and draw no random numbers.
        modules: the NNX modules or pytrees of floating-point weights that it uses.
        x: [rows, length, width].
    """
    # Outside an engine, a model that was built for LoRA still has the keys of its adapters.
    structure, seeds, weights = nnx.split(tuple(modules), nnx.PathContains("adapter_seed"), ...)  # type: ignore[misc]
    if x.ndim != 3:
        raise ConfigError(f"in_tiles takes an array [rows, length, width]; got {x.dtype}{list(x.shape)}")
    if others := [path for path, leaf in by_path(weights).items() if not jnp.issubdtype(leaf.dtype, jnp.floating)]:
        raise ConfigError(
            f"in_tiles takes only floating-point weights, but its modules also have {format_list(others)}; "
            "apply dropout, and any other layer with state, outside it"
        )
    (rows, length, width), shards = x.shape, shard_count(Dim.TOKENS)
    on_a_shard = length // shard_count(Dim.LENGTH)
    if on_a_shard <= _LONGEST_UNTILED or length % shards:
        return function(*modules, x)
    each, fewest = length // shards, -(-on_a_shard // _TILE_LENGTH)
    count = next((count for count in range(fewest, 2 * fewest) if each % count == 0), fewest)  # padding takes a copy
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)  # so that gradients add up in float32

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def on_a_tile(tile: jax.Array) -> jax.Array:  # [rows, shards, positions, width]
        narrow = jax.tree.map(lambda weight, like: weight.astype(like.dtype), wide, weights)
        result = function(*nnx.merge(structure, seeds, narrow), shard_tokens(tile.reshape(rows, -1, width)))
        return constrain(result.reshape(*tile.shape[:3], -1), Dim.ROWS, Dim.TOKENS)

    padded = x.reshape(rows, shards, each, width)
    if each % count:
        # At zeros a function may have no derivative, and its NaN would reach the weights, so real positions pad.
        # `jnp.pad` could repeat them too, but its gradient would move activations between devices.
        padded = jnp.concatenate([padded, jax.lax.stop_gradient(padded[:, :, : -each % count])], axis=2)
    tiles = constrain(jnp.moveaxis(padded.reshape(rows, shards, count, -1, width), 2, 0), None, Dim.ROWS, Dim.TOKENS)
    results = constrain(jax.lax.map(on_a_tile, tiles), None, Dim.ROWS, Dim.TOKENS)
    return jnp.moveaxis(results, 0, 2).reshape(*padded.shape[:3], -1)[:, :, :each].reshape(rows, length, -1)
