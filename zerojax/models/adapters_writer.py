"""Writes what LoRA has trained: as peft's folder for a model that transformers has, and otherwise by path."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from zerojax.checkpoint import adapters_file
from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError, format_list
from zerojax.files import hub
from zerojax.models import conventions, foreign
from zerojax.models.folder_writer import MODEL_FILES, OTHER_PARAMETERS, drafting, narrowed, save_file
from zerojax.models.folder_writer import tensors as folder_tensors
from zerojax.models.peft_folder import tied_names
from zerojax.models.tensor_names import PEFT_PREFIX, locate
from zerojax.params.additions import factor_paths
from zerojax.params.weights import Weights


def check_has_adapters(weights: Weights) -> None:
    if not weights.adapters:
        raise ConfigError(
            "the model has no adapters, which only an engine or a run with model.lora has; export it whole"
        )


def by_path(weights: Weights, dtype: str) -> dict[str, np.ndarray]:
    factors = {name for path in weights.adapters for name in factor_paths(path)}
    return {path: narrowed(weights.read(path), dtype, path) for path in sorted({*factors, *weights.trained})}


def write_by_path(arrays: dict[str, np.ndarray], weights: Weights, step: int, out: Path) -> None:
    with drafting(out) as draft:
        save_file(arrays, draft / adapters_file.FILE, adapters_file.metadata(weights, step))
        hub.move_files(draft, out, MODEL_FILES)


def for_peft(config: ModelConfig, weights: Weights, dtype: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The contents of peft's two files."""
    if odd := [x for x in weights.adapters if config.is_translated and not foreign.pretrained(config).fits_peft(x)]:
        raise ConfigError(f"peft has no place for the adapters of {format_list(odd, 2)}; export the model merged")
    rank, scale = next((adapter.rank, adapter.scale) for adapter in weights.adapters.values())
    lora, tensors, modules, fused = config.lora, dict[str, np.ndarray](), set[str](), dict[str, int]()
    for location in {locate(path, config).paths[0]: locate(path, config) for path in weights.adapters}.values():
        a, b = _factors(weights, location.paths, rank)
        for name, index in zip(location.names, np.ndindex(location.stack), strict=True):
            module = name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": a[index].T, f"{module}.lora_B.weight": b[index].T}
            # GPT-2 has a c_proj in its attention, and another in its MLP.
            short = module if config.is_translated else ".".join(module.split(".")[-1 - config.family.has_conv1d :])
            modules.add(short)
            fused |= {short: len(location.paths)} if len(location.paths) > 1 else {}
    whole = _trained_modules(config, weights)
    if both := sorted({name.rpartition(".")[0] for name in whole} & {name.rsplit(".", 2)[0] for name in tensors}):
        raise ConfigError(
            f"peft cannot hold both an adapter and trained weights of {format_list(both, 3)}; export the model merged"
        )
    power = 0.5 if lora and lora.rank_stabilised else 1
    is_local = config.pretrained and Path(config.pretrained).expanduser().is_dir()
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(Path(str(config.pretrained)).expanduser().resolve())
        if is_local
        else config.pretrained,
        "r": rank,
        "lora_alpha": _tidy(scale * rank**power),
        "use_rslora": power != 1,
        "lora_dropout": lora.dropout if lora else 0.0,
        "target_modules": sorted(modules),
        "rank_pattern": {module: count * rank for module, count in fused.items()},
        "alpha_pattern": {module: _tidy(scale * (count * rank) ** power) for module, count in fused.items()},
        "fan_in_fan_out": config.family.has_conv1d,
        "modules_to_save": sorted({name.rpartition(".")[0] for name in whole}) or None,
        "bias": "none",
        "inference_mode": True,
    }
    return settings, {name: narrowed(tensor, dtype, name) for name, tensor in (tensors | whole).items()}


def write_peft(settings: dict[str, Any], tensors: dict[str, np.ndarray], assets: Path, out: Path) -> None:
    """With the tokenizer that is among the `assets`."""
    if conventions.is_multimodal(hub.read_json(assets / "config.json")):
        inside = lambda name: name.replace("model.", "model.language_model.", name.startswith("model."))  # noqa: E731
        tensors = {inside(name): tensor for name, tensor in tensors.items()}
        settings = settings | {"modules_to_save": [*map(inside, settings["modules_to_save"] or ())] or None}
    with drafting(out) as draft:
        hub.copy_files(assets, [*hub.TOKENIZER, OTHER_PARAMETERS], draft)
        (draft / hub.ADAPTERS[0]).write_text(json.dumps(settings, indent=2) + "\n")
        save_file({PEFT_PREFIX + name: x for name, x in tensors.items()}, draft / hub.ADAPTERS[1], {"format": "pt"})
        hub.move_files(draft, out, MODEL_FILES)


def _factors(weights: Weights, paths: list[str], rank: int) -> tuple[np.ndarray, np.ndarray]:
    """A and B of the matrices that lie side by side in one tensor. Their ranks add up, and B is block-diagonal."""
    *stack, inputs, _ = weights.shapes[factor_paths(first := next(x for x in paths if x in weights.adapters))[0]]
    outputs = weights.shapes[factor_paths(first)[1]][-1]
    a = np.zeros((*stack, inputs, len(paths), rank), np.float32)
    b = np.zeros((*stack, len(paths), rank, len(paths), outputs), np.float32)
    for share, path in enumerate(paths):
        if path in weights.adapters:
            a[..., share, :], b[..., share, :, share, :] = map(weights.read, factor_paths(path))
    return a.reshape(*stack, inputs, -1), b.reshape(*stack, len(paths) * rank, -1)


def _trained_modules(config: ModelConfig, weights: Weights) -> dict[str, np.ndarray]:
    """All the tensors of each module that has a trained one. peft unties a tied head, so that gets a copy."""
    modules = {path.rpartition("/")[0] for x in weights.own if x in weights.trained for path in locate(x, config).paths}
    paths = [path for path in weights.own if path.rpartition("/")[0] in modules]
    found = dict(folder_tensors(config, paths, dataclasses.replace(weights, adapters={}), "float32"))
    tied = tied_names(config) if config.tie_embeddings or config.is_translated else {}
    return found | {head: found[embedding] for head, embedding in tied.items() if embedding in found}


def _tidy(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number
