"""What a model's own collectives compute in a step, which sees the whole microbatch as one device would.

An axis that nothing binds, such as that of `pmap` in a `BatchNorm`, has size 1. A mean over it then changes nothing,
which is right, because the local mean before it already covers all the rows.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from zerojax.errors import ConfigError
from zerojax.runtime.compat import axis_environment, is_vmapped
from zerojax.sharding.axes import PIPELINE
from zerojax.sharding.names import as_names, names_by_dim

# A sum counts booleans, and a mean of integers is a float.
_RETYPES: Mapping[str, Callable[[Any], Any]] = {"psum": lambda leaf: leaf * 1, "pmean": lambda leaf: leaf / 1}


def _unbound(axis_name: Any) -> list[Any]:
    """The pipeline axis is left for JAX to refuse: within a stage it is bound, and would wait for the other stages."""
    bound = (*axis_environment().axis_names(), PIPELINE)
    return [name for name in as_names(axis_name) if not isinstance(name, int) and name not in bound]


def _reduction(original: Callable[..., Any], x: Any, axis_name: Any, **options: Any) -> Any:
    if not (unbound := _unbound(axis_name)):
        return original(x, axis_name, **options)
    if bound := tuple(name for name in as_names(axis_name) if name not in unbound):
        return original(x, bound, **options)
    if any(map(is_vmapped, jax.tree.leaves(x))):
        warnings.warn(
            f"the model calls lax.{original.__name__} over '{unbound[0]}' inside a vmap that has no such axis, so it "
            f"leaves each element as it is. To combine the vmap's elements, give that axis_name='{unbound[0]}'",
            stacklevel=1,
        )
    retype = _RETYPES.get(original.__name__, lambda leaf: leaf)
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else retype(leaf), x)


def _exchange(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Runs a collective of any other kind under a `vmap` of size 1 for each axis that is not bound."""
    given = inspect.signature(original).bind(*arguments, **options).arguments
    if not (unbound := _unbound(given["axis_name"])):
        return original(*arguments, **options)
    given = {name: value for name, value in given.items() if name != "axis_index_groups"}
    call = jax.vmap(lambda: _exchange(original, **given), axis_name=unbound[0], axis_size=1)
    return jax.tree.map(lambda leaf: leaf[0], call())


def _all_to_all(original: Callable[..., Any], x: Any, axis_name: Any, *arguments: Any, **options: Any) -> Any:
    """Under a `vmap`, JAX gives a result of the wrong shape for a value that is the same along the axis."""

    @functools.wraps(original)
    def of_varying(x: Any, axis_name: Any, *arguments: Any, **options: Any) -> Any:
        if not set(as_names(axis_name)) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            always = jax.lax.axis_index(axis_name) >= 0
            x = jax.tree.map(lambda leaf: jnp.where(always, leaf, leaf), x)
        return original(x, axis_name, *arguments, **options)

    return _exchange(of_varying, x, axis_name, *arguments, **options)


def _size(original: Callable[..., int], axis_name: Any) -> int:
    return math.prod(original(name) for name in as_names(axis_name) if not _unbound(name))


def _cast(original: Callable[..., Any], x: Any, axis_name: Any, **options: Any) -> Any:
    """These only tell a real `shard_map` which values differ between devices."""
    manual = tuple(name for name in as_names(axis_name) if name in jax.sharding.get_abstract_mesh().manual_axes)
    return original(x, manual, **options) if manual or not axis_name else x


_lax = jax.lax
COLLECTIVES: Mapping[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys([_lax.psum, _lax.pmean, _lax.pmax, _lax.pmin], _reduction),
    **dict.fromkeys([_lax.all_gather, _lax.psum_scatter, _lax.ppermute, _lax.axis_index], _exchange),
    _lax.all_to_all: _all_to_all,
    _lax.axis_size: _size,
    _lax.pcast: _cast,
}
"""What takes the place of each of JAX's functions while a step is traced."""


def as_vmaps(function: Callable[..., Any], sizes: Mapping[Any, int], in_specs: Any, out_specs: Any) -> Any:
    """What `shard_map` computes on a mesh whose axes have these `sizes`, without that mesh's devices."""
    if not sizes:
        return function
    axis, *others = sizes
    inner = as_vmaps(function, {name: sizes[name] for name in others}, in_specs, out_specs)

    def place(spec: PartitionSpec) -> tuple[int, int] | None:
        """The dim that `axis` splits, and into how many parts the axes that come before it there split that dim."""
        for dim, names in enumerate(names_by_dim(spec)):
            if axis in names:
                return dim, math.prod(sizes.get(name, 1) for name in names[: names.index(axis)])
        return None

    def apart(spec: PartitionSpec, whole: jax.Array) -> jax.Array:
        dim, parts = place(spec) or (0, 1)
        if whole.shape[dim] % (parts * sizes[axis]):
            raise ConfigError(
                f"the model's shard_map splits dim {dim} of an array of shape {whole.shape} over its own axis "
                f"'{axis}' of size {sizes[axis]}, which does not divide it; give the model a mesh of one device, since "
                "the config decides the layout"
            )
        before, after = whole.shape[:dim], whole.shape[dim + 1 :]
        shards = jnp.moveaxis(whole.reshape(*before, parts, sizes[axis], -1, *after), dim + 1, 0)
        return shards.reshape(sizes[axis], *before, -1, *after)

    def joined(spec: PartitionSpec, shards: jax.Array) -> jax.Array:
        if (found := place(spec)) is None:
            return shards[0]
        dim, parts = found
        before, after = shards.shape[1 : dim + 1], shards.shape[dim + 2 :]
        whole = jnp.moveaxis(shards.reshape(sizes[axis], *before, parts, -1, *after), 0, dim + 1)
        return whole.reshape(*before, -1, *after)

    def mapped(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        specs = structure.flatten_up_to(_for_each_leaf(in_specs, arguments))  # type: ignore[attr-defined]
        split = {i: apart(spec, leaves[i]) for i, spec in enumerate(specs) if spec is not None and place(spec)}

        def on_a_shard(own: dict[int, jax.Array]) -> Any:
            return inner(*jax.tree.unflatten(structure, (own.get(index, leaf) for index, leaf in enumerate(leaves))))

        results = jax.vmap(on_a_shard, axis_name=axis, axis_size=sizes[axis])(split)
        return jax.tree.map(joined, _for_each_leaf(out_specs, results), results)

    return mapped


def _for_each_leaf(specs: Any, tree: Any) -> Any:
    return jax.tree.map(lambda spec, part: jax.tree.map(lambda _: spec, part), specs, tree, is_leaf=lambda x: x is None)
