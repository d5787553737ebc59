"""Tells the parameters that a loss writes to from those that it only passes through a transformation.

`nnx.remat`, `nnx.scan` and the like put a new array into every variable, so only the jaxpr shows which have changed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from zerojax.trees import Arrays

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "shard_map")
_IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint", "stop_gradient")
_COMPUTE_DTYPES = ("float32", "bfloat16", "float16")


class _Origin(NamedTuple):
    """The input that a value is equal to, once that input's dims are put in this order."""

    position: int
    dims: tuple[int, ...]


def written_paths(function: Callable[[Arrays], Arrays], weights: Arrays) -> list[str]:
    """The paths at which `function(weights)` has something other than the weight. Nothing is computed."""
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(weights)
    unchanged = dict(zip(sorted(weights), _as_they_are(jaxpr.jaxpr.invars), strict=True))
    return [path for path, origin in zip(sorted(results), _origins(jaxpr), strict=True) if origin != unchanged[path]]


def _as_they_are(variables: Sequence[Any]) -> list[_Origin]:
    ranks = (len(getattr(variable.aval, "shape", ())) for variable in variables)
    return [_Origin(position, tuple(range(rank))) for position, rank in enumerate(ranks)]


def _origins(jaxpr: Any) -> list[_Origin | None]:
    """For each output, the input that it is, if it is one."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    known: dict[Any, _Origin] = dict(zip(inner.invars, _as_they_are(inner.invars), strict=True))

    def read(atom: Any) -> _Origin | None:
        return None if isinstance(atom, core.Literal) else known.get(atom)

    for eqn in inner.eqns:
        for result, passed in zip(eqn.outvars, _passed_through(eqn), strict=False):
            if passed and (origin := read(eqn.invars[passed.position])):
                known[result] = origin._replace(dims=tuple(origin.dims[dim] for dim in passed.dims))
    return [*map(read, inner.outvars)]


def _passed_through(eqn: Any) -> Sequence[_Origin | None]:
    """`_origins` for one equation. It is empty if all the results are new."""
    name, params = eqn.primitive.name, eqn.params
    if name in _IDENTITIES or (name == "convert_element_type" and params["new_dtype"].name in _COMPUTE_DTYPES):
        return _as_they_are(eqn.invars)
    if name == "transpose":
        return [_Origin(0, tuple(params["permutation"]))]
    if name in _CALLS:
        return _origins(params.get("call_jaxpr") or params["jaxpr"])
    if name == "cond":  # its first input chooses the branch
        by_branch = zip(*map(_origins, params["branches"]), strict=True)
        return [_shifted(origins[0], 1) if len(set(origins)) == 1 else None for origins in by_branch]
    if name == "while":
        origins = [_shifted(origin, params["cond_nconsts"]) for origin in _origins(params["body_jaxpr"])]
        return _handed_on(origins, eqn.invars)
    return _through_scan(eqn) if name == "scan" else ()


def _shifted(origin: _Origin | None, places: int) -> _Origin | None:
    return origin and origin._replace(position=origin.position + places)


def _handed_on(origins: list[_Origin | None], inputs: Sequence[Any]) -> list[_Origin | None]:
    """The `origins` of a loop's carry, which is the last of its `inputs`, where a trip leaves it as it is."""
    carry = _as_they_are(inputs)[len(inputs) - len(origins) :]
    return [origin if origin == given else None for origin, given in zip(origins, carry, strict=True)]


def _through_scan(eqn: Any) -> list[_Origin | None]:
    """Ranks tell what is sliced and what is carried, since the equation's own record differs between JAX versions."""
    body = eqn.params["jaxpr"]
    unsliced = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(eqn.invars, body.in_avals, strict=True))
    carried = sum(outer.aval.ndim == inner.ndim for outer, inner in zip(eqn.outvars, body.out_avals, strict=True))

    def stacked(origin: _Origin | None) -> _Origin | None:
        if origin is None or origin.position < unsliced:
            return None
        return origin._replace(dims=(0, *(dim + 1 for dim in origin.dims)))

    origins = _origins(body)
    return [*_handed_on(origins[:carried], eqn.invars[:unsliced]), *map(stacked, origins[carried:])]
