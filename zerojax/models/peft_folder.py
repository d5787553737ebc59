"""Reads a folder of LoRA adapters that peft has written, for a pretrained model."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from zerojax.config.schema import LoraConfig, ModelConfig
from zerojax.errors import ConfigError, format_list
from zerojax.files import hub
from zerojax.models import foreign
from zerojax.models.llama import parameter_shapes
from zerojax.models.tensor_names import EMBEDDING, HEAD, PEFT_PREFIX, locate, usual_name
from zerojax.models.weight_files import StoredTensor, tensors_in
from zerojax.params.additions import SEED, AdapterSeed, Seed
from zerojax.sharding.layers import reader_of
from zerojax.sharding.transfer import Region, Streamed, slices

# These are read, or say only which tensors the file has, or do nothing by themselves.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "base_model_name_or_path"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("fan_in_fan_out", "ensure_weight_tying", "inference_mode", "auto_mapping", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# Any other option must be off. The other initialisations change the base model's weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "revision": ("main",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def base_of(name: str) -> str | None:
    """The model that the adapters in `name` are for. None if it is no folder of adapters."""
    folder = hub.fetch(name, [*hub.CONFIGS, hub.ADAPTERS[0]])
    if not (file := folder / hub.ADAPTERS[0]).exists():
        return None
    base = name if (folder / "config.json").exists() else _read_settings(name).get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise ConfigError(f"{file} names no model; set its base_model_name_or_path")
    try:
        hub.read_config(base)
    except ConfigError as error:
        raise ConfigError(f"{file} has the base_model_name_or_path {base}, and {error}") from None
    return base


def of(config: ModelConfig) -> "PeftFolder | None":
    return PeftFolder(config.lora.pretrained, config) if config.lora and config.lora.pretrained else None


def tied_names(config: ModelConfig) -> dict[str, str]:
    """For the name of the head, which may be tied, that of the embedding."""
    if config.is_translated:
        return foreign.pretrained(config).tied
    return {locate(HEAD, config).names[0]: locate(EMBEDDING, config).names[0]}


def _read_settings(name: str) -> dict[str, Any]:
    file = hub.fetch(name, hub.ADAPTERS[:1]) / hub.ADAPTERS[0]
    given = {key: value for key, value in hub.read_json(file).items() if value or key == "lora_alpha"}
    if lacking := [f"{k} {v!r}" for k, v in given.items() if k not in _UNDERSTOOD and v not in _ALLOWED.get(k, ())]:
        raise ConfigError(
            f"{file}: zerojax does not implement {format_list(lacking)}; merge the adapters with peft's "
            "merge_and_unload, and give the folder of that model"
        )
    return {"r": 8, "lora_alpha": 8, "rank_pattern": {}, "alpha_pattern": {}} | given


@dataclasses.dataclass(frozen=True)
class PeftFolder:
    """The adapters `name`, for the model `config`. Those of a lower rank than the highest are padded with zeros."""

    name: str
    config: ModelConfig

    @property
    def whole_tensors(self) -> dict[str, StoredTensor]:
        """Those that take the place of the base model's, by their usual names."""
        return {name: tensor for name, tensor in self._tensors.items() if ".lora_" not in name}

    @property
    def unties_head(self) -> bool:
        """peft gives a module that it trains whole its own copy of a tied matrix."""
        pairs = (map(self._tensors.get, names) for names in tied_names(self.config).items())
        return any((one or other) and not (one and other and one.equals(other)) for one, other in pairs)

    def lora_keys(self) -> dict[str, Any]:
        """The keys of `model.lora` that it decides. Raises if the model has no place for one of its tensors."""
        names = {path: locate(path, self.config).names for path in parameter_shapes(self.config)}
        kernels = {path: each for path, each in names.items() if path.endswith(("/kernel", "/weight"))}
        known = {x for each in kernels.values() for name in each for x in _factor_names(name)}
        known |= {*tied_names(self.config), *(name for each in names.values() for name in each)}
        targets = [path for path, each in kernels.items() if any(_factor_names(x)[0] in self._tensors for x in each)]
        if (unknown := sorted(self._tensors.keys() - known)) or not targets:
            found = f"the model has no place for {format_list(unknown, 3)}" if unknown else "it has no adapter"
            raise ConfigError(f"{self.name} does not fit {self.config.pretrained}: {found}; merge it with peft")
        is_stabilised = bool(self._settings.get("use_rslora"))
        return {
            "rank": self._rank,
            "alpha": self._scale("") * self._rank ** (0.5 if is_stabilised else 1),
            "rank_stabilised": is_stabilised,
            "targets": tuple(targets),
            "dropout": self._settings.get("lora_dropout", 0.0),
            "also_train": tuple(path for path, each in names.items() if self.whole_tensors.keys() & set(each)),
        }

    def add_to(self, model: Any, lora: LoraConfig, *, merges: bool, needs_values: bool) -> Any:
        """Inside a builder: gives the model's streamed weights their adapters, merged or as seeds for the engine."""
        modules = {"/".join(map(str, keys)): node for keys, node in nnx.iter_graph(model)}
        for path in lora.targets or ():
            owner, _, leaf = path.rpartition("/")
            weight, factors = getattr(modules[owner], leaf).get_raw_value(), None
            is_turned = self.config.is_translated and foreign.pretrained(self.config).is_stored_by_outputs(path)
            if needs_values:
                a, b = self._factors(path, weight.shape[:: -1 if is_turned else 1])
                factors = Streamed(a.shape, a.dtype, reader_of(a)), Streamed(b.shape, b.dtype, reader_of(b))
            if merges:
                read = functools.partial(
                    _read_merged, weight, *((b.T, lora.scale * a.T) if is_turned else (lora.scale * a, b))
                )
                getattr(modules[owner], leaf).set_raw_value(dataclasses.replace(weight, read=read))
            else:
                bits = jax.random.key_data(jax.random.key(0))
                setattr(modules[owner], SEED, AdapterSeed(bits, **Seed(lora, factors, leaf)._asdict()))
        return model

    def _factors(self, path: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """A and B for the kernel at `path`. They are zero in a layer that has no adapter."""
        location, (*stack, inputs, outputs) = locate(path, self.config), shape
        a, b = (np.zeros((*stack, *sides), np.float32) for sides in ((inputs, self._rank), (self._rank, outputs)))
        for name, index in zip(location.names, np.ndindex(*stack), strict=True):
            first, second = map(self._tensors.get, _factor_names(name))
            if first is None and second is None:
                continue
            rank = self._by_pattern("rank_pattern", name.removesuffix(".weight"), "r")
            wanted = (rank, inputs), (outputs * len(location.paths), rank)
            if not (first and second and (first.shape, second.shape) == wanted):
                raise ConfigError(
                    f"{self.name} has {first and first.shape} and {second and second.shape} for {name}, where "
                    f"{self.config.pretrained} needs {' and '.join(map(str, wanted))}; use the adapters' own base model"
                )
            share = np.split(np.asarray(second.read(()), np.float32), len(location.paths))[location.paths.index(path)]
            a[index][:, :rank] = first.read(()).T
            b[index][:rank] = share.T * (self._scale(name.removesuffix(".weight")) / self._scale(""))
        return a, b

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        settings = _read_settings(self.name)
        patterns = [settings[key] for key in ("rank_pattern", "alpha_pattern")]
        if not all(isinstance(each, Mapping) for each in patterns) or not all(
            isinstance(number, kinds) and number > 0
            for key, each, kinds in zip(("r", "lora_alpha"), patterns, (int, int | float), strict=True)
            for number in (settings[key], *each.values())
        ):
            raise ConfigError(f"{self.name}/{hub.ADAPTERS[0]}: r, lora_alpha and their patterns should be positive")
        return settings

    @functools.cached_property
    def _tensors(self) -> dict[str, StoredTensor]:
        self._settings  # noqa: B018, so that an option which we lack is named before the tensors that it adds
        found = tensors_in(hub.fetch(self.name, hub.ADAPTERS) / hub.ADAPTERS[1])
        names = (re.sub(r"\.(base_layer|modules_to_save)\.", ".", x.key.removeprefix(PEFT_PREFIX)) for x in found)
        usual = names if self.config.is_translated else (usual_name(name, self.config.family) for name in names)
        return dict(zip(usual, found, strict=True))

    @property
    def _rank(self) -> int:
        return max(self._settings["r"], *self._settings["rank_pattern"].values(), 1)

    def _scale(self, module: str) -> float:
        rank, alpha = (
            self._by_pattern("rank_pattern", module, "r"),
            self._by_pattern("alpha_pattern", module, "lora_alpha"),
        )
        return alpha / rank ** (0.5 if self._settings.get("use_rslora") else 1)

    def _by_pattern(self, patterns: str, module: str, default: str) -> Any:
        """peft takes the keys for regular expressions. Only their plain form, the end of a name, is read here."""
        table = self._settings[patterns]
        if odd := [key for key in table if not re.fullmatch(r"\^?[\w.]+", key)]:
            raise ConfigError(f"{self.name}: zerojax does not implement the {patterns} {odd[0]!r}; list the modules")
        found = (value for key, value in table.items() if f".^{module}".endswith((f".{key}", f"^{key}")))
        return next(found, self._settings[default])


def _read_merged(weight: Streamed, left: np.ndarray, right: np.ndarray, region: Region) -> np.ndarray:
    *stack, rows, columns = slices(region)
    return weight.read(region).astype(np.float32) + left[*stack, rows, :] @ right[*stack, :, columns]


def _factor_names(weight: str) -> tuple[str, str]:
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"
