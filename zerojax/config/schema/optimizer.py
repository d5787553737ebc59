"""The optimizer, its rules and its schedule."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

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
    Shares,
    Slice,
    Text,
    Texts,
)

OptimizerName = Literal["muon", "adamw", "sgd", "lion", "lamb"]
NormBackend = Literal["auto", "xla", "pallas", "triton"]


class MuonConfig(Section):
    """Muon, which orthogonalises the update of each weight matrix."""

    lr: NonNegative | None = None
    """This is the peak learning rate of the matrices that Muon trains. If it is null, they use `optimizer.lr`."""
    momentum: BelowOne = 0.95
    """Muon's moving average of the gradients decays at this rate."""
    nesterov: bool = True
    """If true, Muon uses Nesterov momentum."""
    scale: Literal["rms", "aspect"] = "rms"
    """This selects the [factor](optimizer.md#muon) by which Muon multiplies the orthogonalised update of an (in, out)
    matrix. `rms` is 0.2·√max(in, out), which lets Muon share AdamW's learning rate, and `aspect` is √max(1, out/in)."""
    coefficients: Literal["polar_express", "jordan"] = "polar_express"
    """The [Newton-Schulz iteration](optimizer.md#the-iteration) that orthogonalises Muon's updates uses either the
    coefficients of Polar Express or Keller Jordan's."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Muon's Newton-Schulz iteration runs in this dtype. `auto` is float32 on CPUs, float16 on GPUs and bfloat16 on
    TPUs."""
    backend: Literal["xla", "pallas"] = "xla"
    """This selects the code for the iteration's symmetric products. `pallas` is a
    [kernel](optimizer.md#the-symmetric-kernel) for Hopper GPUs, to be set once you have timed it to be faster."""


class MatrixConfig(Section):
    """The dims of a parameter that Muon treats as the inputs and the outputs of a matrix."""

    in_dims: Dims = Field(alias="in")
    out_dims: Dims = Field(alias="out")


def _check_split(value: Any) -> Any:
    if value is not None and value is not False and type(value) is not int:
        raise ValueError("should be the dim that mesh.tensor splits, such as 0 or -1, or false for none")
    return value


class Rule(Section):
    """Overrides the optimizer's settings for the parameters whose paths match a pattern. See docs/optimizer.md."""

    match: Text
    exceptions: Texts = Field((), alias="except")
    lr_scale: Scale = 1.0
    layers: Slice | None = None
    experts: Dims | None = None
    except_experts: Dims | None = None
    use: OptimizerName | None = None
    weight_decay: NonNegative | None = None
    matrix: MatrixConfig | None = None
    split: Shares | None = None
    tensor: Annotated[StrictInt | StrictBool | None, BeforeValidator(_check_split)] = None

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.model_fields_set <= {"match", "exceptions", "layers", "experts", "except_experts"}:
            raise ValueError("changes nothing; add lr_scale, use, weight_decay, matrix, split or tensor")
        others = (self.use, self.matrix, self.split, self.weight_decay, self.tensor)
        part = next((key for key in ("layers", "experts", "except_experts") if getattr(self, key)), None)
        if part and (isinstance(self.lr_scale, tuple) or any(value is not None for value in others)):
            raise ValueError(f"has {part}, which goes only with one number as lr_scale; put the rest in another rule")
        return self


