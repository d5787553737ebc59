"""The parts of a loss that the stages run, and a block's forward and backward pass, which run in different ticks."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zerojax.graph.builder import of_type
from zerojax.graph.graph import Value
from zerojax.graph.residuals import Linearized
from zerojax.loss import LossSums
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.schedules import Schedule


class Work(NamedTuple):
    """A loss in parts, as functions of their weights and of a unit's number."""

    before: Callable[..., PyTree]  # (weights, unit) -> x
    block: Callable[..., tuple[PyTree, PyTree, LossSums | None]]  # (weights, x, past, layer, unit) -> (x, kept, sums)
    after: Callable[..., LossSums]  # (weights, x, unit) -> sums
    policy: Any  # what a block keeps for its backward pass, as for `jax.checkpoint`. With None it keeps only its input


class ResultShapes(NamedTuple):
    x: PyTree  # what passes between blocks
    kept: PyTree  # what a block keeps of a chunk for the later ones; None without chunks
    sums: LossSums
    block_sums: LossSums | None


class Block:
    """Its methods take the arguments of `Work.block`. The gradients are of `factor` times the loss's total.

    Attributes:
        residuals: the types of what a forward pass leaves for its backward pass, besides the block's input.
    """

    def __init__(
        self,
        work: Work,
        stacks: Arrays,
        trained: Collection[str],
        shapes: ResultShapes,
        schedule: Schedule,
        factor: jax.Array,
    ) -> None:
        self._work, self._trained, self._shapes, self._factor = work, trained, shapes, factor
        self._linearized: Linearized | None = None
        if work.policy and schedule.has_backward:
            weights = {name: Value(x.shape[1:], x.dtype, uses_weights=True) for name, x in stacks.items()}
            past = jax.tree.map(lambda x: Value((schedule.chunks, *x.shape), x.dtype), shapes.kept)
            x, past = jax.tree.map(lambda x: of_type(x, uses_weights=True, uses_batch=True), (shapes.x, past))
            layer, unit = (Value((), jnp.dtype("int32"), uses_state=True) for _ in range(2))
            self._linearized = Linearized(self._run, work.policy, *self._divided(weights, x, past, layer, unit))
        self.residuals = self._linearized.residuals if self._linearized else []

    def forward(self, *arguments: Any) -> tuple[PyTree, PyTree, LossSums | None, list[jax.Array]]:
        """What `Work.block` returns, and the residuals."""
        if not self._linearized:
            return *self._work.block(*arguments), []
        (y, kept, _), sums, residuals = self._linearized.forward(*self._divided(*arguments))
        return y, kept, sums, residuals

    def backward(self, arguments: tuple[Any, ...], residuals: list[jax.Array], dy: PyTree, d_kept: PyTree) -> PyTree:
        """The gradients of the trained weights, of x and of the past."""
        varying, fixed = self._divided(*arguments)
        cotangents = dy, jax.tree.map(lambda d, like: d.astype(like.dtype), d_kept, self._shapes.kept), self._factor
        if self._linearized:
            return self._linearized.backward(varying, fixed, residuals, cotangents)
        return jax.vjp(lambda varying: self._run(varying, fixed), varying, has_aux=True)[1](cotangents)[0]

    def _divided(self, weights: Any, x: PyTree, past: PyTree, layer: Any, unit: Any) -> tuple[PyTree, PyTree]:
        """The arguments that have gradients, and the others."""
        frozen = {name: weight for name, weight in weights.items() if name not in self._trained}
        return ({name: weights[name] for name in self._trained}, x, past), (frozen, layer, unit)

    def _run(self, varying: PyTree, fixed: PyTree) -> tuple[PyTree, LossSums | None]:
        y, kept, sums = self._work.block(varying[0] | fixed[0], *varying[1:], *fixed[1:])
        return (y, kept, sums.total if sums else jnp.float32(0)), sums
