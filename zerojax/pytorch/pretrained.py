"""A pretrained model of any family that the installed transformers has."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import transformers

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.files import hub
from zerojax.pytorch import checking
from zerojax.pytorch.language import LanguageSource, TransformersModel, build
from zerojax.pytorch.loading import Read, find_tensors
from zerojax.pytorch.running import jax_dtype
from zerojax.sharding.transfer import Streamed


def open_pretrained(name: str) -> "Pretrained":
    folder = hub.fetch(name, hub.CONFIGS)
    return _open(json.dumps(hub.read_json(folder / "config.json")), name)


@functools.lru_cache(maxsize=16)
def _open(text: str, name: str) -> "Pretrained":
    """The config is made from the file's values alone, so nothing can lead transformers to code in the folder."""
    given = transformers.PreTrainedConfig._decode_special_floats(json.loads(text))
    kind = (
        transformers.CONFIG_MAPPING[key]
        if (key := str(given.get("model_type"))) in transformers.CONFIG_MAPPING
        else None
    )
    if kind is None or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(
            f"transformers {transformers.__version__} has no such causal language model; code in a model's folder is "
            "never run, so use another model"
        )
    if given.get("quantization_config"):
        raise ConfigError("zerojax does not read its quantised weights; use a copy of the model in 16 bits")
    try:
        ignored = ("auto_map", "attn_implementation", "experts_implementation")
        return Pretrained(name, kind.from_dict({k: x for k, x in given.items() if k.lstrip("_") not in ignored}))
    except Exception as error:  # transformers raises several kinds
        raise ConfigError(f"transformers cannot build it: {' '.join(str(error).split())[:300]}") from None


class Pretrained:
    """Only `source` and what uses it check the translation, which takes some seconds."""

    def __init__(self, name: str, settings: Any) -> None:
        self.name, self._settings = name, settings
        self._plain = LanguageSource(build(settings, "eager"), can_pack=False)

    @functools.cached_property
    def source(self) -> LanguageSource:
        attention, can_pack = checking.check(self._settings, self._plain.module)
        return LanguageSource(build(self._settings, attention), can_pack=can_pack)

    @property
    def keys(self) -> dict[str, Any]:
        """Those of `model` that it decides. Without rotary positions, it may have a table of them."""
        text, module = self._settings.get_text_config(), self._plain.module
        has_table = not getattr(text, "rope_parameters", None) and "max_position_embeddings" in {
            *vars(text),
            *text.attribute_map,
        }
        positions = text.max_position_embeddings if has_table and (text.max_position_embeddings or 0) > 0 else None
        vocabulary = len(module.get_input_embeddings().weight)
        return {"architecture": "transformers", "vocab_size": vocabulary, "max_positions": positions}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the parameters, by path."""
        return {name.replace(".", "/"): tuple(x.shape) for name, x in self._plain.module.named_parameters()}

    @property
    def tied(self) -> dict[str, str]:
        """For each further name of a tensor, its first."""
        return {name: first for name, first in self._plain.names.items() if name != first}

    def is_stored_by_outputs(self, path: str) -> bool:
        """Whether a linear layer's matrix is (out, in), as all but GPT-2's are."""
        return self._plain.metadata(path.replace("/", "."))["form"][0] == (1,)

    def fits_peft(self, path: str) -> bool:
        return self._plain.fits_peft(path.replace("/", "."))

    def config_json(self) -> dict[str, Any]:
        """As transformers saves the causal language model, which may be a part of a multimodal one."""
        module = self._plain.module
        return json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}

    @property
    def buffer_names(self) -> list[str]:
        return [name for name in self._plain.tensors if name.replace(".", "/") not in self.shapes]

    def readers(self, stored: Mapping[str, Any]) -> dict[str, Read]:
        return find_tensors(self._plain, stored, self.name)

    def buffers(self, readers: Mapping[str, Read]) -> dict[str, np.ndarray]:
        tensors = {name: self._plain.tensors[name] for name in self.buffer_names}
        return {
            name: np.array(readers[name](tuple((0, n) for n in x.shape)), jax_dtype(x.dtype))
            for name, x in tensors.items()
        }

    def model(self, config: ModelConfig, readers: Mapping[str, Read] | None, dtype: Any) -> TransformersModel:
        """Inside a builder. Without `readers`, its values are zeros."""
        tensors = self.source.tensors
        if readers is None:
            zeros = {name: jnp.zeros(tuple(x.shape), jax_dtype(x.dtype)) for name, x in tensors.items()}
            return TransformersModel(self.source, zeros, config)
        streamed = {name: Streamed(tuple(x.shape), np.dtype(dtype), readers[name]) for name, x in tensors.items()}
        return TransformersModel(self.source, streamed | self.buffers(readers), config)
