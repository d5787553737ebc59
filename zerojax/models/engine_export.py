"""Exports the built-in model that a user's own engine or loop holds."""

import collections
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.data import Tokenizer
from zerojax.engine.engine import Engine
from zerojax.errors import ConfigError, format_list
from zerojax.files import hub
from zerojax.files.paths import local_folder
from zerojax.models import adapters_writer, folder_writer
from zerojax.models.assets import write_assets
from zerojax.models.conventions import is_multimodal
from zerojax.models.llama import Llama, is_language_model, parameter_shapes
from zerojax.models.pretrained import other_tensors
from zerojax.params.additions import factor_paths
from zerojax.params.trees import by_path
from zerojax.params.weights import Weights
from zerojax.runtime.hosts import Hosts
from zerojax.sharding.transfer import as_numpy

_DEFAULT_LENGTH = 2048


def save_pretrained(
    engine_or_model: Engine | nnx.Module,
    directory: str | os.PathLike[str],
    *,
    ema: bool = False,
    dtype: str = "float32",
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    part: str | None = None,
    overwrite: bool = False,
    adapters: bool = False,
) -> None:
    """Writes a built-in model as a folder that transformers loads, with LoRA's adapters merged.

    Unless `part` is given, trained parameters outside the `Llama` go to `zerojax/other_parameters.safetensors`.
    With several processes, all must call it, and process 0 writes.

    Args:
        engine_or_model: an engine or an NNX module that is, or holds, a `Llama`.
        ema: writes an engine's moving average of the weights.
        tokenizer: is saved beside the weights. By default it is that of the pretrained model, if there is one.
        part: the path of the `Llama`. By default it is the only one, or else the only one that the engine trains.
        overwrite: allows a folder that is not empty. The files of a model in it are replaced.
        adapters: writes only what an engine has trained with LoRA, as peft's folder. For a model that transformers
            does not have, it writes a file of arrays by path, which `Engine.load` takes.
    """
    folder_writer.check_dtype(dtype)
    out, hosts = local_folder(directory, "the export's folder"), Hosts.of()
    model, weights = _open(engine_or_model, ema)
    llamas = _llamas(model)
    if adapters:
        adapters_writer.check_has_adapters(weights)
        assert isinstance(engine_or_model, Engine)  # nothing else has adapters
        if all(folder_writer.unknown_to_transformers(llama.config) for llama in llamas.values()):
            arrays, step = adapters_writer.by_path(weights, dtype), int(engine_or_model.state.step)
            hosts.from_leader("check the export's folder", lambda: _claim(out, overwrite))
            hosts.from_leader("export", lambda: adapters_writer.write_by_path(arrays, weights, step, out))
            return
    prefix, llama = _choose_llama(llamas, weights.trained, part)
    config, own = llama.config, weights.under(prefix)
    if unknown := folder_writer.unknown_to_transformers(config):
        raise ConfigError(f"transformers has no place for {unknown}; save this model with engine.save")
    paths = list(parameter_shapes(config))
    inside = {prefix + name for path in paths for name in (path, *factor_paths(path))}
    others = [] if part is not None else sorted(set(weights.trained) - inside)
    other_parameters = {path: np.array(weights.read(path), order="C") for path in others}

    def prepare(assets: Path) -> None:
        _claim(out, overwrite)
        write_model_assets(assets, config, tokenizer)
        if other_parameters:
            (file := assets / folder_writer.OTHER_PARAMETERS).parent.mkdir()
            folder_writer.save_file(other_parameters, file)

    def write(assets: Path) -> None:
        if adapters:
            contents = adapters_writer.for_peft(config, own, dtype)
            return adapters_writer.write_peft(*contents, assets, out) if hosts.is_leader else None
        named = folder_writer.tensors(config, paths, own, dtype)
        try:
            return folder_writer.write_folder(named, assets, out, dtype) if hosts.is_leader else None
        finally:  # every process takes part in each read, even if process 0's disk has failed
            collections.deque(named, maxlen=0)

    with tempfile.TemporaryDirectory() as assets:
        hosts.from_leader("check the export's folder", lambda: prepare(Path(assets)))
        hosts.all_succeed("export", lambda: write(Path(assets)))


def write_model_assets(folder: Path, config: ModelConfig, tokenizer: Any = None) -> None:
    """Those of a model that no trainer has trained."""
    named = tokenizer if tokenizer is None or isinstance(tokenizer, Tokenizer) else Tokenizer(tokenizer)
    if config.pretrained:
        write_assets(folder, config, None, tokenizer=named, other_tensors=_other_tensors(config))
    else:
        write_assets(folder, config, _DEFAULT_LENGTH, tokenizer=named)


def _claim(out: Path, overwrite: bool) -> None:
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not overwrite)):
        raise ConfigError(f"{out} is a file or is not empty; name a new folder, or pass overwrite=True")
    (out / "zerojax.json").unlink(missing_ok=True)  # the run that exported here may not replace this model


def _other_tensors(config: ModelConfig) -> bytes | None:
    """A text model can be saved even after its source's weights were deleted."""
    assert config.pretrained
    try:
        return other_tensors(config)
    except ConfigError:
        if config.is_translated or is_multimodal(hub.read_config(config.pretrained)):
            raise
        return None


def _open(source: Any, ema: bool) -> tuple[Any, Weights]:
    if isinstance(source, Engine):
        return source.abstract_model, (source.ema_params if ema else source.params).weights
    if ema:
        raise ConfigError("ema=True needs an engine, which keeps the average; pass the engine and not its model")
    arrays = by_path(nnx.state(source, nnx.Param)) if isinstance(source, nnx.Module) else {}
    shapes = {path: array.shape for path, array in arrays.items()}
    return source, Weights(shapes, lambda path: as_numpy(arrays[path]).astype(np.float32, copy=False), arrays.keys())


def _llamas(model: Any) -> dict[str, Llama]:
    """By the prefix of their parameters' paths."""
    modules = nnx.iter_graph(model) if isinstance(model, nnx.Module) else ()
    return {"".join(f"{key}/" for key in keys): module for keys, module in modules if is_language_model(module)}


def _choose_llama(found: dict[str, Llama], trained: Collection[str], part: str | None) -> tuple[str, Llama]:
    """The prefix of its parameters' paths, and the module."""
    if not found:
        raise ConfigError(
            "save_pretrained needs a zerojax.models.Llama, or what load_pretrained gives; save any other model with "
            "engine.save, or take a PyTorch module's weights from engine.model.state_dict()"
        )
    if part is not None:
        chosen = [prefix for prefix in found if prefix.strip("/") == part.strip("/")]
    else:
        chosen = [prefix for prefix in found if len(found) == 1 or any(path.startswith(prefix) for path in trained)]
    if len(chosen) != 1:
        raise ConfigError(f"say which Llama to save with part=, one of {format_list(repr(x[:-1]) for x in found)}")
    return chosen[0], found[chosen[0]]
