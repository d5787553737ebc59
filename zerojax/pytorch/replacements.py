"""The parts of transformers' models that run as zerojax's own code: attention, experts and two recurrent layers."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.attention_xla import attend_with_dropout
from zerojax.kernels.delta_rule import gated_delta_rule
from zerojax.kernels.experts import chosen_experts
from zerojax.kernels.selective_scan import selective_scan
from zerojax.pytorch.exporting import export, in_jax
from zerojax.pytorch.running import run, torch_dtype
from zerojax.runtime.compat import replacing

NAME = "zerojax"


class Batch(NamedTuple):
    """What the replacements need to know of the call that is being exported."""

    rows: int
    segments: torch.Tensor | None


batch: contextvars.ContextVar[Batch] = contextvars.ContextVar("batch")


def _attention(
    module: torch.nn.Module,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Causal attention for [rows, heads, length, width]. `s_aux` gives each head a sink, which takes some weight."""
    tensors = {name for name, value in others.items() if isinstance(value, torch.Tensor)}
    if attention_mask is not None or tensors - {"position_ids", "cache_position"}:
        raise NotImplementedError("this attention has a mask or a bias of its own")
    width, scale = max(keys.shape[3], values.shape[3]), scaling or keys.shape[3] ** -0.5
    like = torch.empty(len(queries), queries.shape[2], queries.shape[1], values.shape[3], dtype=queries.dtype)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: Any, sinks: Any, bits: Any) -> jax.Array:
        q, k, v = (jnp.pad(x.swapaxes(1, 2), [(0, 0)] * 3 + [(0, width - x.shape[3])]) for x in (q, k, v))
        q = q if abs(scale * width**0.5 - 1) < 1e-9 else q * (scale * width**0.5)
        mask = AttentionMask(0, None if ids is None else (ids, ids), sliding_window, soft_cap=softcap)
        key = None if bits is None else jax.random.key(bits)
        if sinks is not None or (softcap and dropout):
            mixed = _spelled_out(q, k, v, mask, sinks, dropout, key)
        else:
            mixed = causal_attention(q, k, v, mask) if key is None else attend_with_dropout(q, k, v, mask, dropout, key)
        return mixed[..., : like.shape[3]]

    bits = torch.randint(2**31 - 1, ()) if dropout else None
    return in_jax(attend, like, queries, keys, values, batch.get().segments, s_aux, bits), None


