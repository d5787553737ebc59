"""The norm of a whole pytree of sharded arrays."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from zerojax.errors import ConfigError
from zerojax.kernels import powers
from zerojax.kernels.norm_backends import Kernel, choose_kernel
from zerojax.params.trees import PyTree
from zerojax.sharding.placement import Placement, placement_of, replicated
from zerojax.sharding.zero import sharded


def global_norm(tree: PyTree, *, ord: float = 2, backend: str = "auto") -> jax.Array:
    """The p-norm of all the leaves of `tree` as one vector, accumulated in float32.

    >>> float(global_norm({"a": jnp.array([3.0]), "b": jnp.array([4.0])}))
    5.0

    Args:
        tree: arrays of any shapes, dtypes and shardings on one mesh. A NaN anywhere gives NaN.
        ord: any p ≥ 1, or `math.inf`.
        backend: `xla`, `pallas` (interpreted on a CPU), `triton`, or `auto`, which is a kernel on
            accelerators and XLA on CPUs.
    """
    if isinstance(ord, bool) or not isinstance(ord, numbers.Real) or not ord >= 1:
        raise ConfigError(f"global_norm's ord should be a number from 1 up, or math.inf; got {ord!r}")
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves)
    mesh = next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())
    kernel, placements = choose_kernel(backend, mesh), None
    if mesh.manual_axes:
        kernel = powers.total  # inside the caller's own shard_map, whose local norm this is
    elif mesh.size > 1 and backend != "xla":
        known = [_placement_on(mesh, leaf) for leaf in leaves]
        if backend == "auto" and None in known:
            kernel = powers.total  # under jit only XLA knows the shardings, and a wrong guess moves the arrays
        else:
            guesses = (sharded(leaf.shape, mesh, mesh.axis_names) for leaf in leaves)
            placements = tuple(placement or guess for placement, guess in zip(known, guesses, strict=True))
    leaves = [jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf for leaf in leaves]
    return _jitted_norm(leaves, placements, float(ord), kernel)


def _placement_on(mesh: AbstractMesh, leaf: jax.Array) -> Placement | None:
    if jax.typeof(leaf).sharding.mesh.empty:
        return replicated(leaf.shape, mesh)
    placement = placement_of(leaf)
    return placement and Placement(leaf.shape, NamedSharding(mesh, placement.sharding.spec))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _norm(leaves: list[jax.Array], placements: tuple[Placement, ...] | None, p: float, kernel: Kernel) -> jax.Array:
    def whole(leaves: list[jax.Array], p: float) -> jax.Array:
        by_leaf = power_sums(leaves, placements, p, kernel)
        return powers.as_float(powers.total(by_leaf, p), p) if p == math.inf else by_leaf.sum()

    if p in (1, 2, math.inf):
        return jnp.sqrt(whole(leaves, p)) if p == 2 else whole(leaves, p)
    # High powers leave float32's range early: take them of values no larger than 1.
    largest = whole(leaves, math.inf)
    unit = jnp.where(jnp.isfinite(largest) & (largest > 0), largest, 1.0)
    return unit * whole([leaf / unit for leaf in leaves], p) ** (1 / p)


@_norm.defjvp
def _norm_jvp(placements: Any, p: float, kernel: Kernel, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """JAX cannot differentiate the kernels, so derivatives come from plain operations."""

    def plain(leaves: list[jax.Array]) -> jax.Array:
        magnitudes = [jnp.abs(leaf.astype(jnp.float32)) for leaf in leaves]
        largest = jnp.max(jnp.stack([jnp.max(magnitude, initial=0.0) for magnitude in magnitudes]))
        if p == math.inf:
            return largest
        unit = jax.lax.stop_gradient(jnp.where(largest > 0, largest, 1.0))
        return unit * sum(jnp.sum((magnitude / unit) ** p) for magnitude in magnitudes) ** (1 / p)

    return jax.jvp(plain, primals, tangents)


_jitted_norm = jax.jit(_norm, static_argnums=(1, 2, 3))


def power_sums(
    leaves: Sequence[jax.Array], placements: Sequence[Placement] | None, p: float, kernel: Kernel
) -> jax.Array:
    """Σ|x|ᵖ, or max|x|, of each leaf: a float32 vector.

    Each device reads its own shard of each leaf once, in place. One all-reduce of the vector follows,
    in which a shard that several devices hold is counted from the first of them.
    """

    def local(*shards: jax.Array) -> jax.Array:
        return jnp.array([kernel(shard, p) if shard.size else 0 for shard in shards], powers.term_dtype(p))

    if not placements or (mesh := placements[0].sharding.mesh).size == 1:
        return powers.as_float(local(*leaves), p)

    def across_devices(*shards: jax.Array) -> jax.Array:
        totals = local(*shards)
        for axis in mesh.axis_names:
            is_split = jnp.array([placement.splits(axis) for placement in placements])
            totals = jnp.where(is_split | (jax.lax.axis_index(axis) == 0), totals, 0)
        return powers.as_float((jax.lax.pmax if p == math.inf else jax.lax.psum)(totals, mesh.axis_names), p)

    specs = tuple(placement.sharding.spec for placement in placements)
    mapped = jax.shard_map(across_devices, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
    return mapped(*(placement.pack(leaf) for placement, leaf in zip(placements, leaves, strict=True)))
