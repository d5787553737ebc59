"""The sections that say how a step is distributed over the devices, and what it reports."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from zerojax.config.schema.fields import (
    NUMBER,
    Count,
    CountOrZero,
    Positive,
    Section,
    Text,
    Texts,
)


class MeshConfig(Section):
    """How the devices are divided among the kinds of parallelism."""

    replicas: Count = 1
    """The devices are divided into this many replicas, each with a full copy of the training state. Within a replica,
    the devices of one pipeline stage form a [ZeRO group](zero.md) and shard that state among them. If neither this nor
    `mesh.shards` is set, a job on [several TPU slices](multi-host.md#tpu-pods) gets enough replicas to keep each
    group inside a slice."""
    shards: Count | None = None
    """The mesh's data axis has this many devices, which is the size of a ZeRO group without tensor or context
    parallelism, and the number of replicas is computed from it. If it is null, the data axis takes the devices that
    the other axes leave."""
    tensor: Count = 1
    """This many devices share each layer's heads, MLP and vocabulary ([tensor parallelism](tensor-parallelism.md))."""
    context: Count = 1
    """This many devices share the length of each row ([context
    parallelism](tensor-parallelism.md#context-parallelism)). They also shard the training state among them, as part of
    a ZeRO group."""
    expert: Count = 1
    """This many devices share out each layer's [experts](experts.md). They are a part of the data axis, which this must
    divide, so each still has rows of its own."""


class ZeroConfig(Section):
    """Which parts of the training state are sharded, and which are kept in host memory."""

    stage: Annotated[int, Field(ge=0, le=3), NUMBER] = 3
    """The [ZeRO stage](zero.md#stages) says what is sharded across devices. Stage 0 shards nothing, stage 1 shards the
    optimizer state, stage 2 also shards the gradients, and stage 3 also shards the parameters."""
    min_shard_size: CountOrZero = 16384
    """An array with fewer elements than this is replicated on every device instead of being sharded."""
    offload_optimizer: bool = False
    """If true, the optimizer state is kept [in host memory](zero.md#offload) and copied to the devices in pieces for
    each update."""
    offload_params: bool = False
    """If true, the master copy of the parameters is kept [in host memory](zero.md#offload) and copied to the devices
    when a step needs it."""


class LayersConfig(Section):
    """How the engine finds the layers in a loss function, and what each keeps for its backward pass."""

    path: str | None = "auto"
    """This says which parts of the model are its [layers](layers.md#how-layers-are-found). `auto` finds them by their
    numbered paths and by the model's own scans. A pattern such as `h/*` matches the path of each layer. If it is null,
    the loss function runs as it is written. It does not apply to a `zerojax.Pipeline`."""
    remat: Literal["auto", "none", "dots", "full"] = "auto"
    """Each layer keeps this for its backward pass, and computes the rest again: `none` keeps all but elementwise
    results, `dots` keeps only the products with its weights, and `full` keeps only its input. `auto` is the model's own
    choice if it has one, such as `model.remat`, and otherwise [spends spare memory on speed](memory.md)."""
    offload: bool = False
    """If true, each layer's input waits for the backward pass in host memory."""


class MemoryConfig(Section):
    """How much of a device's memory a step may take."""

    limit_gib: Positive | None = None
    """A step may take at most this many GiB on each device, with its weights and optimizer state, and one that cannot
    is refused. If it is null, the limit is [what the device has](memory.md#the-limit)."""


class BatchConfig(Section):
    """The size of a batch, and its division into microbatches."""

    size: Count | None = None
    """Each step's batch has this many rows (examples) over all devices, which is checked at start-up and on every step.
    If it is null, `engine.step` takes the size from the batch that it is given, and the trainer uses 16."""
    microbatches: Count = 1
    """Each batch is split into this many microbatches, whose gradients are accumulated before one update. More
    microbatches need less memory for activations."""
    group: Count = 1
    """This many consecutive rows [always share a microbatch](zero.md#rows-that-belong-together), such as the chosen
    and the rejected answer to one prompt."""
    rows_per_device: Count | None = None
    """Each device processes this many rows in one microbatch. If `batch.size` is unset, it is computed from this;
    otherwise `batch.microbatches` is. Either way, the training result can then depend on the number of devices."""


class LossScaleConfig(Section):
    """Loss scaling, which applies only when the compute dtype is float16."""

    initial: Positive = 65536.0
    """In [float16](zero.md#float16), the mean loss is multiplied by a loss scale so that small gradients do not
    underflow. The scale starts at this value."""
    dynamic: bool = True
    """If true, the loss scale is halved when gradients overflow and doubled when they have not for a while. If false,
    it keeps its initial value."""
    window: Count = 1000
    """The loss scale is doubled after this many steps in a row without an overflow."""
    hysteresis: Count = 2
    """It takes this many overflows to halve the loss scale, and each further overflow halves it again. The count
    restarts when the scale is doubled."""
    refill_each_step: bool = False
    """If true, every step without an overflow also restarts the count for `hysteresis`, so that only consecutive
    overflows halve the loss scale."""
    minimum: Positive = 1.0
    """The loss scale is never lowered below this value."""


class PrecisionConfig(Section):
    """The dtypes that a step computes and stores in."""

    compute: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The parameters are cast to this dtype for the forward and backward passes. `auto` is float32 on CPUs, float16 on
    NVIDIA GPUs before Ampere, and bfloat16 elsewhere."""
    frozen: Literal["float32", "bfloat16", "int8", "nf4"] = "float32"
    """[Frozen parameters](optimizer.md#freezing) are stored in this form. `int8` and `nf4`
    [quantise](fine-tuning.md#quantised-weights) the layers' matrices, and store the rest in 16 bits. It does not apply
    to a stack of layers in which some layers are trained."""
    unquantised: Texts = ()
    """Under `int8` and `nf4`, the matrices that these patterns match stay in 16 bits. They match as
    `model.lora.targets` do."""
    accumulate: Literal["float32", "bfloat16", "float16"] = "float32"
    """The gradients of the microbatches are summed in this dtype."""
    autocast: bool = True
    """If true and the compute dtype has 16 bits, the loss's matrix products and convolutions [run in that
    dtype](layers.md#16-bit-products), even where the model has promoted their operands to float32."""
    float8: bool = False
    """If true, the layers' large weight products [run in float8](layers.md#float8), in the forward and the backward
    pass. Embeddings, heads and routers do not."""
    cast_inputs: bool = False
    """If true, the floating-point arrays of each batch are cast to the compute dtype before the loss function sees
    them."""
    loss_scale: LossScaleConfig = LossScaleConfig()


class PipelineConfig(Section):
    """Pipeline parallelism."""

    stages: Count = 1
    """The model's layers are divided into this many [pipeline stages](pipelines.md), each on its own devices."""
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    """This is the [order](pipelines.md#schedules) in which a stage runs its microbatches. `gpipe` runs all forward
    passes before any backward pass. `1f1b` starts each backward pass as early as it can, and so holds fewer
    activations. `interleaved` does the same with several runs of layers on each stage, which leaves the stages idle
    for less of the step."""
    virtual_stages: Count | None = None
    """Under the `interleaved` schedule, each stage holds this many [runs of layers](pipelines.md#virtual-stages). If it
    is null, that schedule takes 2. The other schedules have only 1."""
    sequence_chunks: Count = 1
    """Each microbatch is split along the sequence into this many [chunks](pipelines.md#sequence-chunks), which follow
    each other through the pipeline. This keeps the stages busy when there are few rows. It needs a
    `zerojax.Pipeline` as the loss function."""

    @model_validator(mode="after")
    def _virtual_stages_are_interleaved(self) -> Self:
        if (self.virtual_stages or 1) > 1 and self.schedule != "interleaved":
            raise ValueError(
                f"virtual_stages {self.virtual_stages} needs pipeline.schedule interleaved, but that is "
                f"{self.schedule}; change the schedule, or set pipeline.virtual_stages to null"
            )
        return self

    @property
    def runs_per_stage(self) -> int:
        """The virtual stages in effect. A single stage has nothing to interleave with."""
        return (self.virtual_stages or 2) if self.schedule == "interleaved" and self.stages > 1 else 1


class _Options(dict[str, Any]):
    """A hashable dict, so that a config can be a static argument of `jax.jit`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class CompilerConfig(Section):
    """How XLA compiles the step."""

    kernels: Literal["auto", "xla", "interpret"] = "auto"
    """With `auto`, the step uses each [kernel](kernels.md) that suits the devices and passes its trial on them. `xla`
    turns off every hand-written kernel. `interpret` runs the TPU's kernels on CPUs, in Pallas's interpreter."""
    fuse: bool = True
    """If true, attention and losses that a model spells out are [fused or run in tiles](fusion.md), so that their
    scores and logits are never whole."""
    deterministic: bool = False
    """If true, a run on GPUs gives [bitwise identical results](kernels.md#deterministic-runs) each time, at a cost in
    speed and memory. Runs on CPUs and TPUs always do."""
    options: dict[str, bool | int | float | str | None] = _Options()
    """These XLA options, given by name, are used to compile the step. They override [the options that zerojax
    sets](kernels.md#compiler-options), and a value of null removes one of those."""

    @field_validator("options")
    @classmethod
    def _refuse_paths(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Such options can make XLA run a program or load a kernel from a path, which a config must not do."""
        for name in options:
            if {"file", "files", "filename", "dir", "directory", "path"} & set(name.split("_")):
                raise ValueError(f"compiler.options.{name} names a file or folder; give it in XLA_FLAGS instead")
        return _Options(options)


class WandbConfig(Section):
    """Where Weights & Biases files a run."""

    project: Text = "zerojax"
    """The run belongs to this Weights & Biases project."""
    entity: Text | None = None
    """The project belongs to this team or user. If it is null, your default one is used."""
    name: Text | None = None
    """The run is shown under this name. If it is null, the name is that of the folder `run.dir`."""
    tags: Texts = ()
    """The run gets these tags."""
    offline: bool = False
    """If true, the run is only written to `wandb/` in `run.dir`, for `wandb sync` to upload later."""

    @model_validator(mode="before")
    @classmethod
    def _a_name_is_the_project(cls, value: Any) -> Any:
        return {} if value is True else {"project": value} if isinstance(value, str) else value


class ReportConfig(Section):
    """What the engine and the trainer report about a run."""

    leaf_grad_norms: bool = False
    """If true, each step's metrics include the gradient norm of every trained parameter."""
    draw_schedule: bool = False
    """If true, `engine.summary()` includes a diagram of the pipeline's schedule."""
    tensorboard: bool = True
    """If true, the trainer also writes its metrics as TensorBoard events, to `tensorboard/` in `run.dir`."""
    wandb: Annotated[WandbConfig | None, BeforeValidator(lambda value: None if value is False else value)] = None
    """Setting any key of this section also sends the trainer's metrics to [Weights &
    Biases](trainer.md#other-loggers). A single name is taken as the project."""
    rows: CountOrZero = 0
    """Before it trains, the trainer [prints](data.md#seeing-the-rows) this many of the first rows as text, with the
    tokens that the loss counts marked."""
    profile_steps: tuple[Count, Count] | None = None
    """Given `[first, last]`, the trainer records a JAX profile of those steps in `profile/` in `run.dir`. If it is
    null, nothing is profiled."""

    @model_validator(mode="after")
    def _steps_in_order(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError(f"profile_steps should be [first, last]; got {list(self.profile_steps)}")
        return self
