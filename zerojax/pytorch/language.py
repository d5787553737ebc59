"""Any causal language model of transformers, built without its weights."""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch
import transformers

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.kernels.positions import positions_in_documents
from zerojax.params.spec import Matrix
from zerojax.pytorch import replacements
from zerojax.pytorch.exporting import Exported, export
from zerojax.pytorch.module import Source, TorchModel


class _NoHugeTensors(torch.overrides.TorchFunctionMode):
    """A weight is allocated before it is registered, and a layer's experts may be more than the host has."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.randn):
            shape_only = func(*args, **(kwargs or {}) | {"device": "meta"})
            if shape_only.numel() > 2**26:
                return shape_only
        return func(*args, **(kwargs or {}))


def build(settings: Any, attention: str, experts: str = replacements.NAME, *, has_weights: bool = False) -> Any:
    """The module for a config of transformers'. Its buffers always have their values."""

    def without_values(_: Any, name: str, parameter: torch.nn.Parameter | None) -> torch.nn.Parameter | None:
        is_kept = has_weights or parameter is None or parameter.is_meta
        return None if is_kept else torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)  # type: ignore[union-attr]

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(without_values)
    try:
        options = {"dtype": torch.float32, "trust_remote_code": False, "attn_implementation": "eager"}
        with _NoHugeTensors():
            module = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(settings), **options)
    finally:
        hook.remove()
    for config in (each.config for each in module.modules() if hasattr(each, "config")):
        config._attn_implementation_internal, config._experts_implementation_internal = attention, experts
    return module


class LanguageSource(Source):
    """Only the buffers that transformers saves are the model's state.

    Attributes:
        can_pack: whether the documents in a row can be kept from seeing each other.
    """

    def __init__(self, module: Any, *, can_pack: bool) -> None:
        saved = module.state_dict()
        super().__init__(module, {name: x for name, x in module.named_buffers(remove_duplicate=False) if name in saved})
        self.can_pack = can_pack
        parts = module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()
        others = ("vision", "visual", "audio", "multi_modal")
        used = {id(weight) for part in parts if part is not None for weight in part.parameters()}
        self._unused = {
            name for name, x in self.tensors.items() if id(x) not in used and any(y in name for y in others)
        }

    def _export(self, tensors: dict[str, Any], inputs: tuple[Any, ...], arguments: Any) -> Exported:
        with replacements.in_place(self.module, inputs[0][0][1]):
            return export(self.module, tensors, inputs, arguments)

    def fits_peft(self, name: str) -> bool:
        """peft wraps linear layers. Mamba's mixer reads the weights of two of them without calling them."""
        *path, layer, _ = ["", *name.split(".")]
        mixer = self.module.get_submodule(".".join(path[1:]))
        is_bypassed = layer in ("out_proj", "dt_proj") and hasattr(mixer, "A_log") and hasattr(mixer, "D")
        return self.tensors[name].ndim == 2 and not is_bypassed

    def metadata(self, name: str) -> dict[str, Any]:
        """A matrix outside any linear layer is a router. Image and sound towers are frozen: text skips them."""
        owner, found = self.module.get_submodule(name.rpartition(".")[0]), super().metadata(name)
        found |= {
            "is_frozen": found["is_frozen"] or name in self._unused,
            "is_of_experts": hasattr(owner, "_apply_gate"),
            "is_usual_target": self.fits_peft(name),
        }
        if found["is_of_experts"] and self.tensors[name].ndim == 3:
            return found | {"form": Matrix((1,), (2,)) if owner.is_transposed else Matrix((2,), (1,))}
        return found | ({"form": "no matrix"} if found["form"] == "unknown" or name in self._unused else {})


def _arguments(tokens: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor | None = None) -> Any:
    replacements.batch.set(replacements.Batch(len(tokens), segments))
    return (), {"input_ids": tokens, "position_ids": positions, "use_cache": False}


class TransformersModel(TorchModel):
    """`model(tokens)` gives logits. It computes in its weights' dtype."""

    def __init__(self, source: LanguageSource, values: Mapping[str, Any], config: ModelConfig) -> None:
        super().__init__(source, values, seed=0)
        self.config, self.deterministic = config, False
        del self.torch_rngs

    def __call__(self, tokens: Any) -> jax.Array:  # type: ignore[override]
        """Logits [rows, length, vocab] for `tokens` [rows, length], without dropout."""
        return self.logits(tokens)

    def logits(self, tokens: jax.Array, segments: jax.Array | None = None, key: jax.Array | None = None) -> jax.Array:
        """A position attends only to those with its own id among the `segments`. Dropout needs a `key`."""
        tokens, source = jnp.asarray(tokens), self.torch_source
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ConfigError(f"tokens should be integers [rows, length]; got {tokens.dtype}{list(tokens.shape)}")
        if segments is None:
            inputs = [tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)]
        elif source.can_pack:  # type: ignore[attr-defined]
            inputs = [tokens, positions_in_documents(segments), segments]
        else:
            raise ConfigError(
                f"{type(source.module).__name__} cannot keep the documents of a row apart; give each a row of its "
                "own, and leave segments out of the batch"
            )
        is_training = key is not None and not self.deterministic
        return self.run(_arguments, inputs, training=is_training, key=key).logits.astype(jnp.float32)