class OptimizerConfig(Section):
    """The optimizer and gradient clipping."""

    name: OptimizerName = "muon"
    """This selects the [optimizer](optimizer.md). `muon` trains the hidden weight matrices with Muon, and the other
    parameters, such as embeddings, biases and norms, with AdamW."""
    lr: NonNegative = 3e-4
    """This is the peak learning rate, which the schedule multiplies by a factor at each step."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """These are β₁ and β₂, the decay rates of the moving averages in AdamW, Lion and Lamb."""
    eps: Positive = 1e-8
    """AdamW and Lamb add this to the root of the second moment before they divide by it."""
    bias_correction: Literal["moments", "step", "none"] = "moments"
    """This sets how AdamW and Lamb correct for moments that start at zero. `moments` divides each moment by 1-βᵗ, as
    Optax does. `step` multiplies the whole update by √(1-β₂ᵗ)/(1-β₁ᵗ), as DeepSpeed's Lamb does. `none` makes no
    correction."""
    trust_ratio: tuple[NonNegative, Positive] | None = None
    """Given `[min, max]`, Lamb clips its trust ratio, the norm of a weight divided by the norm of its update, to that
    range. If it is null, the ratio is not clipped."""
    momentum: BelowOne = 0.0
    """This is the momentum of SGD. Muon has its own, `optimizer.muon.momentum`."""
    nesterov: bool = False
    """If true, SGD uses Nesterov momentum."""
    weight_decay: NonNegative = 0.0
    """Each update shrinks the weights by this fraction times the learning rate, as in AdamW. It applies to every
    trained parameter, including biases and norms, unless `optimizer.rules` says otherwise."""
    coupled_decay: bool = False
    """If true, the weight decay is instead added to the clipped gradient, as L2 regularisation. The matrices that Muon
    trains keep the decoupled decay."""
    clip_norm: NonNegative = 1.0
    """The gradients are scaled down whenever their global L2 norm exceeds this value. 0 turns clipping off. The
    default applies only to the config's optimizer: for [your own](optimizer.md#your-own-transformation), gradients are
    clipped only if you set this key."""
    norm_backend: NormBackend = "auto"
    """This selects the [kernel](api.md#global_norm-and-clip_by_global_norm) that computes the global gradient norm.
    `auto` chooses one that suits the devices."""
    max_skipped_steps: CountOrZero = 20
    """A step whose gradients are not finite is skipped, and this many skipped steps in a row raise
    `DivergedError`. 0 allows any number."""
    routing_bias_rate: NonNegative = 1e-3
    """Each update moves an expert's [routing bias](experts.md#balance) by this much: up if the expert got fewer tokens
    than the average in that step, and down if it got more. The schedule does not apply to it."""
    muon: MuonConfig = MuonConfig()
    rules: tuple[Rule, ...] = ()
    """Each [rule](optimizer.md#rules) in this list freezes the parameters whose paths match a pattern, or changes their
    learning rate, weight decay, optimizer, Muon's matrices or tensor-parallel split."""

    def for_own_transformation(self) -> Self:
        """These settings without the default clipping. The key stays unset, so it is not passed on to other configs."""
        if "clip_norm" in self.model_fields_set:
            return self
        return self.model_construct(self.model_fields_set, **dict(self) | {"clip_norm": 0.0})


class EmaConfig(Section):
    """An exponential moving average of the weights."""

    decay: Fraction | None = None
    """After each applied update, the [average](optimizer.md#a-moving-average-of-the-weights) becomes `decay` times
    itself plus 1 - `decay` times the weights. If this is null, no average is kept."""


class ScheduleConfig(Section):
    """The learning-rate schedule: an optional delay, then a warm-up, then a decay."""

    name: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    """This sets how the learning rate [decays](optimizer.md#schedules) after the warm-up. `constant` holds the peak,
    `cosine` and `linear` start to fall at once, and `wsd` (warm-up, stable, decay) holds the peak before it falls
    linearly."""
    warmup_steps: CountOrZero = 0
    """The learning rate rises to its peak over this many updates."""
    warmup_shape: Literal["linear", "log"] = "linear"
    """At update t, a `linear` warm-up has risen t / `warmup_steps` of the way to the peak learning rate, and a `log`
    warm-up ln(t + 1) / ln(`warmup_steps`) of the way."""
    start_scale: NonNegative = 0.0
    """The warm-up starts at this fraction of the peak learning rate."""
    delay_steps: CountOrZero = 0
    """The whole schedule starts this many updates late. [DeepSpeed configs](config.md#from-deepspeed) set it to 1,
    because DeepSpeed's schedulers run one step behind."""
    delay_scale: NonNegative | None = None
    """The updates during `schedule.delay_steps` use this fraction of the peak learning rate. If it is null, they use
    the schedule's first value."""
    decay_offset: CountOrZero = 0
    """The decay starts this many steps into its curve, and so ends that much sooner. It exists to reproduce DeepSpeed's
    `WarmupCosineLR`."""
    total_steps: Count | None = None
    """The decay ends after this many updates, including the warm-up. If it is null, `run.steps` is used,
    which outside the trainer you must then set."""
    final_scale: Fraction = 0.0
    """The decay ends at this fraction of the peak learning rate."""
    decay_fraction: Fraction = 0.2
    """The `wsd` schedule decays during this last fraction of the total steps."""
