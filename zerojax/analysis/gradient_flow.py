"""The paths of a loss along which a gradient can travel."""

from collections.abc import Callable, Iterable, Iterator

import jax.numpy as jnp

from zerojax.graph.builder import bodies
from zerojax.graph.dataflow import Dataflow
from zerojax.graph.graph import Graph, Op, Value

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_REFERENCES = ("new_ref", "empty_ref")


class GradientFlow(Dataflow):
    """It enters every call, since a layout may put a `shard_map` around a product.

    Unless they are told otherwise, its walks stop at `stop_gradient` and at integers.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, enters_all=True)
        # A custom derivative may pass a gradient through anything, as one for spikes or for integer products does.
        self._custom = set(_under_custom_derivatives(graph))
        for reference in (op.outputs[0] for op in self.ops if op.name in _REFERENCES):
            self.writers[reference] += self.readers[reference]  # whoever is given a mutable array may write to it

    def has_gradient(self, op: Op) -> bool:
        if op in self._custom or op.name == "pass" or not op.outputs:
            return True
        is_inexact = any(x.dtype is not None and jnp.issubdtype(x.dtype, jnp.inexact) for x in op.outputs)
        return is_inexact and op.name != "stop_gradient"

    def upstream(self, values: Iterable[Value], through: Callable[[Op], bool] | None = None) -> set[Value]:
        return super().upstream(values, through or self.has_gradient)

    def downstream(self, values: Iterable[Value], through: Callable[[Op], bool] | None = None) -> set[Value]:
        """`values` and all that is computed from them, by the operations that `through` accepts."""
        pending = list(values)
        found = set(pending)
        while pending:
            for op in filter(through or self.has_gradient, self.readers[pending.pop()]):
                pending += [value for value in op.outputs if value not in found]
                found.update(op.outputs)
        return found

    def to_the_loss(self) -> set[Value]:
        """The values that get a gradient. Those that only a metric reads do not."""
        of_layers = (layer.results.sums for layer in self.graph.layers)
        return self.upstream(sums.total for sums in (self.graph.outputs.sums, *of_layers) if sums)


def _under_custom_derivatives(graph: Graph) -> Iterator[Op]:
    pending, seen = [(graph, False)], set()
    while pending:
        body, is_custom = pending.pop()
        if body not in seen:
            seen.add(body)
            yield from body.ops if is_custom else ()
            pending += [(x, is_custom or op.name in _CUSTOM_DERIVATIVES) for op in body.ops for x in bodies(op)]