def _spelled_out(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, sinks: Any, rate: float, key: Any
) -> Any:
    """No kernel has this. The pass that fuses attention runs it in tiles."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * q.shape[3] ** -0.5
    scores = mask.soft_cap * jnp.tanh(scores / mask.soft_cap) if mask.soft_cap else scores
    scores = jnp.where(mask.mask(q.shape[1], k.shape[1])[:, None], scores, -jnp.inf)
    sinks = -jnp.inf if sinks is None else sinks.astype(jnp.float32)[:, None, None]
    largest = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sinks))
    weights = jnp.exp(scores - largest)
    weights /= weights.sum(-1, keepdims=True) + jnp.exp(sinks - largest)
    weights = weights if key is None else weights * jax.random.bernoulli(key, 1 - rate, weights.shape) / (1 - rate)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


class _Activation(torch.nn.Module):
    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.function = experts._apply_gate if experts.has_gate else experts.act_fn

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def _experts(module: Any, x: torch.Tensor, choices: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    if getattr(module, "has_post_expert_norm", False):
        raise NotImplementedError("experts with a norm after each are not implemented")
    up, rows = "gate_up_proj" if module.has_gate else "up_proj", batch.get().rows
    names = [up, "down_proj", *([f"{up}_bias", "down_proj_bias"] if module.has_bias else [])]

    def experts(multiply: Any, weights: dict[str, jax.Array], x: jax.Array, sizes: jax.Array) -> jax.Array:
        def project(name: str, x: jax.Array) -> jax.Array:
            y = multiply(x, weights[name] if module.is_transposed else weights[name].mT)
            of_rows = (sizes.cumsum()[:-1] <= jnp.arange(len(x))[:, None]).sum(1)
            return y + weights[f"{name}_bias"][of_rows] if module.has_bias else y

        hidden = project(up, x)
        activation = _exported_activation(module, hidden.shape, torch_dtype(hidden.dtype))
        return project("down_proj", run(activation, [hidden], None)[0])

    def mix(*arrays: jax.Array) -> jax.Array:
        x, choices, factors = (each.reshape(rows, -1, each.shape[-1]) for each in arrays[:3])
        weights = dict(zip(names, arrays[3:], strict=True))
        y = chosen_experts(experts, weights, x.astype(weights[up].dtype), choices, factors.astype(jnp.float32))
        return y.reshape(arrays[0].shape)

    return in_jax(mix, x, x, choices, factors, *(getattr(module, name) for name in names))


_activations: dict[Any, Any] = {}


def _exported_activation(experts: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """The layers of one model have one activation."""
    if (key := (type(experts), experts.config.to_json_string(), shape, dtype)) not in _activations:
        _activations[key] = export(_Activation(experts), {}, [(shape, dtype)], lambda x: ((x,), {}))
    return _activations[key]


def _delta_rule(
    *tensors: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, **options: Any
) -> tuple[torch.Tensor, None]:
    def apply(*arrays: jax.Array) -> jax.Array:
        q, k, v, log_decays, rates = (x.astype(jnp.float32) for x in arrays)
        q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
        if options.get("use_qk_l2norm_in_kernel"):
            q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        return gated_delta_rule(q * q.shape[3] ** -0.5, k, v, log_decays, rates)

    return in_jax(apply, tensors[2], *tensors, g, beta), None


def _selective_scan(*tensors: torch.Tensor, **options: Any) -> Any:
    def apply(*arrays: Any) -> jax.Array:
        x, steps, rates, writes, reads, skips, gates, bias = jax.tree.map(jnp.float32, arrays)
        steps = steps.mT if bias is None else steps.mT + bias
        steps = jax.nn.softplus(steps) if options.get("delta_softplus") else steps
        y = selective_scan(x.mT, steps, rates, writes.mT, reads.mT).mT
        y = y if skips is None else y + skips[:, None] * x
        return y if gates is None else y * jax.nn.silu(gates)

    result = in_jax(apply, tensors[0], *tensors, *map(options.get, ("D", "z", "delta_bias")))
    return (result, None) if options.get("return_last_state") else result


# transformers' own would be exported with all their loops unrolled.
_RECURRENCES = {"torch_chunk_gated_delta_rule": _delta_rule, "mamba_selective_scan": _selective_scan}


class _NoBackward:
    """The context of an `autograd.Function` whose backward will not run."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


@contextlib.contextmanager
def in_place(model: Any, length: int) -> Iterator[None]:
    """While `model` is exported for rows of this `length`."""
    with contextlib.ExitStack() as stack:
        # Such a function gets the derivative of its forward, which the check compares with its own.
        stack.callback(setattr, torch.autograd.Function, "apply", vars(torch.autograd.Function)["apply"])
        torch.autograd.Function.apply = classmethod(lambda function, *given: function.forward(_NoBackward(), *given))
        code = vars(sys.modules[type(model).__module__])
        stack.enter_context(replacing(code, **{name: own for name, own in _RECURRENCES.items() if name in code}))
        for module in (x for x in model.modules() if getattr(x, "rope_type", None) in ("dynamic", "longrope")):
            # It would choose its frequencies by the positions' values. One call chooses them for this length.
            module(torch.zeros(1), torch.tensor([[length - 1]]))
            stack.enter_context(replacing(vars(module), rope_type="default"))
        yield


transformers.AttentionInterface.register(NAME, _attention)
ExpertsInterface.register(NAME, _experts)
