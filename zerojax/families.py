"""What sets each family of built-in models apart. The config's checks, the layers and import and export all read it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

EXPERT_TRAINING = ("balance_loss", "z_loss", "routing_bias", "expert_kernel")
"""The keys of `model` that say how experts are trained. A pretrained model leaves them to the config."""
_EXPERTS = ("experts", "active_experts", "shared_experts", *EXPERT_TRAINING)

OPTIONS = (
    *("sliding_window", "attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "max_positions"),
    *("layer_types", "sliding_rope_theta", "query_scalar", "renormalize", *_EXPERTS),
)
"""The keys of `model` that only some families have."""

_ROTARY = ("rope_theta", "rope_scaling")
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A decoder made of the layers in `zerojax.models.layers`. The defaults describe a Llama."""

    options: tuple[str, ...] = _ROTARY
    """Those of `OPTIONS` that it has. Transformers ignores the others, so they could not be exported. With
    `max_positions` among them, positions are learned and not rotary."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values of options that are left null."""
    norm: Literal["rms", "offset_rms", "layer"] = "rms"
    """`offset_rms` multiplies by one plus its weight."""
    mlp: Literal["swiglu", "geglu", "gelu"] = "swiglu"
    mlp_ratio: int = 3
    """The default of `mlp_width / width`."""
    has_biases: bool = False
    """Whether all the projections in a layer always have a bias."""
    has_qkv_bias: bool = False
    """Whether the query, key and value projections always have one."""
    has_qk_norm: bool = False
    """Whether each head's queries and keys are normalised."""
    has_output_norms: bool = False
    """Whether the outputs of the attention and the MLP are normalised too."""
    scales_embedding: bool = False
    """Whether embeddings are multiplied by the square root of the width."""

    transformers_class: str
    """Its causal language model in transformers."""
    model_type: str | None = None
    """Its `model_type` in transformers, if that is not its name here."""
    transformers_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What transformers takes for a key that is absent from `config.json`."""
    setting_names: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The names of `model` keys in `config.json`, where they are not a Llama's. None means that it has no such key."""
    setting_aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The other names that versions of transformers give keys of `config.json`, and the usual name of each."""
    fixed_settings: Mapping[str, tuple[Any, ...]] = dataclasses.field(
        default_factory=lambda: {"hidden_act": ("silu", "swish")}
    )
    """The only values, besides null, that the layers implement for keys of `config.json`. Exports get the first."""
    module_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names in transformers for the parts of a parameter's path, where they are not a Llama's."""
    has_conv1d: bool = False
    """Whether its layers store kernels as (in, out), with the query, key and value projections side by side."""
    tensor_aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Patterns for the other names that checkpoints give tensors, and their replacements."""
    unused_tensors: str = r"rotary_emb\.inv_freq$"
    """A pattern for the tensors in checkpoints that are not parameters of the language model."""

    @property
    def missing_options(self) -> set[str]:
        return set(OPTIONS) - set(self.options)


_GPT2 = Family(
    options=("max_positions",),
    defaults={"max_positions": 1024},
    norm="layer",
    mlp="gelu",
    mlp_ratio=4,
    has_biases=True,
    transformers_class="GPT2LMHeadModel",
    transformers_defaults={"layer_norm_epsilon": 1e-5, "n_inner": None, "tie_word_embeddings": True},
    setting_names={
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "max_positions": "n_positions",
        "kv_heads": None,
        "head_width": None,
    },
    fixed_settings={
        "activation_function": _TANH_GELU[::-1],
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    module_names={
        "embed": "transformer.wte",
        "position_embed": "transformer.wpe",
        "layers": "transformer.h.{}",
        "norm": "transformer.ln_f",
        "attention_norm": "ln_1",
        "mlp_norm": "ln_2",
        "attention": "attn",
        **dict.fromkeys(("query", "key", "value"), "c_attn"),
        **dict.fromkeys(("out", "down"), "c_proj"),
        "up": "c_fc",
    },
    has_conv1d=True,
    tensor_aliases={r"^(?=(wte|wpe|h|ln_f)\.)": "transformer."},
    unused_tensors=r"\.attn\.(masked_)?bias$",  # causal masks
)

_GEMMA3 = Family(
    options=(*_ROTARY, "attention_bias", "sliding_window", "layer_types", "sliding_rope_theta", "query_scalar"),
    defaults={"sliding_window": 4096, "layer_types": (*["sliding"] * 5, "full"), "sliding_rope_theta": 10000.0},
    norm="offset_rms",
    mlp="geglu",
    has_qk_norm=True,
    has_output_norms=True,
    scales_embedding=True,
    transformers_class="Gemma3ForCausalLM",
    model_type="gemma3_text",
    transformers_defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    setting_names={"sliding_rope_theta": "rope_local_base_freq", "query_scalar": "query_pre_attn_scalar"},
    fixed_settings={
        "hidden_activation": _TANH_GELU,
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    },
    module_names={
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    tensor_aliases={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    unused_tensors=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
)

_MIXTRAL = Family(
    options=(*_ROTARY, "sliding_window", *_EXPERTS),
    defaults={"experts": 8, "active_experts": 2},
    transformers_class="MixtralForCausalLM",
    transformers_defaults={
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed_settings={"hidden_act": ("silu", "swish"), "router_jitter_noise": (0.0,)},
    module_names={"mlp": "block_sparse_moe", "gate": "w1", "down": "w2", "up": "w3"},
)

_QWEN3_MOE = Family(
    options=(*_ROTARY, "attention_bias", "renormalize", *_EXPERTS),
    defaults={"experts": 8, "active_experts": 2},
    has_qk_norm=True,
    transformers_class="Qwen3MoeForCausalLM",
    transformers_defaults={
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    setting_names={"mlp_width": "moe_intermediate_size", "experts": "num_experts"},
    setting_aliases={"num_local_experts": "num_experts"},
    fixed_settings={
        "hidden_act": ("silu", "swish"),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
        "use_sliding_window": (False,),
    },
)

FAMILIES = {
    "llama": Family(transformers_class="LlamaForCausalLM", options=(*_ROTARY, "attention_bias", "mlp_bias")),
    "mistral": Family(
        transformers_class="MistralForCausalLM",
        options=(*_ROTARY, "sliding_window"),
        transformers_defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Family(
        transformers_class="Qwen2ForCausalLM", has_qkv_bias=True, transformers_defaults={"num_key_value_heads": 32}
    ),
    "qwen3": Family(
        transformers_class="Qwen3ForCausalLM",
        options=(*_ROTARY, "attention_bias"),
        has_qk_norm=True,
        transformers_defaults={"num_key_value_heads": 32, "head_dim": 128},
    ),
    "gpt2": _GPT2,
    "gemma3": _GEMMA3,
    "mixtral": _MIXTRAL,
    "qwen3_moe": _QWEN3_MOE,
}
"""By `model.architecture`."""
