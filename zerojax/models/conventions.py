"""Hugging Face's names for the built-in models' settings and weights, in both directions."""

from collections.abc import Mapping
from typing import Any

from zerojax.config import load_config
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.families import FAMILIES, Family

_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
    "sliding_window": "sliding_window",
}
_REQUIRED = list(_KEYS.values())[:5]
_SCALING_KEYS = {
    "factor": "factor",
    "low_frequency_factor": "low_freq_factor",
    "high_frequency_factor": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}
# The only values of these keys that the layers implement.
_SUPPORTED_VALUES = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "auto_map": (),
}
_MODULES = {
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "layers": "model.layers.{}",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
    **dict.fromkeys(("kernel", "scale", "embedding"), "weight"),
}


def tensor_names(path: str, layers: int) -> list[str]:
    """The tensors that make the parameter at `path`: one for each layer of a stack, and otherwise one."""
    name = ".".join(_MODULES.get(part, part) for part in path.split("/"))
    return [name.format(layer) for layer in range(layers)] if is_stacked(path) else [name]


def is_stacked(path: str) -> bool:
    return path.startswith("layers/")


def is_transposed(path: str) -> bool:
    """Flax stores a kernel as (in, out), and PyTorch as (out, in)."""
    return path.endswith("/kernel")


def from_hugging_face(given: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The `model` keys that a `config.json` decides. Raises if it needs what the Llama does not implement."""
    if "model_type" not in given and "run" in given:
        raise ConfigError(f"{origin} is a run's; make a model's folder of it with python -m zerojax.export RUN_DIR OUT")
    architecture = str(given.get("model_type"))
    if architecture not in FAMILIES:
        raise ConfigError(f"{origin}: model_type '{architecture}' is not implemented; use one of {', '.join(FAMILIES)}")
    if missing := [key for key in _REQUIRED if key not in given]:
        raise ConfigError(f"{origin} lacks {', '.join(missing)}; fetch it again")
    family = FAMILIES[architecture]
    # transformers 5 keeps the base with the scaling, in `rope_parameters`.
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    settings = {"rms_norm_eps": 1e-6, **family.transformers_defaults, **given, **rope}
    scaling = settings.get("rope_type", settings.get("type", "default"))
    if unsupported := _unsupported(settings, family, scaling):
        raise ConfigError(f"{origin}: zerojax does not implement {'; '.join(unsupported)}; use a model without it")
    model = {key: settings[name] for key, name in _KEYS.items() if name in settings.keys() - family.missing_options}
    model |= {"architecture": architecture, "rope_theta": settings.get("rope_theta", 10000.0)}
    if scaling != "default":
        model["rope_scaling"] = {"name": scaling} | {k: settings[n] for k, n in _SCALING_KEYS.items() if n in settings}
    try:
        read = load_config({"model": model}).model.spelled_out()
    except ConfigError as error:
        raise ConfigError(f"{origin}: {str(error).removeprefix('config: ')}") from None
    return read.model_dump(include={*_KEYS, "architecture", "rope_theta", "rope_scaling"})


def _unsupported(settings: Mapping[str, Any], family: Family, scaling: str) -> list[str]:
    found = [
        f"{key} {settings[key]!r}"
        for key, values in _SUPPORTED_VALUES.items()
        if settings.get(key) not in (None, *values)
    ]
    if scaling not in ("default", "llama3", "linear"):
        found.append(f"rope_scaling of rope_type '{scaling}'")
    classes = settings.get("architectures") or []
    found += [f"architectures {name}" for name in classes if name != family.transformers_class]
    kinds = set(settings.get("layer_types") or [])
    slides = (
        settings.get("use_sliding_window") and settings.get("max_window_layers", 28) < settings["num_hidden_layers"]
    )
    if kinds - {"full_attention"} or (slides and not kinds):
        found.append("use_sliding_window or layer_types, which give the layers different kinds of attention")
    return found


def to_hugging_face(config: ModelConfig, length: int) -> dict[str, Any]:
    """The `config.json` of a model that was trained from scratch on rows of `length`, for transformers 4 and 5."""
    config, unread = config.spelled_out(), config.family.missing_options
    scaling = None
    if rope := config.rope_scaling:
        keys = _SCALING_KEYS if rope.name == "llama3" else {"factor": "factor"}
        scaling = {"rope_type": rope.name} | {name: getattr(rope, key) for key, name in keys.items()}
    return {
        "architectures": [config.family.transformers_class],
        "model_type": config.architecture,
        **{name: getattr(config, key) for key, name in _KEYS.items() if name not in unread},
        "hidden_act": "silu",
        "max_position_embeddings": length,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "bos_token_id": None,
        "eos_token_id": None,
    }
