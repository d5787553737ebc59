"""Builds the Llama around a Hugging Face model's weights, which stream from their files into their shards."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike

from zerojax import hub
from zerojax.config import Config, ConfigSource, load_config
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError, format_list
from zerojax.models import conventions, lora
from zerojax.models.llama import Llama
from zerojax.params.construction import in_builder, sharded_model
from zerojax.sharding.transfer import Region, Streamed, slices

INDEX = "model.safetensors.index.json"
ONE_FILE = "model.safetensors"
_FLOATS = ("F64", "F32", "F16", "BF16")
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_COMPARED_ROWS = 4096


class _Tensor(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def load_pretrained(
    name_or_dir: str | os.PathLike[str],
    config: ConfigSource = None,
    *,
    dtype: DTypeLike = jnp.float32,
    devices: Sequence[jax.Device] | None = None,
) -> Llama:
    """A Llama, Mistral, Qwen2 or Qwen3 model from the hub or a folder. `model(tokens)` gives logits.

    Each process reads only its own devices' shards. Inside a builder for `initialize`, they go straight to the
    engine's shards. Otherwise the weights are spread over `devices`, by default all.

    Args:
        config: for `model.lora`, `model.remat`, `model.dropout` and `seed`.

    Raises:
        ConfigError: if a file is missing or damaged, or the model needs a feature that is not implemented.
    """
    name = os.fspath(name_or_dir)
    given = load_config(config, {"model": {"pretrained": name}})
    settings = resolve(given)
    if settings.optimizer != given.optimizer:
        warnings.warn("to train the adapters alone, pass initialize zerojax.models.resolve(config)", stacklevel=2)
    build = pretrained_builder(with_stored_head(settings.model), settings.seed, dtype)
    return build() if in_builder() else sharded_model(build, dtype, devices)


def pretrained_builder(config: ModelConfig, seed: int, dtype: DTypeLike = jnp.float32) -> Callable[[], Llama]:
    """The builder for `config.pretrained`, whose sizes `resolve` has filled in. `seed` is for LoRA's adapters."""
    assert config.pretrained
    tensors = _list_tensors(config.pretrained)
    return lambda: _with_weights(Llama(config, nnx.Rngs(seed)), tensors, np.dtype(dtype))


def resolve(config: ConfigSource) -> Config:
    """`config` with the sizes of its `model.pretrained`, and with the rule that freezes the base of a LoRA model.

    It reads or fetches the model's `config.json` and nothing else.
    """
    config = load_config(config)
    if name := config.model.pretrained:
        file = hub.fetch(name, hub.CONFIGS) / "config.json"
        decided, given = conventions.from_hugging_face(hub.read_json(file), file), config.model.model_dump()
        if ignored := [f"model.{k}" for k in decided if k in config.model.model_fields_set and given[k] != decided[k]]:
            warnings.warn(f"{name} decides the architecture, in place of {format_list(ignored, 12)}", stacklevel=2)
        config = config.model_copy(update={"model": ModelConfig.model_validate(given | decided)})
    if config.model.lora and (rule := lora.freeze_base(config.model.lora)) not in config.optimizer.rules:
        config = load_config(config, {"optimizer": {"rules": [*config.optimizer.rules, rule]}})
    return config


def with_stored_head(config: ModelConfig) -> ModelConfig:
    """Unties the head if the weights hold one that differs from the embedding, as a merged LoRA's may."""
    assert config.pretrained
    tensors = _list_tensors(config.pretrained) if config.tie_embeddings else {}
    if not {_HEAD, _EMBEDDING} <= tensors.keys() or _are_equal(tensors, _HEAD, _EMBEDDING):
        return config
    warnings.warn(
        f"{config.pretrained} sets tie_word_embeddings, but its {_HEAD} differs from its embedding, so the two are "
        "kept apart; to tie them, remove that tensor",
        stacklevel=2,
    )
    return config.model_copy(update={"tie_embeddings": False})


