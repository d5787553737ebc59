"""Lets code that was written for another mesh be traced on the engine's.

JAX refuses an axis that the mesh lacks as soon as it is named, before there is a graph to rewrite. So while a builder
or a step is traced, the few functions through which shardings enter JAX are redirected. Whatever is valid on the
engine's mesh goes through unchanged. Any other constraint becomes a hint, which `passes/constraints.py` settles, and
the rest is dropped, since it only says where arrays live.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from zerojax.errors import ConfigError, format_list
from zerojax.runtime.compat import ShardingInternals, axis_environment, is_tracing, keep_mesh
from zerojax.runtime.redirects import Redirects
from zerojax.sharding.axes import DATA, TENSOR, axis_size
from zerojax.sharding.collectives import COLLECTIVES, as_vmaps
from zerojax.sharding.names import ROW_NAMES, TENSOR_NAMES, names_by_dim, names_in

_Function = Callable[..., Any]


@contextlib.contextmanager
def overriding_other_meshes(mesh: Mesh | AbstractMesh | None) -> Iterator[None]:
    """Within the block, only shardings on `mesh` count. With None, none does."""
    try:
        with _REDIRECTS.in_force(mesh.axis_names if mesh else ()), nnx.use_eager_sharding(False):
            yield
    finally:
        ShardingInternals.forget_checked_specs()


def _is_other(mesh: Mesh | AbstractMesh) -> bool:
    """A kernel may have put a mesh of its own in context."""
    known = _REDIRECTS.setting, jax.sharding.get_abstract_mesh().axis_names
    return not mesh.empty and (mesh.axis_names not in known or bool(mesh.explicit_axes))


def _spec_of(sharding: Any) -> PartitionSpec | None:
    spec = getattr(getattr(sharding, "sharding", sharding), "spec", sharding)  # a `Format` holds a sharding
    return spec if isinstance(spec, PartitionSpec) else None


def _is_valid(sharding: Any) -> bool:
    """Whether JAX would take it as it is, and find it on the engine's devices."""
    sharding, context = getattr(sharding, "sharding", sharding), jax.sharding.get_abstract_mesh()
    if (spec := _spec_of(sharding)) is None:
        return not isinstance(sharding, jax.sharding.Sharding | jax.Device)
    mesh = getattr(sharding, "mesh", context)
    named = names_in(spec) | axis_environment().spmd_axis_names
    is_plain = not (spec.unreduced or spec.reduced) and names_in(spec).isdisjoint(context.manual_axes)
    return is_plain and not mesh.empty and not _is_other(mesh) and named <= set(mesh.axis_names)


def _names_nothing(sharding: Any) -> bool:
    """JAX passes such shardings to itself, to move a value from a mesh to its manual form."""
    return isinstance(sharding, NamedSharding) and not _is_other(sharding.mesh) and not names_in(sharding.spec)


def _hinted(tree: Any, sharding: Any) -> Any:
    """Constrains only the dims that have one of the usual names for the data or the tensor axis."""
    mesh, spec = jax.sharding.get_abstract_mesh(), _spec_of(sharding)

    def hinted(array: Any) -> Any:
        if spec is None or len(spec.partitions) > jnp.ndim(array) or axis_environment().spmd_axis_names:
            return array
        axes: list[Any] = [PartitionSpec.UNCONSTRAINED] * jnp.ndim(array)
        for axis, usual in ((DATA, ROW_NAMES), (TENSOR, TENSOR_NAMES)):
            dim = next((dim for dim, names in enumerate(names_by_dim(spec)) if usual.intersection(names)), None)
            if dim is not None and axis in mesh.auto_axes and jnp.shape(array)[dim] % axis_size(mesh, axis) == 0:
                axes[dim] = axis
        return jax.lax.with_sharding_constraint(array, PartitionSpec(*axes)) if {DATA, TENSOR} & {*axes} else array

    return jax.tree.map(hinted, tree)


def _constraint(original: _Function, x: Any, shardings: Any) -> Any:
    """A Linen `DenseGeneral` applies the names of its kernel's dims to a flat matrix, which may have fewer."""
    spec = _spec_of(shardings)
    is_too_long = spec is not None and any(len(spec.partitions) > jnp.ndim(leaf) for leaf in jax.tree.leaves(x))
    if shardings is not None and not is_too_long and all(map(_is_valid, jax.tree.leaves(shardings))):
        return original(x, shardings)
    return _hinted(x, shardings)


def _reshard(original: _Function, xs: Any, out_shardings: Any, **options: Any) -> Any:
    if all(map(_names_nothing, jax.tree.leaves(out_shardings))):
        return original(xs, out_shardings, **options)
    return _hinted(xs, out_shardings)


def _device_put(original: _Function, x: Any, device: Any = None, **options: Any) -> Any:
    if all(_is_valid(each) and not isinstance(each, PartitionSpec) for each in jax.tree.leaves(device)):
        return original(x, device, **options)
    return _hinted(jax.tree.map(jnp.asarray, x), device)


