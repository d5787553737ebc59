"""Translates between the `model` section and Hugging Face's `config.json`, in both directions."""

from collections.abc import Mapping
from typing import Any

from zerojax.config import load_config
from zerojax.config.families import EXPERT_TRAINING, FAMILIES, NOISE, OPTIONS, Family
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.files import hub
from zerojax.models import foreign
from zerojax.models.rotary import yarn_attention_factor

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
    "rope_theta": "rope_theta",
    "experts": "num_local_experts",
    "active_experts": "num_experts_per_tok",
    "renormalize": "norm_topk_prob",
    "activation": "hidden_act",
    "attention_dropout": "attention_dropout",
}
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate"),
    **{name: (name,) for name in ("quick_gelu", "relu", "relu2")},
}
_STRETCH = {"factor": "factor", "original_length": "original_max_position_embeddings"}
_SCALING_KEYS = {
    "linear": {"factor": "factor"},
    "dynamic": {"factor": "factor", "original_length": "max_position_embeddings"},
    "llama3": _STRETCH | {"low_frequency_factor": "low_freq_factor", "high_frequency_factor": "high_freq_factor"},
    "yarn": _STRETCH | {key: key for key in ("beta_fast", "beta_slow", "attention_factor", "truncate")},
}
# The only values of these keys that the layers implement, in any family.
_SUPPORTED_VALUES = {"is_causal": (True,), "quantization_config": (), "per_layer_config": ({},)}
# A multimodal model gives these to its language model.
_SHARED = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
_OR_TRANSLATED = "use a model without it, or transformers' own code with model.architecture=transformers"
_ARCHITECTURES = {family.model_type or name: name for name, family in FAMILIES.items()}


def read_pretrained(config: ModelConfig) -> dict[str, Any]:
    """The `model` keys that `config.pretrained`, a folder or a name on the hub, decides."""
    given = hub.read_json(file := hub.fetch(str(config.pretrained), hub.CONFIGS) / "config.json")
    if config.is_translated and is_multimodal(given):
        raise ConfigError(f"{file}: only the built-in family trains this model; remove model.architecture")
    if config.is_translated or (
        "model_type" in given and str(language_part(given)["model_type"]) not in _ARCHITECTURES
    ):
        try:
            return foreign.pretrained(config).keys
        except ConfigError as error:
            raise ConfigError(f"{file}: model_type '{given.get('model_type')}' is not built in, and {error}") from None
    return from_hugging_face(given, file)


def is_multimodal(given: Mapping[str, Any]) -> bool:
    family = FAMILIES.get(str(given.get("model_type")))
    return bool(family and family.model_type and isinstance(given.get("text_config"), dict))


