"""The sections that say how a step is laid out, and what it reports."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from zerojax.config.schema.fields import (
    NUMBER,
    Count,
    CountOrZero,
    Positive,
    Section,
)


class MeshConfig(Section):
    replicas: Count = 1
    """Copies of the pipeline and its [ZeRO groups](zero.md), which take the devices left over. On
    [several TPU slices](multi-host.md#tpu-pods), the default keeps each group inside a slice."""
    shards: Count | None = None
    """Devices in a ZeRO group, if the replicas are to take those left over instead."""


class ZeroConfig(Section):
    stage: Annotated[int, Field(ge=0, le=3), NUMBER] = 3
    """From 0 to 3: [what is sharded](zero.md#stages)."""
    min_shard_size: CountOrZero = 16384
    """Leaves with fewer elements stay replicated."""
    offload_optimizer: bool = False
    """Keeps the optimizer's state [in host memory](zero.md#offload)."""
    offload_params: bool = False
    """Keeps the weights there."""


class BatchConfig(Section):
    size: Count | None = None
    """Global rows, checked at start-up and on each step. Null takes what `step` is given; the trainer then uses 16."""
    microbatches: Count = 1
    """Parts that a batch is cut into, to save activation memory."""
    rows_per_device: Count | None = None
    """Of a microbatch. It gives the size, or with a size the microbatches, so the result then depends on the
    devices."""


class LossScaleConfig(Section):
    initial: Positive = 65536.0
    """[float16's factor](zero.md#float16) on the mean loss."""
    dynamic: bool = True
    """Whether it moves."""
    window: Count = 1000
    """Clean steps after which it doubles."""
    hysteresis: Count = 2
    """The overflow, counted since it last doubled, from which on each halves it."""
    refill_each_step: bool = False
    """Whether any clean step restarts that count."""
    minimum: Positive = 1.0
    """It falls no lower."""


class PrecisionConfig(Section):
    compute: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on CPUs, float16 on NVIDIA GPUs before Ampere, and otherwise bfloat16."""
    frozen: Literal["float32", "bfloat16"] = "float32"
    """What wholly frozen leaves are held in."""
    accumulate: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype in which the microbatches' gradients are added up."""
    cast_inputs: bool = False
    """Whether a batch's floating-point arrays are cast to the compute dtype."""
    loss_scale: LossScaleConfig = LossScaleConfig()


class PipelineConfig(Section):
    stages: Count = 1
    """[Pipeline](pipelines.md) stages."""
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    """The [order](pipelines.md#schedules) of forward and backward passes."""
    sequence_chunks: Count = 1
    """Parts that each microbatch is cut into along the sequence."""


class _Options(dict[str, Any]):
    """A dict that leaves the config hashable, as a static argument of `jax.jit` has to be."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class CompilerConfig(Section):
    deterministic: bool = False
    """Whether a run on GPUs gives [the same bits each time](gpus.md#deterministic-runs). This costs speed and memory.
    CPUs and TPUs always do."""
    options: dict[str, bool | int | float | str | None] = _Options()
    """XLA's options for the step, by name. They override [the engine's own](gpus.md#compiler-options), and null
    leaves one of those out."""

    @field_validator("options")
    @classmethod
    def _name_no_files(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Such options can make XLA run a program or load a kernel from a path, and a config is not code."""
        for name in options:
            if {"file", "files", "filename", "dir", "directory", "path"} & set(name.split("_")):
                raise ValueError(f"compiler.options.{name} names a file or folder; give it in XLA_FLAGS instead")
        return _Options(options)


class ReportConfig(Section):
    leaf_grad_norms: bool = False
    """Adds each trained leaf's gradient norm to the metrics."""
    draw_schedule: bool = False
    """Draws the pipeline's schedule in the summary."""
    tensorboard: bool = True
    """Whether to write events."""
    profile_steps: tuple[Count, Count] | None = None
    """`[first, last]` steps to profile."""

    @model_validator(mode="after")
    def _steps_in_order(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError(f"profile_steps should be [first, last]; got {list(self.profile_steps)}")
        return self
