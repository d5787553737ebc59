"""A function of the state and a batch whose program is chosen by compiling it, once for each shape of batch."""

import logging
from collections.abc import Callable
from typing import Any

import jax

from zerojax.compiler.builds import Build
from zerojax.params.trees import PyTree
from zerojax.pipeline.lockstep import LOCKSTEP_NOTE

_log = logging.getLogger("zerojax")


class OverLimitError(Exception):
    """Its argument is a `Build` that takes more than `memory.limit_gib`. The engine adds advice for the user."""


class CompiledByShape:
    """Stands in for a jitted function. It refuses to run a program that takes more than `limit` bytes."""

    def __init__(self, build: Callable[[PyTree, PyTree], Build], limit: int | None = None) -> None:
        self._build, self._limit = build, limit
        self._builds: dict[Any, Build] = {}

    def __call__(self, state: PyTree, batch: PyTree) -> Any:
        built = self._built(state, batch)
        if isinstance(built.compiled, Exception):
            raise built.compiled
        if self._limit and built.total > self._limit:
            raise OverLimitError(built)
        return built.compiled(state, batch)

    def lower(self, state: PyTree, batch: PyTree) -> jax.stages.Lowered:
        return self._built(state, batch).lowered

    def _built(self, state: PyTree, batch: PyTree) -> Build:
        leaves, structure = jax.tree.flatten(batch)
        signature = structure, *((leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves)
        if signature not in self._builds:
            self._builds[signature] = self._build(state, batch)
            if self._builds[signature].lockstep and jax.process_index() == 0:
                _log.warning("%s", LOCKSTEP_NOTE)
        return self._builds[signature]
