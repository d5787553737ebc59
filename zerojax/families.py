"""What sets each family of built-in models apart. The config's checks, the layers and import and export all read it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

OPTIONS = ("sliding_window", "attention_bias", "mlp_bias")
"""The keys of `model` that only some families have."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A decoder made of the layers in `zerojax.models.layers`.

    Attributes:
        transformers_class: its causal language model in transformers.
        options: those of `OPTIONS` that it has. Transformers ignores the others, so they could not be exported.
        has_qkv_bias: whether the query, key and value projections always have a bias.
        has_qk_norm: whether each head's queries and keys are normalised.
        transformers_defaults: what transformers takes for a key that is absent from `config.json`.
    """

    transformers_class: str
    options: tuple[str, ...] = ()
    has_qkv_bias: bool = False
    has_qk_norm: bool = False
    transformers_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def missing_options(self) -> set[str]:
        return set(OPTIONS) - set(self.options)


FAMILIES = {
    "llama": Family(transformers_class="LlamaForCausalLM", options=("attention_bias", "mlp_bias")),
    "mistral": Family(
        transformers_class="MistralForCausalLM",
        options=("sliding_window",),
        transformers_defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Family(
        transformers_class="Qwen2ForCausalLM", has_qkv_bias=True, transformers_defaults={"num_key_value_heads": 32}
    ),
    "qwen3": Family(
        transformers_class="Qwen3ForCausalLM",
        options=("attention_bias",),
        has_qk_norm=True,
        transformers_defaults={"num_key_value_heads": 32, "head_dim": 128},
    ),
}
"""By `model.architecture`, which is also the `model_type` in transformers."""
