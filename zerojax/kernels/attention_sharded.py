"""Divides attention among the devices: rows over the data axes, heads over `tensor`, and the rest over `context`.

Each context shard arrives with one run of consecutive positions, and leaves with the same. In between:

1. Groups of neighbouring shards trade length for heads in an all-to-all, as in DeepSpeed-Ulysses. A group is as large
   as the query heads allow. Its devices then have the same block of positions and different heads, so they have equal
   work under any mask. If there is only one group, that is all.
2. Otherwise, the devices that have the same heads gather their keys and values. Later positions attend to more keys, so
   each of the N blocks of queries is cut into 2N pieces, and device i is dealt pieces i and 2N-1-i of every block.

Nothing here is a collective-permute, which inside a pipeline's stage would force lock-step.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from zerojax.errors import ConfigError
from zerojax.kernels.attention_mask import AttentionMask, Kernel, attend_in_pieces
from zerojax.sharding.axes import CONTEXT, Dim, partition_spec
from zerojax.sharding.hints import can_run_per_shard, map_shards, per_shard, shard_count

_Groups = tuple[tuple[int, ...], ...]  # of indices along the context axis


def check_divides(name: str, length: int, parts: Mapping[str, int]) -> None:
    """Raises unless `length` divides into the product of `parts`, which are sizes by their config keys."""
    if length % (unit := math.prod(parts.values())):
        below = length // unit * unit
        product = " x ".join(f"{key} {size}" for key, size in parts.items() if size > 1)
        nearby = f"{below} or {below + unit}" if below else unit
        raise ConfigError(f"{name} {length} does not divide into {product}; try {nearby}")


def attend_per_shard(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, *, piece_multiple: int
) -> jax.Array:
    """Runs `kernel` on each device's share of the work. Pieces of queries are padded to a `piece_multiple`."""
    (rows, length, heads, _), shards = queries.shape, shard_count(Dim.LENGTH)
    chunks = keys.shape[1] // length if mask.is_causal and keys.shape[1] % length == 0 else 1
    check_divides("attention's length", chunks * length, {"mesh.context": shards, "sequence chunks": chunks})
    head_shards = shard_count(Dim.HEADS) if heads % shard_count(Dim.HEADS) == 0 else 1
    keys, values = (_with_heads_for(head_shards, x) for x in (keys, values))

    row_dim = Dim.ROWS if shards == 1 or can_run_per_shard(queries) else None
    query_dims = row_dim, Dim.LENGTH, Dim.HEADS if head_shards > 1 else None
    key_dims: Any = row_dim, None, query_dims[2]
    if shards > 1 and keys.shape[1] % length == 0:  # each chunk of the keys is sharded as the queries are
        keys, values = (x.reshape(rows, -1, length, *x.shape[2:]) for x in (keys, values))
        key_dims = row_dim, None, *query_dims[1:]

    def on_a_shard(q: jax.Array, k: jax.Array, v: jax.Array, start: Any, is_windowed: Any, *segments: Any) -> jax.Array:
        is_windowed = mask.is_windowed if isinstance(mask.is_windowed, bool) else is_windowed
        here = mask._replace(start=start, segments=segments or None, is_windowed=is_windowed)
        return _over_context(kernel, q, k, v, here, piece_multiple) if shards > 1 else _by_window(kernel, q, k, v, here)

    segments = mask.segments or ()
    in_dims = [query_dims, key_dims, key_dims, (), (), *[(row_dim,)] * len(segments)]
    mapped = (
        map_shards(on_a_shard, in_dims, query_dims)
        if shards == 1
        else per_shard(on_a_shard, tuple(partition_spec(*dims) for dims in in_dims), partition_spec(*query_dims))
    )
    return mapped(queries, keys, values, jnp.asarray(mask.start), jnp.asarray(mask.is_windowed), *segments)


def _with_heads_for(devices: int, x: jax.Array) -> jax.Array:
    """Repeats the key heads of `x` [..., kv_heads, head_width] until they divide among the devices."""
    copies = devices // math.gcd(devices, x.shape[-2])
    return jnp.repeat(x, copies, axis=-2) if copies > 1 else x


def _by_window(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask
) -> jax.Array:
    """A kernel's window is static, so one that may not apply takes a branch with it and a branch without."""

    def attend(window: int | None) -> jax.Array:
        return kernel(queries, keys, values, mask._replace(window=window, is_windowed=True))

    if isinstance(mask.is_windowed, bool) or not (mask.window and mask.window < keys.shape[1]):
        return attend(None if mask.is_windowed is False else mask.window)
    return jax.lax.cond(mask.is_windowed, lambda: attend(mask.window), lambda: attend(None))