def _out_sharding(original: _Function, sharding: Any, *arguments: Any, **options: Any) -> Any:
    is_dropped = isinstance(sharding, PartitionSpec | NamedSharding) and not _names_nothing(sharding)
    return None if is_dropped else original(sharding, *arguments, **options)


def _jit_sharding(original: _Function, mesh: Any, sharding: Any, argument: str, caller: str) -> Any:
    is_of_jit = argument in ("in_shardings", "out_shardings")
    if is_of_jit and (isinstance(sharding, PartitionSpec) or not _is_valid(sharding)):
        return original(mesh, None, argument, "jit")
    return original(mesh, sharding, argument, caller)


def _check_names(original: _Function, mesh: Any, spec: PartitionSpec) -> None:
    """A model may build a `NamedSharding` from its own names and the mesh in context."""
    if _is_other(mesh):
        original(mesh, spec)


def _array_type(original: _Function, array: jax.Array) -> Any:
    """An array that the loss closes over is compiled in as a constant, wherever it was made."""
    aval = original(array)
    return aval.update(sharding=None) if _is_other(aval.sharding.mesh) else aval


def _retyped_mesh(original: _Function, axes: Any, axis_type: Any, caller: str, shardings: Any = None) -> Any:
    """Neither `auto_axes` nor `explicit_axes` changes the type of any axis."""
    return None if caller == "auto_axes" else original((), axis_type, caller)


def _set_mesh(original: _Function, manager: Any, mesh: Any) -> None:
    if is_tracing():
        keep_mesh(manager)
    else:
        original(manager, mesh)


def _use_abstract_mesh(original: _Function, manager: Any, mesh: Any) -> None:
    is_other = isinstance(mesh, AbstractMesh) and _is_other(mesh) and not mesh.manual_axes
    original(manager, jax.sharding.get_abstract_mesh() if is_other else mesh)


def _is_for_another_mesh(mesh: Any, axis_names: Any, *specs: Any) -> bool:
    """For a `shard_map`. Only an explicit mesh lets it infer its `in_specs`."""
    mesh, leaves = jax.sharding.get_abstract_mesh() if mesh is None else mesh, jax.tree.leaves(specs)
    if mesh.empty or _is_other(mesh) or any(leaf is ShardingInternals.inferred_specs for leaf in leaves):
        return True
    named = (names_in(leaf) for leaf in leaves if isinstance(leaf, PartitionSpec))
    return not set(axis_names).union(*named) <= set(mesh.axis_names)


def _shard_map(original: _Function, f: _Function, **options: Any) -> Any:
    """It decides when it is called, since a builder may make one that takes its mesh from the step."""
    layout = [options[name] for name in ("mesh", "axis_names", "in_specs", "out_specs")]

    @functools.wraps(f)
    def mapped(*arguments: Any) -> Any:
        is_emulated = _REDIRECTS.setting is not None and _is_for_another_mesh(*layout)
        return (_without_devices(f, *layout) if is_emulated else original(f, **options))(*arguments)

    return mapped


def _without_devices(f: _Function, mesh: Any, manual: Any, in_specs: Any, out_specs: Any) -> Any:
    """The function may have read the sizes of a mesh that it is given, so those are kept."""
    own = mesh.shape if mesh is not None and _is_other(mesh) else {}
    sizes = {axis: size for axis, size in own.items() if size > 1 and (not manual or axis in manual)}
    if sizes and in_specs is ShardingInternals.inferred_specs:
        raise ConfigError(
            f"the model calls shard_map without in_specs on its own mesh of {format_list(map(str, sizes))}, where the "
            "engine does not keep its arrays; give it in_specs, or a mesh of one device"
        )
    return as_vmaps(f, sizes, in_specs, out_specs)


def _check_shard_map(original: _Function, mesh: Any, axis_names: Any, in_specs: Any, out_specs: Any, *rest: Any) -> Any:
    if _is_for_another_mesh(mesh, axis_names, in_specs, out_specs):
        raise ConfigError(
            f"the model runs a shard_map for a mesh of its own, with out_specs {out_specs}, which was made before the "
            "loss was called; make it where it is used, as in jax.shard_map(f, ...)(x), and not as a decorator at the "
            "top of a module"
        )
    return original(mesh, axis_names, in_specs, out_specs, *rest)


_REDIRECTS = Redirects(
    {
        jax.lax.with_sharding_constraint: _constraint,
        jax.sharding.reshard: _reshard,
        jax.device_put: _device_put,
        jax.set_mesh.__init__: _set_mesh,
        jax.sharding.use_abstract_mesh.__init__: _use_abstract_mesh,
        ShardingInternals.read_out_sharding: _out_sharding,
        ShardingInternals.read_jit_sharding: _jit_sharding,
        ShardingInternals.check_names: _check_names,
        ShardingInternals.array_type: _array_type,
        ShardingInternals.key_type: _array_type,
        ShardingInternals.retyped_mesh: _retyped_mesh,
        ShardingInternals.make_shard_map: _shard_map,
        ShardingInternals.check_shard_map: _check_shard_map,
        **COLLECTIVES,
    }
)
