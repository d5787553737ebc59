"""Every config key, with its type, range and default. docs/config.md says what each does."""

import re
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _not_empty(value: Any) -> Any:
    if not value:
        raise ValueError("should not be empty")
    return value


def _is_named(annotation: Any) -> bool:
    return get_origin(annotation) is Literal or any(map(_is_named, get_args(annotation)))


def _a_slice(value: str) -> str:
    if not re.fullmatch(r"(-?\d+)?:(-?\d+)?", value):
        raise ValueError("should be a slice in quotes, such as ':-4' for all but the last four")
    return value


_NUMBER = BeforeValidator(_not_a_flag)
# Choosing by type gives one complaint about a bad value, where a plain union gives two.
_ONE_OR_SEVERAL = Discriminator(lambda value: " " if isinstance(value, list | tuple) else "")
Count = Annotated[int, Field(ge=1), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Text = Annotated[str, BeforeValidator(lambda v: getattr(v, "__fspath__", lambda: v)()), Field(min_length=1)]
NameOrFolder = Annotated[Text, AfterValidator(lambda name: name.rstrip("/") or name)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]
Dims = Annotated[tuple[Annotated[int, _NUMBER], ...], BeforeValidator(_as_list), AfterValidator(_not_empty)]
Scale = Annotated[
    Annotated[NonNegative, Tag("")] | Annotated[tuple[NonNegative, ...], AfterValidator(_not_empty), Tag(" ")],
    _ONE_OR_SEVERAL,
]
Paths = Annotated[
    Annotated[Text, Tag("")] | Annotated[tuple[Text, ...], AfterValidator(_not_empty), Tag(" ")], _ONE_OR_SEVERAL
]
OptimizerName = Literal["muon", "adamw", "sgd", "lion", "lamb"]
NormBackend = Literal["auto", "xla", "pallas", "triton"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_section_is_default(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("*", mode="before")
    @classmethod
    def _names_have_any_letter_case(cls, value: Any, info: ValidationInfo) -> Any:
        if not _is_named(cls.model_fields[str(info.field_name)].annotation):
            return value
        if isinstance(value, list | tuple):
            return [item.lower() if isinstance(item, str) else item for item in value]
        return value.strip().lower() if isinstance(value, str) else value


class MeshConfig(Section):
    replicas: Count = 1
    shards: Count | None = None


class ZeroConfig(Section):
    stage: Annotated[int, Field(ge=0, le=3), _NUMBER] = 3
    min_shard_size: CountOrZero = 16384
    offload_optimizer: bool = False
    offload_params: bool = False


class BatchConfig(Section):
    size: Count | None = None
    microbatches: Count = 1
    rows_per_device: Count | None = None


class LossScaleConfig(Section):
    initial: Positive = 65536.0
    dynamic: bool = True
    window: Count = 1000
    hysteresis: Count = 2
    refill_each_step: bool = False
    minimum: Positive = 1.0


class PrecisionConfig(Section):
    compute: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    frozen: Literal["float32", "bfloat16"] = "float32"
    accumulate: Literal["float32", "bfloat16", "float16"] = "float32"
    cast_inputs: bool = False
    loss_scale: LossScaleConfig = LossScaleConfig()


class PipelineConfig(Section):
    stages: Count = 1
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    sequence_chunks: Count = 1


class MuonConfig(Section):
    lr: NonNegative | None = None
    momentum: BelowOne = 0.95
    nesterov: bool = True
    scale: Literal["rms", "aspect"] = "rms"
    coefficients: Literal["polar_express", "jordan"] = "polar_express"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


class MatrixConfig(Section):
    in_dims: Dims = Field(alias="in")
    out_dims: Dims = Field(alias="out")


class Rule(Section):
    match: Text
    exceptions: Texts = Field((), alias="except")
    lr_scale: Scale = 1.0
    layers: Annotated[str, AfterValidator(_a_slice)] | None = None
    use: OptimizerName | None = None
    weight_decay: NonNegative | None = None
    matrix: MatrixConfig | None = None

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.model_fields_set <= {"match", "exceptions", "layers"}:
            raise ValueError("changes nothing; add lr_scale, use, weight_decay or matrix")
        if self.layers and (
            isinstance(self.lr_scale, tuple) or self.use or self.matrix or self.weight_decay is not None
        ):
            raise ValueError("has layers, which goes only with one number as lr_scale; put the rest in another rule")
        return self


class OptimizerConfig(Section):
    name: OptimizerName = "muon"
    lr: NonNegative = 3e-4
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    eps: Positive = 1e-8
    bias_correction: Literal["moments", "step", "none"] = "moments"
    trust_ratio: tuple[NonNegative, Positive] | None = None
    momentum: BelowOne = 0.0
    nesterov: bool = False
    weight_decay: NonNegative = 0.0
    coupled_decay: bool = False
    clip_norm: NonNegative = 1.0
    norm_backend: NormBackend = "auto"
    max_skipped_steps: CountOrZero = 20
    muon: MuonConfig = MuonConfig()
    rules: tuple[Rule, ...] = ()


class ScheduleConfig(Section):
    name: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    warmup_steps: CountOrZero = 0
    warmup_shape: Literal["linear", "log"] = "linear"
    start_scale: NonNegative = 0.0
    delay_steps: CountOrZero = 0
    delay_scale: NonNegative | None = None
    decay_offset: CountOrZero = 0
    total_steps: Count | None = None
    final_scale: Fraction = 0.0
    decay_fraction: Fraction = 0.2


class ReportConfig(Section):
    leaf_grad_norms: bool = False
    draw_schedule: bool = False
    tensorboard: bool = True
    profile_steps: tuple[Count, Count] | None = None

    @model_validator(mode="after")
    def _steps_in_order(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError(f"profile_steps should be [first, last]; got {list(self.profile_steps)}")
        return self


class RopeScalingConfig(Section):
    name: Literal["llama3", "linear"] = "llama3"
    factor: Positive = 8.0
    low_frequency_factor: Positive = 1.0
    high_frequency_factor: Positive = 4.0
    original_length: Count = 8192


Projection = Literal["query", "key", "value", "out", "gate", "up", "down"]


class LoraConfig(Section):
    rank: Count = 8
    alpha: Positive | None = None
    targets: Annotated[tuple[Projection, ...], BeforeValidator(_as_list), AfterValidator(_not_empty)] = get_args(
        Projection
    )
    also_train: Texts = ()

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_the_rank(cls, value: Any) -> Any:
        return {"rank": value} if isinstance(value, int | str) else value

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class ModelConfig(Section):
    architecture: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama"
    layers: Count = 4
    width: Count = 128
    heads: Count = 4
    kv_heads: Count | None = None
    head_width: Count | None = None
    mlp_width: Count | None = None
    vocab_size: Count = 256
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScalingConfig | None = None
    sliding_window: Count | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_eps: Positive = 1e-5
    dropout: BelowOne = 0.0
    tie_embeddings: bool = False
    remat: Literal["none", "dots", "full"] = "none"
    pretrained: NameOrFolder | None = None
    lora: LoraConfig | None = None

    def spelled_out(self) -> Self:
        """The same model, with no size left to be derived."""
        sizes = {"kv_heads": self.heads, "head_width": self.width // self.heads, "mlp_width": 3 * self.width}
        return self.model_copy(update={key: getattr(self, key) or size for key, size in sizes.items()})

    @model_validator(mode="after")
    def _architecture_has_the_options(self) -> Self:
        """So that every model can be exported."""
        options = {"sliding_window": ["mistral"], "attention_bias": ["llama", "qwen3"], "mlp_bias": ["llama"]}
        for option, architectures in options.items():
            if getattr(self, option) and self.architecture not in architectures:
                raise ValueError(f"{option} needs model.architecture {' or '.join(architectures)}")
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(
                f"width {self.width} does not divide into {self.heads} heads; "
                "change model.width or model.heads, or set model.head_width"
            )
        if (self.head_width or self.width // self.heads) % 2:
            raise ValueError(
                "rotary positions need heads of even width; change model.head_width, "
                f"which defaults to width / heads = {self.width} / {self.heads}"
            )
        if self.heads % (self.kv_heads or self.heads):
            raise ValueError(
                f"{self.heads} heads do not divide into {self.kv_heads} groups; "
                "set model.kv_heads to a divisor of model.heads"
            )
        return self


class DataConfig(Section):
    path: Paths | None = None
    sequence_length: Count = 128
    tokenizer: NameOrFolder | None = None
    text_field: Text = "text"
    chat_template: Text | None = None
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    cache_dir: Text | None = None


class EvalConfig(Section):
    every: CountOrZero = 100
    path: Paths | None = None
    fraction: Annotated[float, Field(gt=0, le=0.5), _NUMBER] = 0.02
    max_rows: Count = 512


class SampleConfig(Section):
    tokens: CountOrZero = 64
    prompt: Text | None = None
    temperature: NonNegative = 0.7


class RunConfig(Section):
    steps: Count = 300
    dir: Text = "runs/tiny"
    export: Text | None = None


class CheckpointConfig(Section):
    every: CountOrZero = 100
    keep: Count = 3
    dir: Text | None = None
    timeout_seconds: Positive = 60.0


class Config(Section):
    """A validated config. Build one with `load_config`."""

    seed: Annotated[int, Field(ge=0, lt=2**32), _NUMBER] = 0
    mesh: MeshConfig = MeshConfig()
    zero: ZeroConfig = ZeroConfig()
    batch: BatchConfig = BatchConfig()
    precision: PrecisionConfig = PrecisionConfig()
    pipeline: PipelineConfig = PipelineConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    report: ReportConfig = ReportConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    eval: EvalConfig = EvalConfig()
    sample: SampleConfig = SampleConfig()
    run: RunConfig = RunConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