def _over_context(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask, piece_multiple: int
) -> jax.Array:
    """Attention on a context shard. `keys` and `values` are whole, or this shard's [rows, chunks, length, ...]."""
    shards = jax.lax.axis_size(CONTEXT)
    group = math.gcd(shards, queries.shape[2])
    grid = np.arange(shards).reshape(-1, group)
    same_block, same_heads = (tuple(map(tuple, by_row.tolist())) for by_row in (grid, grid.T))
    block, place = jnp.divmod(jax.lax.axis_index(CONTEXT), group)

    def whole_length(x: jax.Array) -> jax.Array:
        x = _with_heads_for(group, x)
        if x.ndim == 4:
            return jax.lax.dynamic_slice_in_dim(x, place * (each := x.shape[2] // group), each, 2)
        x = _all_to_all(same_block, -2, -3, x)
        if len(grid) > 1:
            x = jax.lax.all_gather(x, CONTEXT, axis=2, tiled=True, axis_index_groups=same_heads)
        return jax.lax.collapse(x, 1, 3)

    queries, keys, values = _all_to_all(same_block, -2, -3, queries), whole_length(keys), whole_length(values)
    if len(grid) == 1:
        outputs = _by_window(kernel, queries, keys, values, mask)
    elif mask.is_causal:
        outputs = _in_zigzag(kernel, queries, keys, values, mask, same_heads, block, piece_multiple)
    else:
        length = queries.shape[1]
        outputs = _by_window(kernel, queries, keys, values, mask.for_queries(mask.start + block * length, length))
    return _all_to_all(same_block, -3, -2, outputs)


def _in_zigzag(
    kernel: Kernel,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    groups: _Groups,
    block: jax.Array,
    piece_multiple: int,
) -> jax.Array:
    """Deals out the queries of this device's `block`, attends from those that it is dealt, and returns the results."""
    (rows, length, *rest), blocks = queries.shape, len(groups[0])
    size = -(-length // (2 * blocks * piece_multiple)) * piece_multiple
    if padding := 2 * blocks * size - length:
        # The added queries take the positions after their block, and their results are dropped.
        more_keys = padding + -(keys.shape[1] + padding) % piece_multiple
        queries, keys, values = _padded(queries, padding), _padded(keys, more_keys), _padded(values, more_keys)
        if mask.segments:
            mask = mask._replace(segments=(mask.segments[0], _padded(mask.segments[1], more_keys, "edge")))
    early, late = queries.reshape(rows, 2, blocks, size, *rest).swapaxes(0, 1)
    dealt = _all_to_all(groups, -5, -5, jnp.stack([early, late[:, ::-1]], axis=2))  # [rows, block, 2, size, ...]
    starts = mask.start + length * jnp.arange(blocks)[:, None] + size * jnp.stack([block, 2 * blocks - 1 - block])

    def in_pieces(pieces: jax.Array, *arguments: Any) -> jax.Array:
        return attend_in_pieces(kernel, pieces, starts.ravel(), *arguments)

    outputs = _by_window(in_pieces, jax.lax.collapse(dealt, 1, 3), keys, values, mask)
    early, late = jnp.unstack(_all_to_all(groups, -5, -5, outputs.reshape(dealt.shape)), axis=2)
    return jnp.concatenate([early, late[:, ::-1]], axis=1).reshape(rows, -1, *rest)[:, :length]


def _padded(x: jax.Array, count: int, mode: str = "constant") -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, count)] + [(0, 0)] * (x.ndim - 2), mode)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _all_to_all(groups: _Groups, split: int, join: int, x: jax.Array) -> jax.Array:
    """Within each group, scatters dim `split` and gathers dim `join`, which are both counted from the last.

    JAX 0.10 cannot `vmap` an all-to-all within groups, as stages in lock-step need, so this has its own rules.
    """

    @custom_vmap
    def exchange(x: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(x, CONTEXT, x.ndim + split, x.ndim + join, axis_index_groups=groups, tiled=True)

    exchange.def_vmap(lambda _, is_batched, x: (exchange(x), is_batched[0]))
    return exchange(x) if len(groups[0]) > 1 else x


_all_to_all.defvjp(
    lambda groups, split, join, x: (_all_to_all(groups, split, join, x), None),
    lambda groups, split, join, _, d_result: (_all_to_all(groups, join, split, d_result),),
)