def _are_equal(tensors: Mapping[str, _Tensor], *names: str) -> bool:
    def rows(name: str, start: int) -> np.ndarray:
        with safetensors.safe_open(tensors[name].file, "numpy") as opened:
            return np.asarray(opened.get_slice(name)[start : min(start + _COMPARED_ROWS, shape[0])], np.float32)

    shape = tensors[names[0]].shape
    if not shape or any(tensors[name].shape != shape or tensors[name].dtype not in _FLOATS for name in names):
        return False
    starts = range(0, shape[0], _COMPARED_ROWS)
    return all(np.array_equal(rows(names[0], start), rows(name, start)) for name in names[1:] for start in starts)


def _list_tensors(name: str) -> dict[str, _Tensor]:
    folder = hub.fetch(name, [INDEX, ONE_FILE])
    files = [ONE_FILE]
    if not (folder / ONE_FILE).exists():
        if not (folder / INDEX).exists():
            raise ConfigError(
                f"{name} has no {ONE_FILE} or {INDEX}; zerojax does not open pickled weights, so load them with "
                "transformers and write them again with save_pretrained"
            )
        files = sorted(set(map(str, hub.read_json(folder / INDEX).get("weight_map", {}).values())))
        if outside := [file for file in files if Path(file).name != file]:
            raise ConfigError(f"{folder / INDEX} names {format_list(outside)}, outside its folder; fetch it again")
        folder = hub.fetch(name, files)
    tensors = {}
    for file in files:
        try:
            with safetensors.safe_open(folder / file, "numpy") as opened:
                for key in opened.keys():  # noqa: SIM118
                    view = opened.get_slice(key)
                    tensors[key] = _Tensor(folder / file, tuple(view.get_shape()), view.get_dtype())
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"{folder / file} is missing or damaged ({error}); fetch it again") from None
    return tensors


def _with_weights(model: Llama, tensors: Mapping[str, _Tensor], dtype: np.dtype) -> Llama:
    """Swaps the random weights, which the compiler then never computes, for those in the files."""
    wanted: dict[str, tuple[int, ...]] = {}
    for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if not lora.is_adapter(path := "/".join(map(str, keys))):
            names, shape = conventions.tensor_names(path, model.config.layers), tuple(variable.shape)
            each = shape[conventions.is_stacked(path) :]
            wanted |= dict.fromkeys(names, each[::-1] if conventions.is_transposed(path) else each)
            variable.set_raw_value(Streamed(shape, dtype, functools.partial(_read, path, names, tensors)))
    _check(wanted, tensors, model.config)
    return model


def _check(wanted: Mapping[str, tuple[int, ...]], tensors: Mapping[str, _Tensor], config: ModelConfig) -> None:
    spare = ("rotary_emb.inv_freq", *[_HEAD] * config.tie_embeddings)  # both follow from the rest
    faults = {
        "lack": [name for name in wanted if name not in tensors],
        "have the unknown": [name for name in tensors if name not in wanted and not name.endswith(spare)],
        "have": [
            f"{name} as {tensors[name].dtype} {tensors[name].shape}, not floats {shape}"
            for name, shape in wanted.items()
            if name in tensors and (tensors[name].shape != shape or tensors[name].dtype not in _FLOATS)
        ],
    }
    if found := [f"{fault} {format_list(names)}" for fault, names in faults.items() if names]:
        raise ConfigError(
            f"the weights of {config.pretrained} do not fit its config.json: they {'; they '.join(found)}; "
            "fetch the model again"
        )


def _read(path: str, names: list[str], tensors: Mapping[str, _Tensor], region: Region) -> np.ndarray:
    shape = [stop - start for start, stop in region]
    if 0 in shape:  # a shard that is all padding
        return np.zeros(shape, np.float32)
    stacked, transposed = conventions.is_stacked(path), conventions.is_transposed(path)
    index = slices(region[stacked:])

    def one(name: str) -> Any:
        with safetensors.safe_open(tensors[name].file, "numpy") as opened:  # closing it frees the mapped pages
            return opened.get_slice(name)[index[::-1]].T if transposed else opened.get_slice(name)[index]

    return np.stack([one(name) for name in names[slice(*region[0])]]) if stacked else one(names[0])
