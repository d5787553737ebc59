"""The built-in language model's section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from zerojax.config.families import EXPERT_TRAINING, FAMILIES, NOISE, OPTIONS, TRANSLATED, Family
from zerojax.config.schema.fields import (
    BelowOne,
    Count,
    CountOrZero,
    NameOrFolder,
    NonNegative,
    Positive,
    Section,
    Texts,
    as_list,
    not_empty,
)


def _is_changed(section: Section, key: str) -> bool:
    return bool(getattr(section, key) != type(section).model_fields[key].default)


class RopeScalingConfig(Section):
    """How the rotary frequencies are lowered for sequences longer than the model was first trained on."""

    name: Literal["llama3", "linear", "yarn", "dynamic"] = "llama3"
    """`linear` scaling divides every rotary frequency by `factor`. `llama3` and `yarn` scaling divide the low
    frequencies, keep the high ones, and interpolate between the two. `yarn` also sharpens the attention. `dynamic`
    scaling changes nothing within `original_length` positions, and longer sequences are refused."""
    factor: Positive = 8.0
    """The rotary frequencies that are scaled are divided by this factor."""
    low_frequency_factor: Positive = 1.0
    """With `llama3` scaling, a frequency that completes fewer rotations than this in `original_length` positions is
    divided by the whole `factor`."""
    high_frequency_factor: Positive = 4.0
    """With `llama3` scaling, a frequency that completes more rotations than this in `original_length` positions is left
    unchanged."""
    original_length: Count = 8192
    """This is the sequence length, in tokens, that the model was first trained on. `linear` scaling ignores it."""
    beta_fast: Positive = 32.0
    """With `yarn` scaling, a frequency that completes more rotations than this in `original_length` positions is left
    unchanged."""
    beta_slow: Positive = 1.0
    """With `yarn` scaling, a frequency that completes fewer rotations than this in `original_length` positions is
    divided by the whole `factor`."""
    attention_factor: Positive | None = None
    """With `yarn` scaling, queries and keys are both multiplied by this. If it is null, it is `1 + 0.1 ln(factor)`."""
    truncate: bool = True
    """If true, `yarn` scaling widens the range in which it interpolates to the nearest frequencies on either side."""

    @model_validator(mode="after")
    def _only_yarn_has_its_options(self) -> Self:
        for option in ("beta_fast", "beta_slow", "attention_factor", "truncate"):
            if self.name != "yarn" and _is_changed(self, option):
                raise ValueError(f"{option} needs model.rope_scaling.name yarn")
        return self


PROJECTIONS = ("query", "key", "value", "out", "gate", "up", "down")
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
ExpertKernel = Literal["auto", "mosaic", "ragged_dot", "loop"]
LayerTypes = Annotated[tuple[Literal["sliding", "full"], ...], BeforeValidator(as_list), AfterValidator(not_empty)]


def _usual_targets(targets: tuple[str, ...]) -> tuple[str, ...] | None:
    """Saved configs list all of the built-in model's projections for the default, even if it has no gate."""
    named = tuple(name.lower() if name.lower() in PROJECTIONS else name for name in targets)
    return None if named == PROJECTIONS else named


class LoraConfig(Section):
    """Low-rank adapters (LoRA) on the matrices of any model."""

    rank: Count = 8
    """Each LoRA adapter is the product of two matrices whose shared dim has this size."""
    alpha: Positive | None = None
    """The output of each LoRA adapter is multiplied by `alpha / rank`. If it is null, it equals the rank."""
    rank_stabilised: bool = False
    """If true, that factor is `alpha / sqrt(rank)`, as in rsLoRA."""
    dropout: BelowOne = 0.0
    """In training, this share of each adapter's inputs is dropped. Routed experts' adapters have no dropout."""
    targets: Annotated[Texts, AfterValidator(not_empty), AfterValidator(_usual_targets)] | None = None
    """The matrices whose paths, or whose modules' paths, end in one of these [patterns](fine-tuning.md#lora) get an
    adapter. If it is null, all the matrices in the layers do."""
    also_train: Texts = ()
    """Parameters whose paths match one of these [patterns](optimizer.md#rules) are trained along with the LoRA
    adapters. All others are frozen."""
    pretrained: NameOrFolder | None = None
    """The adapters of a `model.pretrained` start from this folder of peft's, which decides their rank, scale and
    targets. Giving such a folder as `model.pretrained` sets both keys."""

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_the_rank(cls, value: Any) -> Any:
        return {"rank": value} if isinstance(value, int | str) else value

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / (self.rank**0.5 if self.rank_stabilised else self.rank)


