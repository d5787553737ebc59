"""The front end for a loss that is one function."""

import jax

from zerojax.analysis.writes import changed
from zerojax.frontends.base import FrontEnd
from zerojax.graph.builder import Builder
from zerojax.graph.graph import LossInputs, LossOutputs
from zerojax.loss import LossFn, LossSums, to_sums
from zerojax.params import changes
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.params.trees import PyTree
from zerojax.shared import rows_in, unwrapped


class FunctionFrontEnd(FrontEnd):
    def __init__(self, loss_fn: LossFn, adapter: ModelAdapter, *, evaluating: bool) -> None:
        super().__init__(loss_fn, adapter, evaluating=evaluating)
        self._loss_fn, self.remat = (
            loss_fn,
            adapter.architecture.remat if adapter.architecture and adapter.architecture.is_translated else "auto",
        )

    def _trace(self, build: Builder, inputs: LossInputs, chunks: int) -> tuple[LossInputs, LossOutputs]:
        sums, after = build.call(self._on_arrays, ModelArrays(inputs.params, inputs.state), inputs.batch, inputs.key)
        return inputs, LossOutputs(sums, changed(after.params, inputs.params), after.state)

    def _on_arrays(self, arrays: ModelArrays, microbatch: PyTree, key: jax.Array) -> tuple[LossSums, ModelArrays]:
        """The sums, and the parameters that are other arrays and the state afterwards."""
        adapter = self.adapter
        model = adapter.for_loss(arrays, evaluating=self.evaluating)
        with changes.watching_updates(adapter, arrays.state) as updated:
            sums, returned = to_sums(self._loss_fn(model, unwrapped(microbatch), key), rows_in(microbatch))
        if self.evaluating:
            changes.check_evaluation_mode(updated, returned)
            return sums, arrays._replace(params={})
        changes.check_metrics(adapter, sums.metrics)
        after = changes.arrays_after(adapter, model, arrays, returned)
        changes.check_nothing_is_dropped(adapter, model, arrays.state, updated, returned)
        return sums, after
