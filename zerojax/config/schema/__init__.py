"""Every config key, with its type, range, default and meaning. docs/config.md is generated from these."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from zerojax.config.schema.data import DataConfig, EvalConfig
from zerojax.config.schema.engine import (
    BatchConfig,
    CompilerConfig,
    LayersConfig,
    LossScaleConfig,
    MemoryConfig,
    MeshConfig,
    PipelineConfig,
    PrecisionConfig,
    ReportConfig,
    WandbConfig,
    ZeroConfig,
)
from zerojax.config.schema.fields import NUMBER, Section
from zerojax.config.schema.model import LoraConfig, ModelConfig
from zerojax.config.schema.optimizer import EmaConfig, MuonConfig, NormBackend, OptimizerConfig, Rule, ScheduleConfig
from zerojax.config.schema.trainer import CheckpointConfig, PreferenceConfig, RunConfig, SampleConfig

__all__ = [
    "BatchConfig",
    "CheckpointConfig",
    "CompilerConfig",
    "Config",
    "DataConfig",
    "EmaConfig",
    "EvalConfig",
    "LayersConfig",
    "LoraConfig",
    "LossScaleConfig",
    "MemoryConfig",
    "MeshConfig",
    "ModelConfig",
    "MuonConfig",
    "NormBackend",
    "OptimizerConfig",
    "PipelineConfig",
    "PrecisionConfig",
    "PreferenceConfig",
    "ReportConfig",
    "Rule",
    "RunConfig",
    "SampleConfig",
    "ScheduleConfig",
    "Section",
    "WandbConfig",
    "ZeroConfig",
]


def _task_settings(value: Any) -> Any:
    if not isinstance(value, dict | None):
        raise ValueError("holds a task's settings, and never names code to run; use --task module:name for that")
    return value or {}


class Config(Section):
    """A validated config. Build one with `load_config`."""

    seed: Annotated[int, Field(ge=0, lt=2**32), NUMBER] = 0
    """This seeds the random key that the loss function receives. In the trainer it also seeds the initial weights, the
    order of the data and the final sample."""
    mesh: MeshConfig = MeshConfig()
    zero: ZeroConfig = ZeroConfig()
    layers: LayersConfig = LayersConfig()
    memory: MemoryConfig = MemoryConfig()
    batch: BatchConfig = BatchConfig()
    precision: PrecisionConfig = PrecisionConfig()
    pipeline: PipelineConfig = PipelineConfig()
    compiler: CompilerConfig = CompilerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    ema: EmaConfig = EmaConfig()
    report: ReportConfig = ReportConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    preference: PreferenceConfig = PreferenceConfig()
    eval: EvalConfig = EvalConfig()
    sample: SampleConfig = SampleConfig()
    run: RunConfig = RunConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    task: Annotated[dict[str, Any], BeforeValidator(_task_settings)] = {}  # noqa: RUF012
    """This section holds the [settings of your own task](trainer.md#settings), which are the arguments of its function.
    The task itself is named by `--task`."""

    def __hash__(self) -> int:
        """A config may be a static argument of `jit`. A task's settings are dicts and lists, so they are left out."""
        return hash(tuple(value for name, value in self if name != "task"))
