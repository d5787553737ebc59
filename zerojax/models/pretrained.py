"""Builds the decoder around a Hugging Face model's weights, which stream from their files into their shards."""

import functools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

from zerojax.config import Config, ConfigSource, load_config
from zerojax.config.families import NOISE
from zerojax.config.schema import LoraConfig, ModelConfig
from zerojax.errors import ConfigError, format_list
from zerojax.files import hub
from zerojax.models import conventions, foreign, peft_folder
from zerojax.models.llama import Llama
from zerojax.models.tensor_names import EMBEDDING, HEAD, Location, is_in_decoder, locate
from zerojax.models.vocabulary import GrownTensor, check_new_rows_train
from zerojax.models.weight_files import StoredTensor, list_tensors
from zerojax.params.additions import with_lora_rule
from zerojax.params.construction import in_builder, sharded_model
from zerojax.sharding.experts import ROUTING_BIAS
from zerojax.sharding.transfer import Region, Streamed, slices

_log = logging.getLogger("zerojax")


def load_pretrained(
    name_or_dir: str | os.PathLike[str],
    config: ConfigSource = None,
    *,
    dtype: DTypeLike = jnp.float32,
    devices: Sequence[jax.Device] | None = None,
) -> Any:
    """A causal language model from the hub or a folder. `model(tokens)` gives logits.

    It is a `Llama` if its family is built in. Any other that transformers has needs the extra `transformers`.

    Each process reads only its own devices' shards. Inside a builder for `initialize`, they go straight to the
    engine's shards. Otherwise the weights are spread over `devices`, by default all. The adapters in peft's folder
    are merged into the weights, unless a builder passes a config with `model.lora`, such as `resolve` gives.

    Args:
        config: for `model.lora`, `model.remat`, the dropout rates, a larger `model.vocab_size`, YaRN and `seed`.

    Raises:
        ConfigError: if a file is missing or damaged, or the model needs a feature that is not implemented.
    """
    given = load_config(config, {"model": {"pretrained": os.fspath(name_or_dir)}})
    settings = resolve(given)
    model = with_stored_head(settings.model)
    check_new_rows_train(settings.model_copy(update={"model": model}))
    build = pretrained_builder(model, settings.seed, dtype, merges=not (in_builder() and given.model.lora))
    return build() if in_builder() else sharded_model(build, dtype, devices)


def pretrained_builder(
    config: ModelConfig, seed: int, dtype: DTypeLike = jnp.float32, *, merges: bool = False, needs_values: bool = True
) -> Callable[[], Any]:
    """The builder for `config.pretrained`, whose sizes `resolve` has filled in. `seed` is for all new weights.

    Adapters from peft's folder go to the engine, unless it `merges` them into the weights. Only a translated model may
    do without values.
    """
    peft, lora = peft_folder.of(config), config.lora
    if peft and merges and np.dtype(dtype).itemsize < 4:
        warnings.warn(f"merging {peft.name} in {np.dtype(dtype)} rounds away much of what it adds", stacklevel=3)
    own = config.model_copy(update={"lora": None}) if peft and merges else config
    old_size = conventions.read_pretrained(config)["vocab_size"]
    if config.is_translated and old_size != config.vocab_size:
        raise ConfigError(
            f"only a built-in family can grow its vocabulary; use a tokenizer of at most {old_size} tokens"
        )
    if old_size < config.vocab_size:
        _log.info("the vocabulary of %s grows from %d to %d tokens", config.pretrained, old_size, config.vocab_size)
    tensors = _stored_tensors(config) if needs_values else {}

    def build() -> Any:
        if config.is_translated:
            pretrained = foreign.pretrained(config)
            model: Any = pretrained.model(own, pretrained.readers(tensors) if needs_values else None, dtype)
        else:
            _with_weights(model := Llama(own, nnx.Rngs(seed)), tensors, np.dtype(dtype), old_size, seed)
        return peft.add_to(model, lora, merges=merges, needs_values=needs_values) if peft and lora else model

    return build


