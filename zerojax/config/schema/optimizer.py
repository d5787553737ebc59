"""The optimizer, its rules and its schedule."""

from typing import Literal, Self

from pydantic import Field, model_validator

from zerojax.config.schema.fields import (
    BelowOne,
    Count,
    CountOrZero,
    Dims,
    Fraction,
    NonNegative,
    Positive,
    Scale,
    Section,
    Slice,
    Text,
    Texts,
)

OptimizerName = Literal["muon", "adamw", "sgd", "lion", "lamb"]
NormBackend = Literal["auto", "xla", "pallas", "triton"]


class MuonConfig(Section):
    lr: NonNegative | None = None
    """Muon's peak rate; null is `optimizer.lr`."""
    momentum: BelowOne = 0.95
    """The β of its moving average."""
    nesterov: bool = True
    """Whether to look ahead."""
    scale: Literal["rms", "aspect"] = "rms"
    """The [factor](optimizer.md#muon) on each orthogonalised matrix."""
    coefficients: Literal["polar_express", "jordan"] = "polar_express"
    """Of [the iteration](optimizer.md#the-iteration)."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Of the iteration."""


class MatrixConfig(Section):
    in_dims: Dims = Field(alias="in")
    out_dims: Dims = Field(alias="out")


class Rule(Section):
    match: Text
    exceptions: Texts = Field((), alias="except")
    lr_scale: Scale = 1.0
    layers: Slice | None = None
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
    """`muon` uses AdamW for what is not a hidden matrix."""
    lr: NonNegative = 3e-4
    """The peak rate."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """Of AdamW, Lion and Lamb."""
    eps: Positive = 1e-8
    """Of AdamW and Lamb."""
    bias_correction: Literal["moments", "step", "none"] = "moments"
    """Of AdamW and Lamb. `step` multiplies the finished step by √(1-β₂ᵗ)/(1-β₁ᵗ)."""
    trust_ratio: tuple[NonNegative, Positive] | None = None
    """Lamb's `[least, most]`."""
    momentum: BelowOne = 0.0
    """Of SGD."""
    nesterov: bool = False
    """Of SGD."""
    weight_decay: NonNegative = 0.0
    """Decoupled, on every trained leaf."""
    coupled_decay: bool = False
    """Adds the decay to the clipped gradient instead, in every group but Muon's."""
    clip_norm: NonNegative = 1.0
    """The largest global gradient norm; 0 is off."""
    norm_backend: NormBackend = "auto"
    """The [backend](api.md#global_norm-and-clip_by_global_norm) for that norm."""
    max_skipped_steps: CountOrZero = 20
    """Skips in a row that stop the run; 0 never stops it."""
    muon: MuonConfig = MuonConfig()
    rules: tuple[Rule, ...] = ()
    """[Exceptions by path](optimizer.md#rules)."""


class ScheduleConfig(Section):
    name: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    """The [decay](optimizer.md#schedules)."""
    warmup_steps: CountOrZero = 0
    """Updates of warm-up."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """`log` is ln(t + 1) / ln(warmup_steps)."""
    start_scale: NonNegative = 0.0
    """The share of the peak rate that the warm-up starts at."""
    delay_steps: CountOrZero = 0
    """Updates before the schedule's clock starts."""
    delay_scale: NonNegative | None = None
    """Their share of the peak rate; null is the schedule's first."""
    decay_offset: CountOrZero = 0
    """Steps that the decay has already taken when it starts."""
    total_steps: Count | None = None
    """Where the decay ends; null is `run.steps`."""
    final_scale: Fraction = 0.0
    """The share of the peak rate that the decay ends at."""
    decay_fraction: Fraction = 0.2
    """For `wsd`, the share of the total steps that decays."""
