"""What sets each family of built-in models apart. The config's checks, the layers and import and export all read it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

EXPERT_TRAINING = ("balance_loss", "z_loss", "routing_bias", "expert_kernel")
"""The keys of `model` that say how experts are trained. A pretrained model leaves them to the config."""
NOISE = ("dropout", "attention_dropout", "embedding_dropout", "router_jitter")
"""The keys of `model` that act only in training. A pretrained model gives those that the config leaves unset."""
_EXPERTS = ("experts", "active_experts", "shared_experts", *EXPERT_TRAINING)

OPTIONS = (
    *("sliding_window", "attention_bias", "mlp_bias", "rope_theta", "rope_scaling", "max_positions"),
    *("layer_types", "sliding_rope_theta", "query_scalar", "renormalize", *_EXPERTS),
    *("activation", "scale_scores", "scale_scores_by_layer", "embedding_dropout", "router_jitter"),
)
"""The keys of `model` that only some families have."""

_ROTARY = ("rope_theta", "rope_scaling")
_DENSE = (*_ROTARY, "activation")
_WINDOWS = ("sliding_window", "layer_types")
_BASE_MODEL = {r"^(?=(embed_tokens|layers|norm)\.)": "model.", r"^model\.(?=(model|lm_head)\.)": ""}


def _sizes(vocabulary: int, width: int, mlp_width: int, layers: int, positions: int) -> dict[str, int]:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")
    return dict(zip(names, (vocabulary, width, mlp_width, layers, positions), strict=True), num_attention_heads=32)


_QWEN_DEFAULTS = _sizes(151936, 4096, 22016, 32, 32768) | {"sliding_window": 4096, "num_key_value_heads": 32}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A decoder made of the layers in `zerojax.models.layers`. The defaults describe a Llama."""

    options: tuple[str, ...] = _DENSE
    """Those of `OPTIONS` that it has. Transformers ignores the others, so they could not be exported. With
    `max_positions` among them, positions are learned and not rotary."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The values of options that are left null."""
    norm: Literal["rms", "offset_rms", "layer"] = "rms"
    """`offset_rms` multiplies by one plus its weight."""
    activation: str = "silu"
    """The default of `model.activation`."""
    has_gate: bool = True
    """Whether the MLP multiplies its activation by a second projection."""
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
    fixed_settings: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """The only values, besides null, that the layers implement for keys of `config.json`. Exports get the first."""
    has_window_switch: bool = False
    """Whether its `sliding_window` counts only with `use_sliding_window`."""
    module_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The names in transformers for the parts of a parameter's path, where they are not a Llama's."""
    has_conv1d: bool = False
    """Whether its layers store kernels as (in, out), with the query, key and value projections side by side."""
    tensor_aliases: Mapping[str, str] = dataclasses.field(default_factory=lambda: _BASE_MODEL)
    """Patterns for the other names that checkpoints give tensors, and their replacements."""
    buffers: str = r"rotary_emb\.inv_freq|^(model\.)?position_ids$"
    """A pattern for the tensors in checkpoints that transformers does not read, but computes."""


_GPT2 = Family(
    options=("max_positions", "activation", "scale_scores", "scale_scores_by_layer", "embedding_dropout"),
    defaults={"max_positions": 1024},
    norm="layer",
    activation="gelu_tanh",
    has_gate=False,
    mlp_ratio=4,
    has_biases=True,
    transformers_class="GPT2LMHeadModel",
    transformers_defaults={
        **{"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None},
        **{"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1),
    },
    setting_names={
        "layers": "n_layer",
        "width": "n_embd",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "norm_eps": "layer_norm_epsilon",
        "max_positions": "n_positions",
        "kv_heads": None,
        "head_width": None,
        "activation": "activation_function",
        "scale_scores": "scale_attn_weights",
        "scale_scores_by_layer": "scale_attn_by_inverse_layer_idx",
        "dropout": "resid_pdrop",
        "embedding_dropout": "embd_pdrop",
        "attention_dropout": "attn_pdrop",
    },
    setting_aliases={
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
    fixed_settings={"add_cross_attention": (False,)},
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
    tensor_aliases={r"^(?=(wte|wpe|h|ln_f)\.)": "transformer.", r"^transformer\.(?=(transformer|lm_head)\.)": ""},
    buffers=r"\.attn\.(masked_)?bias$",  # causal masks
)

_GEMMA3 = Family(
    options=(*_DENSE, *_WINDOWS, "attention_bias", "sliding_rope_theta", "query_scalar"),
    defaults={"sliding_window": 4096, "layer_types": (*["sliding"] * 5, "full"), "sliding_rope_theta": 10000.0},
    norm="offset_rms",
    activation="gelu_tanh",
    has_qk_norm=True,
    has_output_norms=True,
    scales_embedding=True,
    transformers_class="Gemma3ForCausalLM",
    model_type="gemma3_text",
    transformers_defaults={
        **_sizes(262208, 2304, 9216, 26, 131072),
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    },
    setting_names={
        "sliding_rope_theta": "rope_local_base_freq",
        "query_scalar": "query_pre_attn_scalar",
        "activation": "hidden_activation",
    },
    fixed_settings={"final_logit_softcapping": (), "use_bidirectional_attention": (False,)},
    module_names={
        "attention_output_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    },
    tensor_aliases={r"^language_model\.": "", r"^model\.language_model\.": "model."} | _BASE_MODEL,
)

_MIXTRAL = Family(
    options=(*_ROTARY, "sliding_window", "router_jitter", *_EXPERTS),
    defaults={"experts": 8, "active_experts": 2},
    transformers_class="MixtralForCausalLM",
    transformers_defaults={
        **_sizes(32000, 4096, 14336, 32, 131072),
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    setting_names={"router_jitter": "router_jitter_noise"},
    setting_aliases={"num_experts": "num_local_experts"},
    fixed_settings={"hidden_act": ("silu", "swish")},
    tensor_aliases=_BASE_MODEL | {r"(?<=\d)\.mlp\.": ".block_sparse_moe."},
    module_names={"mlp": "block_sparse_moe", "gate": "w1", "down": "w2", "up": "w3"},
)

_QWEN3_MOE = Family(
    options=(*_ROTARY, "attention_bias", "sliding_window", "renormalize", *_EXPERTS),
    defaults={"experts": 8, "active_experts": 2},
    has_qk_norm=True,
    transformers_class="Qwen3MoeForCausalLM",
    transformers_defaults={
        **_sizes(151936, 2048, 6144, 24, 32768),
        "sliding_window": 4096,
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
    },
    has_window_switch=True,
)

FAMILIES = {
    "llama": Family(
        transformers_class="LlamaForCausalLM",
        options=(*_DENSE, "attention_bias", "mlp_bias"),
        transformers_defaults=_sizes(32000, 4096, 11008, 32, 2048),
    ),
    "mistral": Family(
        transformers_class="MistralForCausalLM",
        options=(*_DENSE, *_WINDOWS),
        transformers_defaults=_sizes(32000, 4096, 14336, 32, 131072)
        | {"sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Family(
        transformers_class="Qwen2ForCausalLM",
        options=(*_DENSE, *_WINDOWS),
        has_qkv_bias=True,
        has_window_switch=True,
        transformers_defaults=_QWEN_DEFAULTS,
    ),
    "qwen3": Family(
        transformers_class="Qwen3ForCausalLM",
        options=(*_DENSE, *_WINDOWS, "attention_bias"),
        has_qk_norm=True,
        has_window_switch=True,
        transformers_defaults=_QWEN_DEFAULTS | {"head_dim": 128},
    ),
    "gpt2": _GPT2,
    "gemma3": _GEMMA3,
    "mixtral": _MIXTRAL,
    "qwen3_moe": _QWEN3_MOE,
}
"""By `model.architecture`."""

TRANSLATED = Family(transformers_class="", options=("max_positions",))
"""Stands for any other family, whose code is transformers' own."""