def resolve(config: ConfigSource) -> Config:
    """`config` with the sizes of its `model.pretrained`, and with the rule that freezes the base of a LoRA model.

    If that is peft's folder, it becomes `model.lora.pretrained`, and its base model takes its place. Of a model, this
    reads or fetches only `config.json`.
    """
    config = load_config(config)
    if (name := config.model.pretrained) and (base := peft_folder.base_of(name)):
        config = load_config(config, {"model": {"pretrained": base, "lora": {"pretrained": name}}})
        if not config.data.tokenizer and (hub.fetch(name, ["tokenizer.json"]) / "tokenizer.json").exists():
            config = load_config(config, {"data": {"tokenizer": name}})
    if name := config.model.pretrained:
        decided, given = conventions.read_pretrained(config.model), config.model.model_dump()
        if decided["architecture"] == "transformers":
            _check_translated_keys(config.model, decided)
        else:
            decided |= _extensions(config.model, decided)
            decided |= {key: given[key] for key in NOISE if key in config.model.model_fields_set}
        if (peft := peft_folder.of(load_config({"model": given | decided}).model)) and peft.unties_head:
            if decided["architecture"] == "transformers":
                raise ConfigError(f"{peft.name} unties the head of {name} from its embedding; merge it with peft")
            decided["tie_embeddings"] = False
        if ignored := [f"model.{k}" for k in decided if k in config.model.model_fields_set and given[k] != decided[k]]:
            warnings.warn(f"{name} decides the architecture, in place of {format_list(ignored, 12)}", stacklevel=2)
        model = load_config({"model": given | decided}).model
        config = config.model_copy(update={"model": _with_peft_keys(model, config.model.lora)})
    elif config.model.lora and config.model.lora.pretrained:
        raise ConfigError("model.lora.pretrained needs the model that the adapters are for; set model.pretrained")
    return with_lora_rule(config)


def _check_translated_keys(config: ModelConfig, decided: Mapping[str, Any]) -> None:
    usual = {**ModelConfig().model_dump(), **decided}
    changed = [key for key in config.model_fields_set if config.model_dump()[key] != usual[key]]
    if unread := [f"model.{key}" for key in changed if key not in ("architecture", "pretrained", "lora", "remat")]:
        raise ConfigError(
            f"{config.pretrained} runs as transformers' own code, which does not read {format_list(sorted(unread))}; "
            "remove that, and change a copy of its config.json instead"
        )


def _with_peft_keys(model: ModelConfig, given: LoraConfig | None) -> ModelConfig:
    if not (given and (peft := peft_folder.of(model))):
        return model
    decided, own = peft.lora_keys(), given.model_dump(exclude_unset=True)
    decided["also_train"] = tuple(dict.fromkeys([*decided["also_train"], *given.also_train]))
    decided["dropout"] = own.get("dropout", decided["dropout"])
    if clashes := [key for key in own.keys() & decided.keys() - {"also_train"} if own[key] not in (decided[key], None)]:
        key = min(clashes)
        raise ConfigError(
            f"the adapters in {peft.name} have model.lora.{key} {decided[key]}; remove that key to train them further, "
            "or merge them first to train new ones"
        )
    return model.model_copy(update={"lora": LoraConfig.model_validate(own | decided)})


def _extensions(config: ModelConfig, decided: Mapping[str, Any]) -> dict[str, Any]:
    """The keys with which `config` extends its pretrained model: a larger vocabulary, and YaRN."""
    kept: dict[str, Any] = {}
    if "vocab_size" in config.model_fields_set and config.vocab_size > decided["vocab_size"]:
        kept["vocab_size"] = config.vocab_size
    if (scaling := config.rope_scaling) and scaling.name == "yarn":
        if "original_length" not in scaling.model_fields_set:
            raise ConfigError(
                f"to extend {config.pretrained} with yarn, set model.rope_scaling.original_length to the length that "
                "it was trained on, which is usually the max_position_embeddings in its config.json"
            )
        kept["rope_scaling"] = scaling.model_dump()
        if decided["rope_scaling"] not in (None, kept["rope_scaling"]):
            warnings.warn(f"model.rope_scaling replaces the rotary scaling of {config.pretrained}", stacklevel=3)
    return kept


def with_stored_head(config: ModelConfig) -> ModelConfig:
    """Unties the head if the weights hold one that differs from the embedding, as a merged LoRA's may."""
    assert config.pretrained
    tensors = list_tensors(config.pretrained, config.family) if config.tie_embeddings else {}
    (head,), (embedding,) = locate(HEAD, config).names, locate(EMBEDDING, config).names
    if not {head, embedding} <= tensors.keys() or tensors[head].equals(tensors[embedding]):
        return config
    warnings.warn(
        f"{config.pretrained} sets tie_word_embeddings, but its {head} differs from its embedding, so the two are "
        "kept apart; to tie them, remove that tensor",
        stacklevel=2,
    )
    return config.model_copy(update={"tie_embeddings": False})


