"""Sees which variables Linen's modules update, since `apply` hands them to a loss that may drop them."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
from flax import linen

from zerojax.params.trees import Arrays, by_path

_NOT_STATE = ("params", "intermediates", "losses", "cache")  # by convention, the last three hold one call's results
_watch = jax.make_user_context(None)  # a new value keeps a cached trace from hiding the modules that it ran


class Updates:
    """The variables of a model's `state` that modules have updated."""

    def __init__(self, state: Arrays) -> None:
        self._state = state
        self._candidates: list[list[str]] = []  # for each variable, the paths that may be its own

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _watch(object()), linen.intercept_methods(self._intercept):
            yield

    def paths(self, apart_from: Collection[str] = ()) -> list[str]:
        return sorted({path for paths in self._candidates if set(paths).isdisjoint(apart_from) for path in paths})

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        before = _own_variables(context.module)
        result = method(*args, **kwargs)
        after = _own_variables(context.module)
        self._candidates += [self._paths_of(*name, old) for name, old in before.items() if after.get(name) is not old]
        return result

    def _paths_of(self, collection: str, name: str, array: Any) -> list[str]:
        """A module that is applied to a part of the model lacks that part's prefix. Under `jit` it has other arrays."""
        alike = [path for path in self._state if f"/{path.partition(f'{collection}/')[2]}".endswith(f"/{name}")]
        return [path for path in alike if self._state[path] is array] or alike


def _own_variables(module: linen.Module) -> dict[tuple[str, str], Any]:
    """By collection and path. Those of its submodules are left out."""
    return {
        (collection, "/".join([*module.path, path])): leaf
        for collection, variables in (module.variables.items() if module.scope else ())
        if collection not in _NOT_STATE
        for path, leaf in by_path({name: x for name, x in variables.items() if not isinstance(x, Mapping)}).items()
    }
