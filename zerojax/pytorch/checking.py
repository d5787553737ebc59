"""Compares the translation of a family with PyTorch, on a tiny model with the same config, before it is used."""

import concurrent.futures
import copy
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.pytorch import replacements
from zerojax.pytorch.exporting import quietly
from zerojax.pytorch.language import LanguageSource, TransformersModel, build
from zerojax.pytorch.running import to_numpy

_LENGTHS = (13, 7)  # of two documents
_TOLERANCE = 2e-3
_MOST_PARAMETERS = 5e7
# The largest value that a setting keeps, by the end of its name.
_SHORTER = {"sliding_window": 5, "attention_chunk_size": 8, "vocab_size": 64, "vocab_size_per_layer_input": 64}
_NARROWER = {"intermediate_size": 24, "ffn_dim": 24, "n_inner": 24, "_per_layer_input": 64}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


class Verdict(NamedTuple):
    attention: str  # the implementation that gives PyTorch's result
    can_pack: bool


def check(settings: Any) -> Verdict:
    """Raises if no translation agrees. It runs in a thread of its own, outside any trace or mesh of the caller's."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.random.fork_rng([]), quietly():
        return pool.submit(_check, settings).result()


def _check(settings: Any) -> Verdict:
    tiny, theirs, tokens = _tiny_model(settings)
    weights = torch.randn(theirs(input_ids=tokens).logits.shape)
    logits = theirs(input_ids=tokens).logits
    (logits * weights).sum().backward()
    expected = {name: x.grad for name, x in theirs.named_parameters() if x.grad is not None} | {"the logits": logits}
    # Each document starts a row of the same length, on which rotary frequencies may depend.
    first, second = _LENGTHS
    apart = torch.cat([logits[:, :first], theirs(input_ids=tokens.roll(second, 1)).logits[:, :second]], 1)
    other_end = theirs(input_ids=torch.cat([tokens[:, :first], tokens[:, :second]], 1)).logits
    if _differences({"": to_numpy(other_end[:, :first])}, {"": logits[:, :first]}):
        raise ConfigError(
            f"with this config, model_type '{settings.model_type}' sees later tokens, so it cannot learn to predict "
            "them; use a causal model, or from_torch with a loss of your own"
        )
    values, faults = {name: to_numpy(tensor) for name, tensor in theirs.state_dict().items()}, []
    segments = np.repeat(np.int32([[0, 1]] * len(tokens)), _LENGTHS, 1)

    def results(model: TransformersModel) -> dict[str, jax.Array]:
        graph, params, *rest = nnx.split(model, nnx.Param, ...)
        logits, pull_back = jax.vjp(lambda params: nnx.merge(graph, params, *rest)(to_numpy(tokens)), params)
        grads = nnx.to_flat_state(pull_back(jnp.asarray(to_numpy(weights)))[0])
        return {".".join(map(str, keys)): grad[...] for keys, grad in grads} | {"the logits": logits}

    for attention in (replacements.NAME, "eager"):
        model = TransformersModel(LanguageSource(build(tiny, attention), can_pack=True), values, ModelConfig())
        try:
            with jax.default_matmul_precision("highest"):
                if wrong := _differences(jax.jit(results)(model), expected):
                    faults.append(f"it differs from PyTorch's in {wrong[0]}")
                    continue
                packed = jax.jit(lambda model: model.logits(to_numpy(tokens), segments))(model)
            return Verdict(attention, not _differences({"": packed}, {"": apart}))
        except ConfigError as error:
            faults.append(str(error))
    raise ConfigError(f"zerojax cannot train model_type '{settings.model_type}': {faults[-1]}")


def _differences(ours: dict[str, Any], theirs: dict[str, torch.Tensor]) -> list[str]:
    """A gradient that is zero but for rounding, as that of the keys' bias is, is compared with the largest."""
    norms = {name: float(tensor.detach().norm()) for name, tensor in theirs.items()}
    errors = {name: np.linalg.norm(np.asarray(ours[name]) - to_numpy(theirs[name])) for name in theirs}
    return [x for x in reversed(errors) if not errors[x] <= _TOLERANCE * max(norms[x], 1e-3 * max(norms.values()))]


