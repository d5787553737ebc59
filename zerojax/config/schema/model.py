"""The built-in Llama's section."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, model_validator

from zerojax.config.schema.fields import (
    BelowOne,
    Count,
    NameOrFolder,
    Positive,
    Section,
    Texts,
    as_list,
    not_empty,
)
from zerojax.families import FAMILIES, OPTIONS, Family


class RopeScalingConfig(Section):
    name: Literal["llama3", "linear"] = "llama3"
    """Which of them: `linear` slows all."""
    factor: Positive = 8.0
    """By how much."""
    low_frequency_factor: Positive = 1.0
    """Pairs that turn less often than this in the original length are slowed fully."""
    high_frequency_factor: Positive = 4.0
    """Those that turn more often than this are left alone."""
    original_length: Count = 8192
    """That the model was first trained on."""


Projection = Literal["query", "key", "value", "out", "gate", "up", "down"]


class LoraConfig(Section):
    rank: Count = 8
    """The inner size of each adapter."""
    alpha: Positive | None = None
    """Their scale is alpha / rank; null is the rank."""
    targets: Annotated[tuple[Projection, ...], BeforeValidator(as_list), AfterValidator(not_empty)] = get_args(
        Projection
    )
    """The projections that get one."""
    also_train: Texts = ()
    """Patterns of other paths that are not frozen."""

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_the_rank(cls, value: Any) -> Any:
        return {"rank": value} if isinstance(value, int | str) else value

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class ModelConfig(Section):
    architecture: Literal[*FAMILIES] = "llama"  # type: ignore[valid-type]
    """Qwen2 adds biases to queries, keys and values, and Qwen3 norms to queries and keys."""
    layers: Count = 4
    """Decoder blocks."""
    width: Count = 128
    """Of the residual stream."""
    heads: Count = 4
    """Query heads."""
    kv_heads: Count | None = None
    """Key and value heads; null is `model.heads`."""
    head_width: Count | None = None
    """Null is width / heads."""
    mlp_width: Count | None = None
    """Null is three times the width."""
    vocab_size: Count = 256
    """Tokens; unless it is set, the trainer takes the tokenizer's size."""
    rope_theta: Positive = 10000.0
    """The base of the rotary frequencies."""
    rope_scaling: RopeScalingConfig | None = None
    """Slows the rotary frequencies for longer rows."""
    sliding_window: Count | None = None
    """Positions that a query sees, in Mistral."""
    attention_bias: bool = False
    """In Llama and Qwen3."""
    mlp_bias: bool = False
    """In Llama."""
    norm_eps: Positive = 1e-5
    """Of RMSNorm."""
    dropout: BelowOne = 0.0
    """On each block's two branches."""
    tie_embeddings: bool = False
    """Whether the head is the embedding."""
    remat: Literal["none", "dots", "full"] = "none"
    """What a layer keeps for its backward pass: all but elementwise results (`none`), only its projections (`dots`)
    or only its input (`full`). With stages or chunks it is always `full`."""
    pretrained: NameOrFolder | None = None
    """A [Hugging Face model's](fine-tuning.md#models) name or folder."""
    lora: LoraConfig | None = None
    """[Adapters](fine-tuning.md#training-part-of-a-model). Setting any of its keys switches them on."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    def spelled_out(self) -> Self:
        """The same model, with no size left to be derived."""
        sizes = {"kv_heads": self.heads, "head_width": self.width // self.heads, "mlp_width": 3 * self.width}
        return self.model_copy(update={key: getattr(self, key) or size for key, size in sizes.items()})

    @model_validator(mode="after")
    def _architecture_has_the_options(self) -> Self:
        """So that every model can be exported."""
        for option in OPTIONS:
            if getattr(self, option) and option not in self.family.options:
                having = [name for name, family in FAMILIES.items() if option in family.options]
                raise ValueError(f"{option} needs model.architecture {' or '.join(having)}")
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