class ModelConfig(Section):
    """The architecture and sizes of the built-in language model."""

    architecture: Literal[*FAMILIES, "transformers"] = "llama"  # type: ignore[valid-type]
    """This selects the [family](models.md#families) of the built-in decoder. A pretrained model of
    [any other family](pytorch.md#any-model-of-transformers) sets it to `transformers`."""
    layers: Count = 4
    """The model has this many decoder layers."""
    width: Count = 128
    """The embeddings and the residual stream have this many features (`hidden_size` in transformers)."""
    heads: Count = 4
    """Each attention layer has this many query heads."""
    kv_heads: Count | None = None
    """Each attention layer has this many key and value heads, which must divide `model.heads`. If it is null, it equals
    `model.heads`."""
    head_width: Count | None = None
    """Each attention head has this many features, which must be an even number for rotary positions. If it is null,
    it is `model.width / model.heads`."""
    mlp_width: Count | None = None
    """The hidden layer of each MLP, or of each expert, has this many features. If it is null, it is three times
    `model.width`, or four times for `gpt2`."""
    activation: Activation | None = None
    """Each MLP applies this function. Models with experts do not allow this. If it is null, it is `gelu_tanh` for
    `gpt2` and `gemma3`, and `silu` for the others."""
    experts: Count | None = None
    """Each layer has this many routed [experts](experts.md) in place of its MLP. Only `mixtral` and `qwen3_moe` allow
    this and the next seven keys. If it is null, they have 8."""
    active_experts: Count | None = None
    """The router sends each token to this many experts. If it is null, it is 2."""
    shared_experts: CountOrZero = 0
    """Every token also goes through this many shared experts. Transformers cannot load a model that has any."""
    renormalize: bool = True
    """If true, the probabilities of the experts that a token is sent to are scaled to add up to 1. Only `qwen3_moe`
    allows false."""
    balance_loss: NonNegative = 0.01
    """Each layer's [balance loss](experts.md#balance), which is 1 when a row's tokens are spread evenly over the
    experts, is added to the loss with this weight."""
    z_loss: NonNegative = 0.0
    """Each router's z-loss, the squared log-sum-exp of its logits, is added to the loss with this weight."""
    routing_bias: bool = False
    """If true, a bias for each expert, moved by `optimizer.routing_bias_rate` at each step, steers tokens towards the
    experts that get few. Transformers cannot load a model that has it."""
    expert_kernel: ExpertKernel = "auto"
    """This selects the [kernel](experts.md#kernels) for the experts' grouped products. `auto` chooses one that suits
    the devices."""
    vocab_size: Count = 256
    """The vocabulary has this many tokens. Unless it is set, the trainer uses the size of the tokenizer's
    vocabulary. A pretrained model's vocabulary [grows](models.md#adding-tokens) to this size, and never shrinks."""
    max_positions: Count | None = None
    """The model learns an embedding for this many positions, and takes no longer sequence. Only `gpt2` allows this. If
    it is null, `gpt2` has 1024."""
    rope_theta: Positive = 10000.0
    """The frequencies of the rotary position embeddings (RoPE) are negative powers of this base."""
    rope_scaling: RopeScalingConfig | None = None
    """This section lowers the rotary frequencies, to extend a model to longer sequences than it was first trained on.
    If it is null, they are not scaled."""
    sliding_window: Count | None = None
    """Each token attends only to this many of the latest positions, including its own. If it is null, it attends to all
    earlier ones, or for `gemma3` to 4096. `llama` and `gpt2` allow no window."""
    layer_types: LayerTypes | None = None
    """This list, repeated as often as needed, says which layers attend within `model.sliding_window` and which attend
    to all earlier positions. Only `mistral`, `qwen2`, `qwen3` and `gemma3` allow this. If it is null, every sixth layer
    of `gemma3` is `full`, and the others use the window in every layer."""
    sliding_rope_theta: Positive | None = None
    """The `sliding` layers use this rotary base, unscaled, in place of `model.rope_theta` and `model.rope_scaling`.
    Only `gemma3` allows this. If it is null, `gemma3` uses 10000."""
    query_scalar: Count | None = None
    """Attention scores are divided by the square root of this (`query_pre_attn_scalar` in transformers). Only `gemma3`
    allows this. If it is null, it is `model.head_width`."""
    scale_scores: bool = True
    """If true, attention scores are divided by the square root of `model.head_width`. Only `gpt2` allows false."""
    scale_scores_by_layer: bool = False
    """If true, attention scores are also divided by the layer's number, counted from 1. Only `gpt2` allows this."""
    attention_bias: bool = False
    """If true, the query, key, value and output projections have biases. Only `llama`, `qwen3` and `gemma3` allow
    this, and `gpt2` always has them."""
    mlp_bias: bool = False
    """If true, the projections of the MLP have biases. Only `llama` allows this, and `gpt2` always has them."""
    norm_eps: Positive = 1e-5
    """Each norm adds this to the mean square or the variance before it takes the root."""
    dropout: BelowOne = 0.0
    """In training, dropout at this rate is applied to the outputs of each layer's attention and MLP. Unless they
    are set, this key and the next three take [a pretrained model's rates](models.md#dropout)."""
    attention_dropout: BelowOne = 0.0
    """In training, dropout at this rate is applied to the attention weights. Attention then uses no fused kernel."""
    embedding_dropout: BelowOne = 0.0
    """In training, dropout at this rate is applied to the first layer's input. Only `gpt2` allows this."""
    router_jitter: BelowOne = 0.0
    """In training, each input of the router and the experts is multiplied by a uniform random factor that lies within
    this distance of 1. Only `mixtral` allows this."""
    tie_embeddings: bool = False
    """If true, the logits are computed with the embedding matrix, and there is no separate output projection."""
    remat: Literal["auto", "none", "dots", "full"] = "auto"
    """This is the model's own choice of how much of a layer the backward pass recomputes (gradient checkpointing). It
    has the values of `layers.remat`, and holds unless that is set."""
    pretrained: NameOrFolder | None = None
    """Training starts from this [Hugging Face model](models.md#pretrained-models), given as a name on the hub or a
    local folder. It determines every `model` key except the dropout rates, `remat`, `lora`, a larger `vocab_size`,
    `yarn` scaling, and the experts' losses, jitter, routing bias and kernel. If it is null, the weights start from
    random values."""
    lora: LoraConfig | None = None
    """Setting any key of this section trains [low-rank adapters (LoRA)](fine-tuning.md#lora) and
    freezes the rest of the model, which may be your own. A single number is taken as the rank."""

    @property
    def is_translated(self) -> bool:
        """Whether the model is transformers' own code. The keys then give only its sizes."""
        return self.architecture == "transformers"

    @property
    def family(self) -> Family:
        return TRANSLATED if self.is_translated else FAMILIES[self.architecture]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window, or None for a layer that attends to all earlier positions."""
        config = self.spelled_out()
        kinds = config.layer_types or ("sliding",) * self.layers
        return tuple(config.sliding_window if kind == "sliding" else None for kind in kinds)

    def spelled_out(self) -> Self:
        """Returns the same config with the keys that default to null filled in, and a type for each layer."""
        family, head_width = self.family, self.head_width or self.width // self.heads
        defaults = {"kv_heads": self.heads, "head_width": head_width, "mlp_width": family.mlp_ratio * self.width}
        defaults |= {"query_scalar": head_width} if "query_scalar" in family.options else {}
        values: dict[str, Any] = {k: getattr(self, k) or value for k, value in {**defaults, **family.defaults}.items()}
        if pattern := values.get("layer_types", self.layer_types):
            values["layer_types"] = tuple(pattern[layer % len(pattern)] for layer in range(self.layers))
        return self.model_copy(update=values)

    def _may_be_decided(self, option: str) -> bool:
        """Whether a pretrained model, whose architecture has not been read yet, may turn out to have `option`."""
        is_unread = bool(self.pretrained) and "architecture" not in self.model_fields_set
        return is_unread and option in (*EXPERT_TRAINING, *NOISE)

    @model_validator(mode="after")
    def _architecture_has_the_options(self) -> Self:
        """Refuses options that the architecture lacks in transformers, so that every model can be exported."""
        if self.is_translated and not self.pretrained:
            raise ValueError("the architecture transformers needs model.pretrained")
        for option in OPTIONS:
            if _is_changed(self, option) and option not in self.family.options and not self._may_be_decided(option):
                having = [name for name, family in FAMILIES.items() if option in family.options]
                raise ValueError(f"{option} needs model.architecture {' or '.join(having)}")
        for key, implied in {"kv_heads": self.heads, "head_width": self.width / self.heads}.items():
            if self.family.setting_names.get(key, key) is None and getattr(self, key) not in (None, implied):
                raise ValueError(f"{self.architecture} takes {key} from its width and heads; remove model.{key}")
        if not self.family.has_gate and self.lora and "gate" in (self.lora.targets or ()):
            raise ValueError(f"{self.architecture} has no gate; remove it from model.lora.targets")
        return self

    @model_validator(mode="after")
    def _experts_fit(self) -> Self:
        config = self.spelled_out()
        if (config.active_experts or 0) > (config.experts or 0):
            raise ValueError(
                f"{config.active_experts} active_experts are more than {config.experts} experts; "
                "lower model.active_experts or raise model.experts"
            )
        return self

    @model_validator(mode="after")
    def _layer_types_fit(self) -> Self:
        if self.layer_types and len(self.layer_types) > self.layers:
            raise ValueError(
                f"{len(self.layer_types)} layer_types are more than {self.layers} layers; shorten the list"
            )
        if "sliding" in (self.layer_types or ()) and not self.spelled_out().sliding_window:
            raise ValueError("layer_types has sliding layers; set model.sliding_window")
        if "sliding_rope_theta" in self.family.options and self.rope_scaling and not self.rope_scaling.truncate:
            raise ValueError(
                f"transformers ignores truncate for {self.architecture}; remove model.rope_scaling.truncate"
            )
        return self

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(
                f"width {self.width} does not divide into {self.heads} heads; "
                "change model.width or model.heads, or set model.head_width"
            )
        if "rope_theta" in self.family.options and (self.head_width or self.width // self.heads) % 2:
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
