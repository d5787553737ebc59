"""Views one device's shard of a parameter as pieces of the matrices that Muon orthogonalises."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.params.spec import Matrix

Axes = tuple[str, ...]


class Layout(NamedTuple):
    """How a parameter forms matrices, and how it lies on the mesh."""

    shape: tuple[int, ...]  # whole, and without padding
    axes: list[Axes]  # that shard each dim
    matrix: Matrix
    widths: tuple[int, ...]  # of the runs of outputs that are separate matrices


class StackKey(NamedTuple):
    """What matrices must share to be stacked. An axis that deals out whole matrices is in neither group of axes."""

    sizes: tuple[int, int]  # short and long side of the whole matrix, without padding
    piece: tuple[int, int]  # the same sides of one device's piece
    split_axes: tuple[Axes, Axes]  # the mesh axes that cut each side
    copy_axes: Axes  # the group's axes along which devices hold the same piece

    @property
    def axes(self) -> Axes:
        """Those along which devices share the work."""
        return sum(self.split_axes, self.copy_axes)


def as_pieces(shard: jax.Array, layout: Layout, group_axes: Axes) -> Iterator[tuple[StackKey, jax.Array]]:
    """Under `shard_map`: stacks [count, *key.piece], which hold each element of `shard` once, and otherwise zeros."""
    (in_dims, out_dims), widths = layout.matrix, layout.widths
    in_axes, out_axes = (tuple(axis for dim in side for axis in layout.axes[dim]) for side in layout.matrix)
    copy_axes = tuple(axis for axis in group_axes if not any(axis in used for used in layout.axes))
    inputs, (rows, columns) = layout.matrix.sizes(layout.shape)[0], layout.matrix.sizes(shard.shape)

    stack_dims = [dim for dim in range(shard.ndim) if dim not in in_dims + out_dims]
    x = shard.transpose(*stack_dims, *in_dims, *out_dims).reshape(-1, rows, *(shard.shape[dim] for dim in out_dims))
    if len(widths) == 1:
        runs = [(widths[0], x.reshape(-1, rows, columns))]
    elif own := _whole_parts(layout, columns):
        runs, out_axes = _cut(x, own), ()
    else:
        runs, in_axes, out_axes = _cut(_with_all_outputs(x, layout), widths), in_axes + out_axes, ()

    for width, run in runs:
        if inputs <= width:
            yield StackKey((inputs, width), (run.shape[1], run.shape[2]), (in_axes, out_axes), copy_axes), run
        else:
            yield StackKey((width, inputs), (run.shape[2], run.shape[1]), (out_axes, in_axes), copy_axes), run.mT


def _whole_parts(layout: Layout, columns: int) -> tuple[int, ...]:
    """The widths of the parts among a device's `columns`, if all devices hold whole parts of the same widths."""
    first, *others = layout.matrix.out_dims
    shards = math.prod(map(jax.lax.axis_size, layout.axes[first]))
    own = layout.widths[: len(layout.widths) // shards]
    is_aligned = own * shards == layout.widths and sum(own) == columns and not any(layout.axes[d] for d in others)
    return own if is_aligned else ()


def _with_all_outputs(x: jax.Array, layout: Layout) -> jax.Array:
    """Trades "some outputs of these rows" for "all outputs of fewer rows". `x` is [count, rows, *output dims]."""
    for position, dim in enumerate(layout.matrix.out_dims, start=2):
        if axes := layout.axes[dim]:
            padding = [(0, 0), (0, -x.shape[1] % jax.lax.axis_size(axes))] + [(0, 0)] * (x.ndim - 2)
            x = jax.lax.all_to_all(jnp.pad(x, padding), axes, split_axis=1, concat_axis=position, tiled=True)
            x = jax.lax.slice_in_dim(x, 0, layout.shape[dim], axis=position)
    return x


def _cut(x: jax.Array, widths: tuple[int, ...]) -> list[tuple[int, jax.Array]]:
    """A stack [count, rows, width] for each run of equal `widths` along the outputs."""
    count, rows = x.shape[:2]
    runs = [(width, sum(equal)) for width, equal in itertools.groupby(widths)]
    columns = jnp.split(x.reshape(count, rows, -1), np.cumsum([total for _, total in runs])[:-1], axis=2)
    return [
        (width, run.reshape(count, rows, -1, width).swapaxes(1, 2).reshape(-1, rows, width))
        for (width, _), run in zip(runs, columns, strict=True)
    ]
