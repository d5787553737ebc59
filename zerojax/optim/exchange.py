"""Orthogonalises sharded matrices, each once in its group of devices.

Every device starts with a piece of every matrix. Pieces of the same or near shapes are stacked across leaves,
and one all-to-all trades "a piece of each matrix" for "all of some matrices". Each device iterates on
those alone, and a second all-to-all returns the pieces. A replicated matrix needs no first exchange:
each device picks its share of the stack, and an all-gather spreads the results. Nothing crosses an axis
that shards a leaf's stack of matrices.

Where devices outnumber a shape's matrices two to one or more, a team of them shares each matrix's columns.

Reordering a matrix's rows or columns, or adding zero ones, commutes with orthogonalising it. So it
does not matter in which order pieces are joined, or that some were padded.
"""

import math
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from zerojax.compiler.loops import loop
from zerojax.errors import divisors
from zerojax.optim.matrix_views import Axes, Layout, StackKey, as_pieces
from zerojax.optim.newton_schulz import ALONE, Team, is_wide
from zerojax.params.spec import UpdateSpec
from zerojax.params.trees import Arrays
from zerojax.sharding.mesh import platform_of
from zerojax.sharding.placement import Placement

Iteration = Callable[[jax.Array, float, Team], jax.Array]
"""`(matrices [count, short, long], aspect, team) -> matrices`."""

_ROUND_ELEMENTS = 2**24  # of whole matrices on a device at once; the iteration needs a few times that
_ROUND_ELEMENTS_ON_CPU = 2**18  # where small products lose nothing, and large buffers are paged in anew each step
_SMALLEST_SHARED = 256  # rows of a matrix that is worth a team's all-reduces
_MOST_PADDED_WORK = 1.25  # times the work that a shape would take in a program of its own
_SLIGHT_WORK = 2**30  # multiply-adds in a product that takes about as long as launching it
_SLIGHT_WORK_ON_CPU = 2**23


def orthogonalize_sharded(
    leaves: Arrays,
    updates: Mapping[str, UpdateSpec],
    placements: Mapping[str, Placement],
    group_axes: Axes,
    iteration: Iteration,
    dtype: DTypeLike,
) -> Arrays:
    """Each leaf with its matrices normalised and put through `iteration`, in `dtype`.

    Devices along `group_axes` share the work.
    """
    mesh = next(iter(placements.values())).sharding.mesh
    is_alone = mesh.empty or mesh.size == 1
    layouts = {}
    for path, leaf in leaves.items():
        update = updates[path]
        axes: list[Axes] = [()] * leaf.ndim if is_alone else placements[path].axes
        assert update.matrix
        layouts[path] = Layout(leaf.shape, axes, update.matrix, update.widths)
    if is_alone:
        return _on_each_device(leaves, layouts, (), iteration, dtype)

    specs = {path: placements[path].sharding.spec for path in leaves}
    group_axes = tuple(axis for axis in group_axes if mesh.shape[axis] > 1)
    results = jax.shard_map(
        lambda shards: _on_each_device(shards, layouts, group_axes, iteration, dtype),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=specs,
        check_vma=False,
    )({path: placements[path].pack(placements[path].constrain(leaf)) for path, leaf in leaves.items()})
    return {path: placements[path].unpack(result) for path, result in results.items()}


def _on_each_device(
    shards: Arrays, layouts: Mapping[str, Layout], group_axes: Axes, iteration: Iteration, dtype: DTypeLike
) -> Arrays:
    def stacked(shards: Arrays) -> dict[StackKey, jax.Array]:
        pieces: dict[StackKey, list[jax.Array]] = {}
        for path in sorted(shards):
            for key, piece in as_pieces(shards[path], layouts[path], group_axes):
                pieces.setdefault(key, []).append(piece)
        return {key: jnp.concatenate(same) for key, same in pieces.items()}

    stacks, results = stacked(optax.tree.cast(shards, jnp.float32)), {}
    for near in _near_shapes({key: len(stack) for key, stack in stacks.items()}):
        shared = _covering(near)
        done = _in_rounds(_normalize({key: stacks[key] for key in near}, shared, dtype), shared, iteration)
        for key, part in zip(near, jnp.split(done, np.cumsum([*near.values()])[:-1]), strict=True):
            results[key] = part[:, : key.piece[0], : key.piece[1]]
    # Stacking only moves elements, so its transpose puts them back.
    return jax.linear_transpose(stacked, optax.tree.cast(shards, dtype))(results)[0]


def _near_shapes(counts: Mapping[StackKey, int]) -> list[dict[StackKey, int]]:
    """Groups the stacks that can be padded to one shape, and so share a program, for little more work."""
    slight = _SLIGHT_WORK_ON_CPU if _is_on_cpu() else _SLIGHT_WORK

    def kind(key: StackKey) -> object:
        return key.split_axes, key.copy_axes, is_wide(key.sizes[1] / key.sizes[0])

    def can_share(group: Mapping[StackKey, int]) -> bool:
        largest, *others = (_work(key, count) for key, count in group.items())
        together = _work(_covering(group), sum(group.values()))
        return len(set(map(kind, group))) == 1 and together <= largest + _MOST_PADDED_WORK * sum(others) + slight

    groups: list[dict[StackKey, int]] = []
    for key in sorted(counts, key=lambda key: -_work(key, 1)):
        if group := next((group for group in groups if can_share(group | {key: counts[key]})), None):
            group[key] = counts[key]
        else:
            groups.append({key: counts[key]})
    return groups