def other_tensors(config: ModelConfig) -> bytes | None:
    """A safetensors file of what `config.pretrained` stores beside its decoder, such as a vision tower, if anything."""
    assert config.pretrained
    if config.is_translated:  # its buffers, which training leaves alone
        model = foreign.pretrained(config)
        buffers = model.buffers(model.readers(_stored_tensors(config))) if model.buffer_names else {}
        return safetensors.numpy.save(buffers) if buffers else None
    tensors = list_tensors(config.pretrained, config.family)
    others = {tensor.key: tensor.read(()) for name, tensor in tensors.items() if not is_in_decoder(name, config.family)}
    return safetensors.numpy.save(others) if others else None


def _stored_tensors(config: ModelConfig) -> dict[str, StoredTensor]:
    """A tied matrix may be stored as the embedding, as the head, or as both. It is listed as the embedding."""
    assert config.pretrained
    tensors = list_tensors(config.pretrained, None if config.is_translated else config.family)
    if config.is_translated:
        return tensors | (peft.whole_tensors if (peft := peft_folder.of(config)) else {})
    (head,), (embedding,) = locate(HEAD, config).names, locate(EMBEDDING, config).names
    if config.tie_embeddings and head in tensors:
        tensors.setdefault(embedding, tensors.pop(head))
    if peft := peft_folder.of(config):
        tensors |= (
            {head: tensors[embedding]} if peft.unties_head and tensors.keys() & {head, embedding} == {embedding} else {}
        )
        tensors |= {name: x for name, x in peft.whole_tensors.items() if name != head or not config.tie_embeddings}
    return {name: tensor for name, tensor in tensors.items() if is_in_decoder(name, config.family)}


def _with_weights(
    model: Llama, tensors: Mapping[str, StoredTensor], dtype: np.dtype, old_vocab_size: int, seed: int
) -> None:
    """Swaps the random weights, which the compiler then never computes, for those in the files."""
    config = model.config
    variables = {"/".join(map(str, keys)): leaf for keys, leaf in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    locations = {path: locate(path, config) for path in variables if not path.endswith(f"/{ROUTING_BIAS}")}
    wanted: dict[str, tuple[int, ...]] = {}
    for path, location in locations.items():
        *first, last = variables[path].shape[len(location.stack) :]
        shape = (*first, last * len(location.paths))[:: -1 if location.is_transposed else 1]
        wanted |= dict.fromkeys(location.names, (old_vocab_size, config.width) if path in (EMBEDDING, HEAD) else shape)
    _check(wanted, tensors, config)
    for path, location in locations.items():
        sources: list[Any] = [tensors[name] for name in location.names]
        if path in (EMBEDDING, HEAD) and config.vocab_size > old_vocab_size:
            sources = [GrownTensor(sources[0], (config.vocab_size, config.width), seed)]
        shape = tuple(variables[path].shape)
        variables[path].set_raw_value(Streamed(shape, dtype, functools.partial(_read, path, location, sources)))


def _check(wanted: Mapping[str, tuple[int, ...]], tensors: Mapping[str, StoredTensor], config: ModelConfig) -> None:
    faults = {
        "lack": [name for name in wanted if name not in tensors],
        "have the unknown": [name for name in tensors if name not in wanted],
        "have": [
            f"{name} as {tensors[name].dtype} {tensors[name].shape}, not floats {shape}"
            for name, shape in wanted.items()
            if name in tensors and (tensors[name].shape != shape or not tensors[name].is_float)
        ],
    }
    if found := [f"{fault} {format_list(names)}" for fault, names in faults.items() if names]:
        raise ConfigError(
            f"the weights of {config.pretrained} do not fit its config.json: they {'; they '.join(found)}; "
            "fetch the model again"
        )


def _read(path: str, location: Location, sources: Sequence[StoredTensor | GrownTensor], region: Region) -> np.ndarray:
    shape = [stop - start for start, stop in region]
    if 0 in shape:  # a shard that is all padding
        return np.zeros(shape, np.float32)
    *first, (start, stop) = region[len(location.stack) :]
    offset = location.paths.index(path) * sources[0].shape[-1] // len(location.paths)
    index = slices((*first, (offset + start, offset + stop)))

    def one(source: StoredTensor | GrownTensor) -> np.ndarray:
        return source.read(index[::-1]).T if location.is_transposed else source.read(index)

    numbers = np.arange(len(sources)).reshape(location.stack)[slices(region[: len(location.stack)])]
    return np.stack([one(sources[int(n)]) for n in numbers.flat]).reshape(shape) if location.stack else one(sources[0])
