"""Whole trees of arrays, between their logical shapes and the form in which their `Placement`s store them."""

import math
from collections.abc import Callable
from typing import Any

import jax

from zerojax.params.trees import PyTree

_SMALL = 2**24  # elements that are not worth another compilation to keep off the devices


def pack(placements: PyTree, logical: PyTree) -> PyTree:
    """Under `jit`: a tree of arrays as it is stored."""
    return jax.tree.map(lambda placement, leaf: placement.pack(leaf), placements, logical)


def unpack(placements: PyTree, stored: PyTree) -> PyTree:
    """Under `jit`: a tree of arrays in logical shapes."""
    return jax.tree.map(lambda placement, leaf: placement.unpack(leaf), placements, stored)


def unpack_resident(placements: PyTree, stored: PyTree) -> PyTree:
    """Under `jit`: `unpack`, but what is in host memory stays there as it is stored, for the step to stream."""
    return jax.tree.map(lambda placement, leaf: leaf if placement.host else placement.unpack(leaf), placements, stored)


def shardings(placements: PyTree) -> PyTree:
    return jax.tree.map(lambda placement: placement.stored_sharding, placements)


def make_stored(function: Callable[..., PyTree], placements: PyTree, *arguments: Any) -> PyTree:
    """Runs a `function` that returns stored arrays under `jit`.

    Those for host memory are made on the devices first, so they come from several programs, each of which
    leaves out the rest and makes at most a sixteenth of them, or one.
    """
    places, structure = jax.tree.flatten(placements)
    sizes = [place.host * math.prod(place.shape) for place in places]
    groups: list[list[int]] = [[]]
    for index in sorted(range(len(places)), key=sizes.__getitem__):
        if groups[-1] and sum(sizes[other] for other in (*groups[-1], index)) > max(sum(sizes) / 16, _SMALL):
            groups.append([])
        groups[-1].append(index)

    def pick(group: tuple[int, ...], *arguments: Any) -> list[jax.Array]:
        leaves = jax.tree.leaves(function(*arguments))
        return [leaves[index] for index in group]

    made: dict[int, jax.Array] = {}
    for group in groups:
        program = jax.jit(pick, static_argnums=0, out_shardings=shardings([places[index] for index in group]))
        made |= zip(group, jax.block_until_ready(program(tuple(group), *arguments)), strict=True)
    return jax.tree.unflatten(structure, (made[index] for index in range(len(places))))