def _covering(keys: Iterable[StackKey]) -> StackKey:
    """The key of the smallest shape to which all these can be padded."""
    short, long, rows, columns = map(max, zip(*(key.sizes + key.piece for key in keys), strict=True))
    return next(iter(keys))._replace(sizes=(short, long), piece=(rows, columns))


def _work(key: StackKey, count: int) -> float:
    """Each device's multiply-adds in XXᵀ of `count` matrices. One that is left without a matrix iterates on zeros."""
    (short, long), size = key.sizes, _team_size(key, count)
    return math.ceil(count / _workers(key)) * short * short * long / size


def _workers(key: StackKey) -> int:
    return math.prod(map(jax.lax.axis_size, key.axes))


def _team_size(key: StackKey, count: int) -> int:
    workers = _workers(key) if key.sizes[0] >= _SMALLEST_SHARED else 1
    return max(size for size in divisors(workers) if size == 1 or size * count <= workers)


def _is_on_cpu() -> bool:
    return platform_of(jax.sharding.get_abstract_mesh()) == "cpu"


def _normalize(stacks: Mapping[StackKey, jax.Array], shared: StackKey, dtype: DTypeLike) -> jax.Array:
    """One stack of pieces of matrices with norm 1: in float32, and only then in `dtype`, which may be narrow."""
    rows, columns = shared.piece
    padded = [jnp.pad(x, [(0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])]) for x in stacks.values()]
    stack = jnp.concatenate(padded)
    squares = jax.lax.psum(jnp.sum(stack * stack, axis=(1, 2)), sum(shared.split_axes, ()))
    # Allow for squares that underflowed. A norm that comes out too small makes the iteration diverge,
    # and a larger epsilon would shrink the update of a matrix whose gradient is merely small.
    elements = np.repeat([math.prod(key.sizes) for key in stacks], [len(x) for x in padded])
    underflow = elements.astype(np.float32) * np.finfo(np.float32).tiny
    return (stack * jax.lax.rsqrt(squares + underflow)[:, None, None]).astype(dtype)


def _in_rounds(stack: jax.Array, key: StackKey, iteration: Iteration) -> jax.Array:
    """Goes through `stack` a few whole matrices a device at a time, which bounds the memory."""
    workers, size, (short, long) = _workers(key), _team_size(key, len(stack)), key.sizes
    if size > 1:
        team = _team(key.axes, workers, size)
        return _in_teams(stack, key, workers, lambda x: iteration(x, long / short, team), size)
    each = -(-len(stack) // workers)
    most = max(1, (_ROUND_ELEMENTS_ON_CPU if _is_on_cpu() else _ROUND_ELEMENTS) // (short * long))
    at_once = max(count for count in divisors(each) if count <= most)
    padded = jnp.pad(stack, [(0, each * workers - len(stack)), (0, 0), (0, 0)])
    rounds = padded.reshape(-1, at_once * workers, *key.piece)

    def in_place(index: jax.Array, rounds: jax.Array) -> jax.Array:
        done = _one_round(rounds[index], key, lambda x: iteration(x, long / short, ALONE))
        return jax.lax.dynamic_update_index_in_dim(rounds, done, index, 0)

    # Given its length, XLA's GPU compiler would compile two copies of a loop that has collectives.
    trips = jnp.int32(len(rounds))
    done = loop(jax.lax.optimization_barrier(trips) if len(rounds) > 1 else trips, len(rounds), in_place, rounds)
    return done.reshape(padded.shape)[: len(stack)]


def _in_teams(
    stack: jax.Array, key: StackKey, workers: int, iterate: Callable[[jax.Array], jax.Array], size: int
) -> jax.Array:
    """Cuts each matrix's columns into `size` parts, which the exchange then deals to neighbouring devices."""
    teams, (rows, columns) = workers // size, key.piece
    padded = jnp.pad(stack, [(0, teams - len(stack)), (0, 0), (0, -columns % size)])
    parts = padded.reshape(teams, rows, size, -1).swapaxes(1, 2).reshape(workers, rows, -1)
    done = _one_round(parts, key, iterate).reshape(teams, size, rows, -1).swapaxes(1, 2)
    return done.reshape(padded.shape)[: len(stack), :, :columns]


def _team(axes: Axes, workers: int, size: int) -> Team:
    members = np.arange(workers).reshape(-1, size).tolist()
    return Team(size, lambda part: jax.lax.psum(part, axes, axis_index_groups=members))


def _one_round(x: jax.Array, key: StackKey, iterate: Callable[[jax.Array], jax.Array]) -> jax.Array:
    splits = [(dim, axes) for dim, axes in enumerate(key.split_axes, start=1) if axes]
    if key.copy_axes:
        x = x.reshape(jax.lax.axis_size(key.copy_axes), -1, *x.shape[1:])[jax.lax.axis_index(key.copy_axes)]
    for dim, axes in splits:
        x = jax.lax.all_to_all(x, axes, split_axis=0, concat_axis=dim, tiled=True)
    x = iterate(x)
    for dim, axes in reversed(splits):
        x = jax.lax.all_to_all(x, axes, split_axis=dim, concat_axis=0, tiled=True)
    return jax.lax.all_gather(x, key.copy_axes, tiled=True) if key.copy_axes else x
