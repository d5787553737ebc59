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
    """How the rotary frequencies are lowered for sequences longer than the model was first trained on."""

    name: Literal["llama3", "linear"] = "llama3"
    """`linear` scaling divides every rotary frequency by `factor`. `llama3` scaling divides the low frequencies, keeps
    the high ones, and interpolates between the two."""
    factor: Positive = 8.0
    """The rotary frequencies that are scaled are divided by this factor."""
    low_frequency_factor: Positive = 1.0
    """With `llama3` scaling, a frequency that completes fewer rotations than this in `original_length` positions is
    divided by the whole `factor`."""
    high_frequency_factor: Positive = 4.0
    """With `llama3` scaling, a frequency that completes more rotations than this in `original_length` positions is left
    unchanged."""
    original_length: Count = 8192
    """This is the sequence length, in tokens, that the model was first trained on. Only `llama3` scaling uses it."""


Projection = Literal["query", "key", "value", "out", "gate", "up", "down"]


class LoraConfig(Section):
    """Low-rank adapters (LoRA) on the projections of the model."""

    rank: Count = 8
    """Each LoRA adapter is the product of two matrices whose shared dim has this size."""
    alpha: Positive | None = None
    """The output of each LoRA adapter is multiplied by `alpha / rank`. If it is null, that factor is 1."""
    targets: Annotated[tuple[Projection, ...], BeforeValidator(as_list), AfterValidator(not_empty)] = get_args(
        Projection
    )
    """These projections of the attention and the MLP get a LoRA adapter in every layer."""
    also_train: Texts = ()
    """Parameters whose paths match one of these [patterns](optimizer.md#rules) are trained along with the LoRA
    adapters. All others are frozen."""

    @model_validator(mode="before")
    @classmethod
    def _a_number_is_the_rank(cls, value: Any) -> Any:
        return {"rank": value} if isinstance(value, int | str) else value

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class ModelConfig(Section):
    """The architecture and sizes of the built-in language model."""

    architecture: Literal[*FAMILIES] = "llama"  # type: ignore[valid-type]
    """This selects the family of the built-in decoder. Compared with `llama`, `mistral` allows a sliding window,
    `qwen2` adds biases to the queries, keys and values, and `qwen3` applies RMSNorm to the queries and keys."""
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
    """Each attention head has this many features, which must be an even number. If it is null, it is `model.width /
    model.heads`."""
    mlp_width: Count | None = None
    """The hidden layer of each MLP has this many features. If it is null, it is three times `model.width`."""
    vocab_size: Count = 256
    """The vocabulary has this many tokens. Unless it is set, the trainer uses the size of the tokenizer's
    vocabulary."""
    rope_theta: Positive = 10000.0
    """The frequencies of the rotary position embeddings (RoPE) are negative powers of this base."""
    rope_scaling: RopeScalingConfig | None = None
    """This section lowers the rotary frequencies, to extend a model to longer sequences than it was first trained on.
    If it is null, they are not scaled."""
    sliding_window: Count | None = None
    """Each token attends only to this many of the latest positions, including its own. If it is null, it attends to all
    earlier ones. Only `mistral` allows a window."""
    attention_bias: bool = False
    """If true, the query, key, value and output projections have biases. Only `llama` and `qwen3` allow this."""
    mlp_bias: bool = False
    """If true, the projections of the MLP have biases. Only `llama` allows this."""
    norm_eps: Positive = 1e-5
    """RMSNorm adds this to the mean square before it takes the root."""
    dropout: BelowOne = 0.0
    """In training, dropout at this rate is applied to the outputs of each layer's attention and MLP."""
    tie_embeddings: bool = False
    """If true, the logits are computed with the embedding matrix, and there is no separate output projection."""
    remat: Literal["none", "dots", "full"] = "none"
    """This sets how much of a layer the backward pass recomputes to save memory (gradient checkpointing). `none`
    recomputes only cheap elementwise operations, `dots` stores only the outputs of the projections, and `full` stores
    only the layer's input. Pipeline stages and sequence chunks always use `full`."""
    pretrained: NameOrFolder | None = None
    """Training starts from this [Hugging Face model](fine-tuning.md#models), given as a name on the hub or a local
    folder. It determines every `model` key except `dropout`, `remat` and `lora`. If it is null, the weights start from
    random values."""
    lora: LoraConfig | None = None
    """Setting any key of this section trains [low-rank adapters (LoRA)](fine-tuning.md#training-part-of-a-model) and
    freezes the rest of the model. A single number is taken as the rank."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.architecture]

    def spelled_out(self) -> Self:
        """Returns the same config with the sizes that default to null filled in."""
        sizes = {"kv_heads": self.heads, "head_width": self.width // self.heads, "mlp_width": 3 * self.width}
        return self.model_copy(update={key: getattr(self, key) or size for key, size in sizes.items()})

    @model_validator(mode="after")
    def _architecture_has_the_options(self) -> Self:
        """Refuses options that the architecture lacks in transformers, so that every model can be exported."""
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
