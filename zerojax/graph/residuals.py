"""A function's forward and backward pass apart, with the residuals that pass from one to the other in the open."""

from collections.abc import Callable
from typing import Any

import jax

from zerojax.graph.builder import trace
from zerojax.graph.graph import Evaluator, Value
from zerojax.params.trees import PyTree


class Linearized:
    """`function(varying, fixed) -> (outputs, aux)`, traced for these `Value`s and differentiated in the first.

    Attributes:
        residuals: what the forward pass computes from the weights and the batch together, and the backward pass needs.
            The backward pass finds all else in the arguments, or computes it again.
    """

    def __init__(self, function: Callable[..., Any], policy: Any, varying: PyTree, fixed: PyTree) -> None:
        checkpointed = jax.checkpoint(function, policy=policy, prevent_cse=False)
        self._graph = trace(lambda x, rest: jax.vjp(lambda x: checkpointed(x, rest), x, has_aux=True), varying, fixed)
        needed = dict.fromkeys(jax.tree.leaves(self._graph.outputs[1]))
        self.residuals: list[Value] = [x for x in needed if x.producer and x.uses_weights and x.is_activation]

    def forward(self, varying: PyTree, fixed: PyTree) -> tuple[PyTree, PyTree, list[jax.Array]]:
        """The outputs, the aux and the residuals."""
        outputs, _, aux = self._graph.outputs
        return Evaluator(self._graph.inputs, (varying, fixed))((outputs, aux, self.residuals))

    def backward(self, varying: PyTree, fixed: PyTree, residuals: list[jax.Array], cotangents: PyTree) -> PyTree:
        """The gradient of `varying`."""
        evaluator = Evaluator((self._graph.inputs, self.residuals), ((varying, fixed), residuals))
        return evaluator(self._graph.outputs[1])(cotangents)[0]