def language_part(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` that a multimodal model's language model would have alone. Any other is left as it is."""
    if not is_multimodal(given):
        return dict(given)
    shared = {"tie_word_embeddings": True} | {key: given[key] for key in _SHARED if given.get(key) is not None}
    return given["text_config"] | shared | {"model_type": FAMILIES[given["model_type"]].model_type}


def with_language_part(given: Mapping[str, Any], language: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `language_part`: the `config.json` `given`, with `language` for its language model."""
    if not is_multimodal(given):
        return dict(language)
    text = {key: value for key, value in language.items() if key != "architectures"}
    return {**given, "text_config": text} | {key: language[key] for key in _SHARED if key in language}


def from_hugging_face(given: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """The `model` keys that a `config.json` gives. Raises if it needs what the layers do not implement.

    Like transformers, it ignores the keys that the family's model does not read.
    """
    if "model_type" not in given and "run" in given:
        raise ConfigError(f"{origin} is a run's; make a model's folder of it with python -m zerojax.export RUN_DIR OUT")
    given = language_part(given)
    if (model_type := str(given.get("model_type"))) not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise ConfigError(f"{origin}: model_type '{model_type}' is not implemented; use one of {known}")
    family = FAMILIES[_ARCHITECTURES[model_type]]
    given |= {usual: given[alias] for alias, usual in family.setting_aliases.items() if alias in given}
    rope = _rope_settings(given) if "rope_theta" in family.options else {"rope_type": "default"}
    settings = {"rms_norm_eps": 1e-6, **family.transformers_defaults, **given, **rope}
    if unsupported := _unsupported(settings, family):
        raise ConfigError(f"{origin}: zerojax does not implement {'; '.join(unsupported)}; {_OR_TRANSLATED}")
    names = _setting_names(family)
    model = {key: settings[name] for key, name in names.items() if settings.get(name) is not None}
    model["architecture"] = _ARCHITECTURES[model_type]
    if "activation" in model:
        activation = next(name for name, theirs in _ACTIVATIONS.items() if model["activation"] in theirs)
        model["activation"] = None if activation == family.activation else activation
    try:
        model |= _windows(settings, family) | {"rope_scaling": _scaling(given, settings, family)}
        read = load_config({"model": model}).model.spelled_out()
    except ConfigError as error:
        raise ConfigError(f"{origin}: {str(error).removeprefix('config: ')}") from None
    return read.model_dump(exclude={"remat", "pretrained", "lora", *EXPERT_TRAINING, *(set(NOISE) - set(names))})


def _setting_names(family: Family) -> dict[str, str]:
    names = {**_KEYS, **family.setting_names}
    return {key: name for key, name in names.items() if name and (key in family.options or key not in OPTIONS)}


def _rope_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The rotary settings as one flat dict.

    Transformers 5 keeps the base with the scaling, in `rope_parameters`, which may hold a dict for each type of layer.
    """
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    by_type = given.get("rope_parameters") or {}
    if by_type.keys() & {"full_attention", "sliding_attention"}:
        rope = (by_type.get("full_attention") or {}) | (given.get("rope_scaling") or {})
        sliding = by_type.get("sliding_attention") or {}
        rope |= {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
        plain = {"rope_type": "default", "type": "default"}
        rope["sliding_rope_scaling"] = {
            key: sliding[key] for key in plain if sliding.get(key, plain[key]) != plain[key]
        }
    return {"rope_type": rope.get("type", "default")} | rope


def _scaling(given: Mapping[str, Any], settings: Mapping[str, Any], family: Family) -> dict[str, Any] | None:
    if (kind := settings["rope_type"]) == "default":
        return None
    name = _STRETCH["original_length"]
    values = {**settings, name: given.get(name) or settings.get(name) or settings.get("max_position_embeddings")}
    if kind == "yarn":
        values |= _implied_by_yarn(values)
    if "sliding_rope_theta" in family.options:  # transformers ignores it where layers have their own rotary settings
        values.pop("truncate", None)
    return {"name": kind} | {key: values[name] for key, name in _SCALING_KEYS[kind].items() if name in values}


def _implied_by_yarn(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The values that transformers works out for the options of YaRN that are absent or null."""
    name = _STRETCH["original_length"]
    try:
        factor = settings.get("factor") or settings["max_position_embeddings"] / settings[name]
        implied = {"factor": factor}
        scales = settings.get("mscale"), settings.get("mscale_all_dim")
        if settings.get("attention_factor") is None and scales[0] and scales[1]:
            above, below = (yarn_attention_factor(factor, scale) for scale in scales if scale)
            implied["attention_factor"] = above / below
    except (KeyError, TypeError):
        raise ConfigError(f"YaRN needs numbers for its factor and {name}; fetch it again") from None
    return implied | {"beta_fast": settings.get("beta_fast") or 32, "beta_slow": settings.get("beta_slow") or 1}


def _windows(settings: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """`sliding_window` and `layer_types`. Where the layers are alike, only a family that always has types gets them."""
    if family.has_window_switch and not settings.get("use_sliding_window"):
        return {"sliding_window": None}
    if "layer_types" not in family.options:
        return {}
    layers = load_config({"model": {"layers": settings["num_hidden_layers"]}}).model.layers
    if listed := settings.get("layer_types"):
        if len(listed) != layers:
            raise ConfigError("layer_types should have one entry for each of num_hidden_layers; fetch it again")
        kinds = [str(kind).removesuffix("_attention") for kind in listed]
    elif family.has_window_switch:
        first = settings.get("max_window_layers", 28) if settings["sliding_window"] else layers
        kinds = ["full" if layer < first else "sliding" for layer in range(layers)]
    elif "layer_types" in family.defaults:
        if not isinstance(period := settings["sliding_window_pattern"], int) or period < 1:
            raise ConfigError(f"sliding_window_pattern should be a number of layers; got {period!r}")
        kinds = ["sliding" if (layer + 1) % period else "full" for layer in range(layers)]
    else:
        return {}
    if "layer_types" in family.defaults or set(kinds) not in ({"full"}, {"sliding"}):
        return {"layer_types": kinds}
    return {} if "sliding" in kinds else {"sliding_window": None}


def _unsupported(settings: Mapping[str, Any], family: Family) -> list[str]:
    supported = {**family.fixed_settings, **_SUPPORTED_VALUES}
    if key := _setting_names(family).get("activation"):
        supported[key] = tuple(name for names in _ACTIVATIONS.values() for name in names)
    if settings["rope_type"] != "default":  # transformers ignores it otherwise
        supported["partial_rotary_factor"] = (1,)
    found = [
        f"{key} {settings[key]!r:.80}" for key, values in supported.items() if settings.get(key) not in (None, *values)
    ]
    if settings["rope_type"] not in ("default", *_SCALING_KEYS):
        found.append(f"rope_scaling of rope_type '{settings['rope_type']}'")
    if scaling := settings.get("sliding_rope_scaling"):
        found.append(f"rope_parameters {scaling} for sliding_attention")
    return found


def to_hugging_face(config: ModelConfig, length: int) -> dict[str, Any]:
    """The `config.json` of a model that was trained from scratch on rows of `length`, for transformers 4 and 5."""
    config, family = config.spelled_out(), config.family
    settings = {
        "architectures": [family.transformers_class],
        "model_type": family.model_type or config.architecture,
        **{name: getattr(config, key) for key, name in _setting_names(family).items()},
        **{name: next(iter(values), None) for name, values in family.fixed_settings.items()},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if name := _setting_names(family).get("activation"):
        settings[name] = _ACTIVATIONS[config.activation or family.activation][0]
    if family.has_window_switch:
        settings |= {"use_sliding_window": bool(config.sliding_window), "max_window_layers": 0}
    if config.rope_scaling and config.rope_scaling.name == "dynamic":
        length = config.rope_scaling.original_length
    if config.layer_types:
        settings["layer_types"] = [f"{kind}_attention" for kind in config.layer_types]
    return settings if config.max_positions else settings | {"max_position_embeddings": length} | rope_keys(config)


def rope_keys(config: ModelConfig) -> dict[str, Any]:
    """The rotary settings of a `config.json`, in the form that transformers 4 and 5 both read."""
    scaling = None
    if rope := config.rope_scaling:
        values = {name: getattr(rope, key) for key, name in _SCALING_KEYS[rope.name].items()}
        values.pop("max_position_embeddings", None)
        scaling = {"rope_type": rope.name} | {name: value for name, value in values.items() if value is not None}
    bases = {name: getattr(config, key) for key, name in _setting_names(config.family).items() if "rope_theta" in key}
    return bases | {"rope_scaling": scaling}