def _tiny_model(settings: Any) -> tuple[Any, Any, torch.Tensor]:
    """The smallest copy of the config that PyTorch runs, its model with lively weights, and some tokens."""
    torch.manual_seed(0)
    cause = "even a few of its layers are too large"
    for is_narrow, is_shallow in ((True, True), (True, False), (False, True), (False, False)):
        try:
            tiny = _shrunk(settings, is_narrow, is_shallow)
            if sum(x.numel() for x in build(tiny, "eager").parameters()) > _MOST_PARAMETERS:
                continue
            model, text = build(tiny, "eager", "eager", has_weights=True).eval(), tiny.get_text_config()
            with torch.no_grad():
                for weight in model.parameters():
                    weight += torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
                model(input_ids=(tokens := torch.randint(3, text.vocab_size, (2, sum(_LENGTHS)))))
            return tiny, model, tokens
        except Exception as error:  # the settings no longer fit each other
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    raise ConfigError(f"zerojax cannot check model_type '{settings.model_type}' on a small copy of its config: {cause}")


def _shrunk(settings: Any, is_narrow: bool, is_shallow: bool) -> Any:
    def shrink(keys: dict[str, Any]) -> dict[str, Any]:
        keys = {
            name: shrink(value) if name.endswith("_config") and isinstance(value, dict) else value
            for name, value in keys.items()
        }
        limits = (_NARROWER if is_narrow else {}) | _SHORTER
        sizes = {name: value for name, value in keys.items() if type(value) is int}
        keys |= {
            name: min(value, most)
            for name, value in sizes.items()
            for end, most in limits.items()
            if name.endswith(end)
        }
        keys |= {name: None for name in sizes if name.endswith("pad_token_id") and sizes[name] >= 64}
        if is_narrow:
            keys |= _narrower(sizes)
        return keys | _shallower(keys) if is_shallow else keys

    return type(settings).from_dict(shrink(copy.deepcopy(settings.to_dict())))


def _narrower(sizes: dict[str, int]) -> dict[str, int]:
    """Fewer heads and experts. A head keeps its width, on which the rotary settings depend."""
    width, heads = (
        next((name for name in names if name in sizes), None)
        for names in (("hidden_size", "n_embd", "d_model"), ("num_attention_heads", "n_head"))
    )
    new = {
        name: 2 * sizes.get("num_experts_per_tok", 4) * sizes.get("n_group", 1) for name in _EXPERTS if name in sizes
    }
    if width and heads and sizes[heads] > 4:
        keys = sizes.get("num_key_value_heads", sizes[heads])
        new |= {name: 4 if keys == sizes[heads] else 2 for name in sizes if name.endswith("key_value_heads")}
        new |= {heads: 4, width: 32 if "head_dim" in sizes else 4 * (sizes[width] // sizes[heads])}
    new |= {name: 1 + ("value" in name) for name in sizes if name.startswith("linear_num_")}
    return {name: min(value, sizes[name]) for name, value in new.items()}


def _shallower(keys: dict[str, Any]) -> dict[str, Any]:
    """The first layers, as far as the first of each kind. Layers that share earlier ones' keys repeat each kind."""
    if not (depth := next((name for name in _DEPTHS if type(keys.get(name)) is int), None)):
        return {}
    by_layer = {
        name: x for name, x in keys.items() if isinstance(x, list) and len(x) == keys[depth] and "layer" in name
    }
    by_layer = {name: x for name, x in by_layer.items() if x != [*range(len(x))]}  # which lists layers
    kinds = [*zip(*by_layer.values(), strict=True)] or [()]
    chosen = [
        *range(min(keys[depth], max(2, 1 + keys.get("first_k_dense_replace", 0), 1 + max(map(kinds.index, kinds)))))
    ]
    shared = [kinds.index(kind) for kind in dict.fromkeys(kinds)] if keys.get("num_kv_shared_layers") else []
    new: dict[str, Any] = {name: [each[layer] for layer in chosen + shared] for name, each in by_layer.items()}
    if own := {int(layer): each for layer, each in (keys.get("per_layer_config") or {}).items()}:
        new["per_layer_config"] = {place: own[layer] for place, layer in enumerate(chosen + shared) if layer in own}
    return new | {depth: len(chosen + shared)} | ({"num_kv_shared_layers": len(shared)} if shared else {})
