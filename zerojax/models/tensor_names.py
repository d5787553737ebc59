"""Where each parameter of a built-in model lies among the tensors of a Hugging Face checkpoint."""

import itertools
import re
from typing import NamedTuple

from zerojax.config.families import Family
from zerojax.config.schema import ModelConfig
from zerojax.sharding.experts import ROUTED

EMBEDDING, HEAD = "embed/embedding", "lm_head/kernel"
PEFT_PREFIX = "base_model.model."

_MODULES = {
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "layers": "model.layers.{}",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "router": "gate",
    ROUTED: "experts.{}",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
    **dict.fromkeys(("kernel", "scale", "embedding"), "weight"),
}
_FUSED = ("query", "key", "value")
_STACKED_EXPERTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Location(NamedTuple):
    names: list[str]  # one tensor for each index of `stack`, in row-major order
    stack: tuple[int, ...]  # the parameter's first dims, of layers and of experts, which the tensors lack
    is_transposed: bool  # Flax stores a kernel as (in, out), and PyTorch's Linear as (out, in)
    paths: list[str]  # the parameters that lie side by side along the tensors' last dim, in equal shares


def locate(path: str, config: ModelConfig) -> Location:
    if config.is_translated:
        return Location([path.replace("/", ".")], (), False, [path])
    family, parts, is_stacked = config.family, path.split("/"), path.startswith("layers/")
    name = ".".join({**_MODULES, **family.module_names}.get(part, part) for part in parts)
    is_conv1d = family.has_conv1d and is_stacked
    is_fused = is_conv1d and parts[-2] in _FUSED
    stack: tuple[int, ...] = (config.layers,) if is_stacked else ()
    if ROUTED in parts:
        stack += (config.spelled_out().experts or 0,)
    return Location(
        names=[name.format(*index) for index in itertools.product(*map(range, stack))],
        stack=stack,
        is_transposed=parts[-1] == "kernel" and not is_conv1d,
        paths=["/".join([*parts[:-2], fused, parts[-1]]) for fused in _FUSED] if is_fused else [path],
    )


def expert_names(stacked: str, family: Family) -> list[str]:
    """The names, with `{}` for an expert's index, of the tensors in `stacked`, if that holds all a layer's experts."""
    layer, _, last = stacked.rpartition(".experts.")
    names = {**_MODULES, **family.module_names}
    return [f"{layer}.experts.{{}}.{names[part]}.weight" for part in _STACKED_EXPERTS.get(last, ()) if "{" not in layer]


def is_in_decoder(name: str, family: Family) -> bool:
    """Whether a tensor belongs to one of the decoder's modules, and not, say, to a vision tower or a value head."""
    names = {"lm_head": "lm_head", **_MODULES, **family.module_names}
    modules = (names[key] for key in ("embed", "position_embed", "layers", "norm", "lm_head") if key in names)
    return name.startswith(tuple(module.removesuffix(".{}") + "." for module in modules))


def usual_name(stored: str, family: Family) -> str:
    """The name that `locate` gives the tensor that a checkpoint calls `stored`."""
    for pattern, replacement in family.tensor_aliases.items():
        stored = re.sub(pattern, replacement, stored)
    return stored
