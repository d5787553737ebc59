"""Compares the translation of a family with PyTorch, on a tiny model with the same config, before it is used."""

import concurrent.futures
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
from zerojax.pytorch.shrinking import small_configs

_LENGTHS = (13, 7)  # of two documents
_TOLERANCE = 2e-3
_MOST_PARAMETERS = 5e7


class Verdict(NamedTuple):
    attention: str  # the implementation that gives PyTorch's result
    can_pack: bool


def check(settings: Any, module: torch.nn.Module) -> Verdict:
    """Raises if no translation agrees. It runs in a thread of its own, outside any trace or mesh of the caller's."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.random.fork_rng([]), quietly():
        return pool.submit(_check, settings, module).result()


def _check(settings: Any, module: torch.nn.Module) -> Verdict:
    tiny, theirs, tokens = _tiny_model(settings, module)
    weights = torch.randn(_logits(theirs, tokens).shape)
    expected = _with_lively_weights(theirs, tokens, weights)
    logits = expected["the logits"]
    # Each document starts a row of the same length, on which rotary frequencies may depend.
    first, second = _LENGTHS
    apart = torch.cat([logits[:, :first], _logits(theirs, tokens.roll(second, 1))[:, :second]], 1)
    other_end = _logits(theirs, torch.cat([tokens[:, :first], tokens[:, :second]], 1))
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


def _with_lively_weights(model: Any, tokens: torch.Tensor, weights: torch.Tensor) -> dict[str, torch.Tensor]:
    """Adds as much noise to the parameters as leaves the results insensitive to rounding, and returns those results."""
    first = [(x, x.detach().clone(), torch.randn_like(x)) for x in model.parameters()]

    def results(strength: float, rounding: float) -> dict[str, torch.Tensor]:
        for x, start, noise in first:
            lively = start + strength * noise * (x.shape[-1] ** -0.5 if x.ndim > 1 else 0.1)
            x.data, x.grad = lively * (1 + rounding * torch.randn_like(x)), None
        logits = _logits(model, tokens)
        (logits * weights).sum().backward()
        return {name: x.grad for name, x in model.named_parameters() if x.grad is not None} | {"the logits": logits}

    for strength in (1, 0.2, 0.04, 0.008):
        rounded, exact = results(strength, 1e-6), results(strength, 0)
        if not _differences({name: to_numpy(x) for name, x in rounded.items()}, exact):
            break
    return exact


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens, use_cache=False).logits


def _differences(ours: dict[str, Any], theirs: dict[str, torch.Tensor]) -> list[str]:
    """A gradient that is zero but for rounding, as that of the keys' bias is, is compared with the largest."""
    norms = {name: float(tensor.detach().norm()) for name, tensor in theirs.items()}
    errors = {name: np.linalg.norm(np.asarray(ours[name]) - to_numpy(theirs[name])) for name in theirs}
    return [x for x in reversed(errors) if not errors[x] <= _TOLERANCE * max(norms[x], 1e-3 * max(norms.values()))]


def _tiny_model(settings: Any, module: torch.nn.Module) -> tuple[Any, Any, torch.Tensor]:
    """The smallest copy of the config that PyTorch runs, its model, and some tokens."""
    torch.manual_seed(0)
    cause = "even a few of its layers are too large"
    for keys in small_configs(settings, module):
        try:
            tiny = type(settings).from_dict(keys)
            if sum(x.numel() for x in build(tiny, "eager").parameters()) > _MOST_PARAMETERS:
                continue
            model, text = build(tiny, "eager", "eager", has_weights=True).eval(), tiny.get_text_config()
            with torch.no_grad():
                _logits(model, tokens := torch.randint(3, text.vocab_size, (2, sum(_LENGTHS))))
            return tiny, model, tokens
        except Exception as error:  # the settings no longer fit each other
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    raise ConfigError(f"zerojax cannot check model_type '{settings.model_type}' on a small copy of its config: {cause}")
