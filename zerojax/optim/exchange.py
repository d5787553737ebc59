"""Orthogonalises sharded matrices, each once in its group of devices.

Every device starts with a piece of every matrix. Pieces of the same shape are stacked across leaves,
and one all-to-all trades "a piece of each matrix" for "all of some matrices". Each device iterates on
those alone, and a second all-to-all returns the pieces. A replicated matrix needs no first exchange:
each device picks its share of the stack, and an all-gather spreads the results.

Where devices outnumber a shape's matrices two to one or more, a team of them shares each matrix's columns.

Reordering a matrix's rows or columns, or adding zero ones, commutes with orthogonalising it. So it
does not matter in which order pieces are joined, or that some were padded.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zerojax.errors import divisors
from zerojax.optim.newton_schulz import ALONE, Team
from zerojax.params.spec import Matrix
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement
from zerojax.trees import Arrays

Iteration = Callable[[jax.Array, float, Team], jax.Array]
"""`(matrices [count, short, long], aspect, team) -> matrices`."""

_ROUND_ELEMENTS = 2**24  # of whole matrices on a device at once; the iteration needs a few times that
_ROUND_ELEMENTS_ON_CPU = 2**18  # where small products lose nothing, and large buffers are paged in anew each step
_SMALLEST_SHARED = 256  # rows of a matrix that is worth a team's all-reduces


class _StackKey(NamedTuple):
    """What matrices must share to be stacked."""

    sizes: tuple[int, int]  # short and long side of the whole matrix, without padding
    piece: tuple[int, int]  # the same sides of one device's piece
    split_axes: tuple[tuple[str, ...], tuple[str, ...]]  # the mesh axes that cut each side
    copy_axes: tuple[str, ...]  # the group's axes along which devices hold the same piece


def orthogonalize_sharded(
    leaves: Arrays,
    matrices: Mapping[str, Matrix],
    placements: Mapping[str, Placement],
    group_axes: tuple[str, ...],
    iteration: Iteration,
    dtype: DTypeLike,
) -> Arrays:
    """Each leaf with its matrices normalised and put through `iteration`, in `dtype`.

    Devices along `group_axes` share the work.
    """
    mesh = next(iter(placements.values())).sharding.mesh
    if mesh.empty or mesh.size == 1:
        axes: dict[str, list[tuple[str, ...]]] = {path: [()] * leaf.ndim for path, leaf in leaves.items()}
        shapes = {path: leaf.shape for path, leaf in leaves.items()}
        return _on_each_device(leaves, shapes, axes, matrices, (), iteration, dtype)

    axes = {path: placements[path].axes for path in leaves}
    shapes = {path: placements[path].shape for path in leaves}
    specs = {path: placements[path].sharding.spec for path in leaves}
    group_axes = tuple(axis for axis in group_axes if mesh.shape[axis] > 1)
    results = jax.shard_map(
        lambda shards: _on_each_device(shards, shapes, axes, matrices, group_axes, iteration, dtype),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=specs,
        check_vma=False,
    )({path: placements[path].pack(placements[path].constrain(leaf)) for path, leaf in leaves.items()})
    return {path: placements[path].unpack(result) for path, result in results.items()}


def _on_each_device(
    shards: Arrays,
    shapes: Mapping[str, tuple[int, ...]],
    axes: Mapping[str, list[tuple[str, ...]]],
    matrices: Mapping[str, Matrix],
    group_axes: tuple[str, ...],
    iteration: Iteration,
    dtype: DTypeLike,
) -> Arrays:
    orders: dict[str, tuple[int, ...]] = {}
    stacks: dict[_StackKey, Arrays] = {}
    for path, shard in shards.items():
        in_size, out_size = matrices[path].sizes(shapes[path])
        sides = matrices[path] if in_size <= out_size else Matrix(*reversed(matrices[path]))
        short_axes, long_axes = (tuple(axis for dim in side for axis in axes[path][dim]) for side in sides)
        copy_axes = tuple(axis for axis in group_axes if not any(axis in used for used in axes[path]))
        key = _StackKey(sides.sizes(shapes[path]), sides.sizes(shard.shape), (short_axes, long_axes), copy_axes)
        within = sides.in_dims + sides.out_dims
        orders[path] = (*(dim for dim in range(shard.ndim) if dim not in within), *within)
        stacks.setdefault(key, {})[path] = shard.transpose(orders[path]).reshape(-1, *key.piece)

    results = {}
    for key, pieces in stacks.items():
        done = _in_rounds(_normalize(list(pieces.values()), key, dtype), key, iteration)
        parts = jnp.split(done, np.cumsum([len(piece) for piece in pieces.values()])[:-1])
        for path, part in zip(pieces, parts, strict=True):
            order = orders[path]
            results[path] = part.reshape([shards[path].shape[dim] for dim in order]).transpose(np.argsort(order))
    return results


def _normalize(pieces: list[jax.Array], key: _StackKey, dtype: DTypeLike) -> jax.Array:
    """One stack of pieces of matrices with norm 1: in float32, and only then in `dtype`, which may be narrow."""
    stack = jnp.concatenate([piece.astype(jnp.float32) for piece in pieces])
    squares = jax.lax.psum(jnp.sum(stack * stack, axis=(1, 2), keepdims=True), sum(key.split_axes, ()))
    # Allow for squares that underflowed. A norm that comes out too small makes the iteration diverge,
    # and a larger epsilon would shrink the update of a matrix whose gradient is merely small.
    underflow = math.prod(key.sizes) * float(jnp.finfo(jnp.float32).tiny)
    return (stack * jax.lax.rsqrt(squares + underflow)).astype(dtype)


def _in_rounds(stack: jax.Array, key: _StackKey, iteration: Iteration) -> jax.Array:
    """Goes through `stack` a few whole matrices a device at a time, which bounds the memory."""
    axes = sum(key.split_axes, key.copy_axes)
    workers, (short, long) = math.prod(map(jax.lax.axis_size, axes)), key.sizes
    size = max(count for count in divisors(workers) if count == 1 or count * len(stack) <= workers)
    if size > 1 and short >= _SMALLEST_SHARED:
        return _in_teams(stack, key, workers, lambda x: iteration(x, long / short, _team(axes, workers, size)), size)
    each = -(-len(stack) // workers)
    is_cpu = platform_of(jax.sharding.get_abstract_mesh()) == "cpu"
    most = max(1, (_ROUND_ELEMENTS_ON_CPU if is_cpu else _ROUND_ELEMENTS) // (short * long))
    at_once = max(count for count in divisors(each) if count <= most)
    padded = jnp.pad(stack, [(0, each * workers - len(stack)), (0, 0), (0, 0)])
    rounds = padded.reshape(-1, at_once * workers, *key.piece)
    done = jax.lax.map(lambda pieces: _one_round(pieces, key, lambda x: iteration(x, long / short, ALONE)), rounds)
    return done.reshape(padded.shape)[: len(stack)]


def _in_teams(
    stack: jax.Array, key: _StackKey, workers: int, iterate: Callable[[jax.Array], jax.Array], size: int
) -> jax.Array:
    """Cuts each matrix's columns into `size` parts, which the exchange then deals to neighbouring devices."""
    teams, (rows, columns) = workers // size, key.piece
    padded = jnp.pad(stack, [(0, teams - len(stack)), (0, 0), (0, -columns % size)])
    parts = padded.reshape(teams, rows, size, -1).swapaxes(1, 2).reshape(workers, rows, -1)
    done = _one_round(parts, key, iterate).reshape(teams, size, rows, -1).swapaxes(1, 2)
    return done.reshape(padded.shape)[: len(stack), :, :columns]


def _team(axes: tuple[str, ...], workers: int, size: int) -> Team:
    members = np.arange(workers).reshape(-1, size).tolist()
    return Team(size, lambda part: jax.lax.psum(part, axes, axis_index_groups=members))


def _one_round(x: jax.Array, key: _StackKey, iterate: Callable[[jax.Array], jax.Array]) -> jax.Array:
    splits = [(dim, axes) for dim, axes in enumerate(key.split_axes, start=1) if axes]
    if key.copy_axes:
        x = x.reshape(jax.lax.axis_size(key.copy_axes), -1, *x.shape[1:])[jax.lax.axis_index(key.copy_axes)]
    for dim, axes in splits:
        x = jax.lax.all_to_all(x, axes, split_axis=0, concat_axis=dim, tiled=True)
    x = iterate(x)
    for dim, axes in reversed(splits):
        x = jax.lax.all_to_all(x, axes, split_axis=dim, concat_axis=0, tiled=True)
    return jax.lax.all_gather(x, key.copy_axes, tiled=True) if key.copy_axes else x
