"""Turns a loss into a graph. There is a front end for a function, and one for a `Pipeline`."""

from zerojax.config.schema import LayersConfig, PipelineConfig
from zerojax.errors import ConfigError
from zerojax.frontends.base import FrontEnd
from zerojax.frontends.function import FunctionFrontEnd
from zerojax.frontends.pipeline import PipelineFrontEnd
from zerojax.loss import LossFn
from zerojax.params.construction import ModelSource
from zerojax.params.layer_paths import AUTO
from zerojax.pipeline.assignment import check_layer_count
from zerojax.pipeline.protocol import Pipeline


def choose_front_end(
    loss_fn: LossFn, model: ModelSource, pipeline: PipelineConfig, layers: LayersConfig, *, evaluating: bool
) -> FrontEnd:
    """Raises if the config asks for layers, stages or chunks that this form of loss cannot give."""
    name, stages, chunks = "eval_fn" if evaluating else "loss_fn", pipeline.stages, pipeline.sequence_chunks
    if isinstance(loss_fn, Pipeline):
        loss_fn = loss_fn.for_model(model.adapter.abstract(model.shapes))
    if not isinstance(loss_fn, Pipeline) or (loss_fn.overrides_call and stages == chunks == 1):
        if chunks > 1:
            raise ConfigError(
                f"pipeline.sequence_chunks {chunks} needs the loss in parts, and {name} is one function; pass "
                "zerojax.Pipeline(layers=, before=, block=, after=), as docs/pipelines.md shows"
            )
        asks_for_layers = not evaluating and (layers.remat not in (AUTO, "none") or layers.offload)
        if layers.path is None and (stages > 1 or asks_for_layers):
            asked = (
                f"pipeline.stages {stages}" if stages > 1 else "layers.offload" if layers.offload else "layers.remat"
            )
            raise ConfigError(
                f"{asked} needs the model's layers, and layers.path is null; set it to auto or to a pattern"
            )
        return FunctionFrontEnd(loss_fn, model.adapter, evaluating=evaluating)
    if chunks > 1 and not loss_fn.keeps:
        raise ConfigError(
            f"pipeline.sequence_chunks {chunks} would change the result, since the Pipeline given as {name} does "
            "not say what a block carries from chunk to chunk; give it keeps=, or set pipeline.sequence_chunks to 1"
        )
    if layers.path not in (AUTO, None) and not evaluating:
        raise ConfigError(f"layers.path does not apply to a Pipeline, whose layers are '{loss_fn.layers}'; remove it")
    front_end = PipelineFrontEnd(loss_fn, model.adapter, model.shapes, evaluating=evaluating)
    check_layer_count(front_end.layer_count, stages, pipeline.runs_per_stage)
    return front_end
