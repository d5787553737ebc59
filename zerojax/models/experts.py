"""A mixture of experts, for the built-in models and for the user's own."""

import numbers
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config import load_config
from zerojax.config.schema import LoraConfig
from zerojax.config.schema.model import ExpertKernel
from zerojax.errors import ConfigError
from zerojax.kernels.experts import ExpertOptions, expert_layer, swiglu
from zerojax.models.layers import INITIALIZER
from zerojax.models.routing import Routing, with_load_as_gradient
from zerojax.params.additions import first_factor, seed_for
from zerojax.params.trees import by_path

PROJECTIONS = frozenset({"gate", "up", "down"})


class _Weight(nnx.Module):
    adapter_seed: Any
    lora: Any

    def __init__(self, kernel: jax.Array) -> None:
        self.kernel = nnx.Param(kernel)


class _Experts(nnx.Module):
    """The weights of one SwiGLU MLP, or of a `stack` of them."""

    def __init__(
        self, stack: tuple[int, ...], sizes: tuple[int, int], lora: Any, seeds: LoraConfig | None, rngs: nnx.Rngs
    ) -> None:
        for name, shape in {"gate": sizes, "up": sizes, "down": sizes[::-1]}.items():
            key = rngs.params()
            setattr(self, name, projection := _Weight(INITIALIZER(key, (*stack, *shape), jnp.float32)))
            if seeds:
                projection.adapter_seed = seed_for(key, seeds)
            if lora and name in (lora.targets or PROJECTIONS):
                a = first_factor(jax.random.fold_in(key, 2), (*stack, shape[0], lora.rank), len(stack))
                projection.lora = nnx.Dict(a=_Weight(a), b=_Weight(jnp.zeros((*stack, lora.rank, shape[1]))))


class MixtureOfExperts(nnx.Module):
    """Sends each token to the `active` likeliest of `experts` SwiGLU MLPs, and adds up their weighted results.

    No token is dropped. The router computes in float32, and the experts in their weights' dtype. For Linen, wrap it
    with `flax.nnx.bridge.to_linen`.

    >>> layer = MixtureOfExperts(8, 16, experts=4, active=2, rngs=nnx.Rngs(0))
    >>> y, routing = layer(jnp.ones((2, 5, 8)))
    >>> y.shape, int(routing.load.sum())
    ((2, 5, 8), 20)

    Args:
        width: of the inputs and outputs.
        hidden: the inner width of each expert.
        shared: how many more experts every token goes through.
        renormalize: whether the probabilities of a token's experts are scaled to add up to 1.
        routing_bias: whether experts are chosen by their probability plus a bias, which the engine moves once a step.
        lora: a rank or a `LoraConfig`, for adapters that are the layer's own parameters. Rules must freeze the rest.
        seeds: the `model.lora` of a built-in model, whose adapters are drawn with the same keys as its weights.
        kernel: as `model.expert_kernel`.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        experts: int,
        active: int,
        shared: int = 0,
        renormalize: bool = True,
        routing_bias: bool = False,
        lora: LoraConfig | int | None = None,
        seeds: LoraConfig | None = None,
        kernel: ExpertKernel = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"width": width, "hidden": hidden, "experts": experts, "active": active, "shared": shared}
        is_whole = all(isinstance(size, numbers.Integral) for size in sizes.values())
        if not (is_whole and 1 <= active <= experts and shared >= 0 and min(width, hidden) >= 1):
            raise ConfigError(
                "MixtureOfExperts needs integers, with 1 <= active <= experts, shared >= 0, and positive widths; got "
                + ", ".join(f"{name}={size!r}" for name, size in sizes.items())
            )
        if kernel not in get_args(ExpertKernel):
            raise ConfigError(f"MixtureOfExperts' kernel should be one of {get_args(ExpertKernel)}; got {kernel!r}")
        adapters = _read_lora(lora) if lora else None
        self.active, self.renormalize, self.kernel = active, renormalize, kernel
        self.lora_scale = adapters.scale if adapters else 0.0
        self.router = _Weight(INITIALIZER(rngs.params(), (width, experts), jnp.float32))
        self.routed_experts = _Experts((experts,), (width, hidden), adapters, seeds, rngs)
        self.shared_experts = nnx.data(
            _Experts((), (width, shared * hidden), adapters, seeds, rngs) if shared else None
        )
        self.routing_bias = nnx.data(nnx.Param(jnp.zeros(experts)) if routing_bias else None)

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> tuple[jax.Array, Routing]:
        """The output for `x` [rows, ..., width], and the sums for its losses and metrics.

        Args:
            mask: [rows, ...], each token's weight in those sums. It does not change the output.
        """
        router = self.router.kernel[...]
        if x.ndim < 2 or x.shape[-1] != len(router) or (mask is not None and mask.shape != x.shape[:-1]):
            raise ConfigError(
                f"this MixtureOfExperts takes x [rows, ..., {len(router)}] and a mask [rows, ...]; got {list(x.shape)}"
                + ("" if mask is None else f" and {list(mask.shape)}")
            )
        weights = by_path(nnx.state(self.routed_experts, nnx.Param))
        tokens = x.reshape(len(x), -1, x.shape[-1])
        weighting = jnp.ones(tokens.shape[:2]) if mask is None else mask.reshape(len(x), -1).astype(jnp.float32)
        bias = None if self.routing_bias is None else self.routing_bias[...]
        options = ExpertOptions(self.active, self.renormalize, self.kernel, self.lora_scale)
        y, by_row = expert_layer(options, tokens, weighting, router, jax.lax.stop_gradient(bias), weights)
        routing = Routing.of(by_row, has_length=x.ndim > 2)
        if bias is not None:
            y = with_load_as_gradient(y, bias.astype(jnp.float32), routing.load)
        if self.shared_experts is not None:
            shared = by_path(nnx.state(self.shared_experts, nnx.Param))
            inputs = tokens.astype(shared["up/kernel"].dtype)
            y += swiglu(lambda x, weight, _: jnp.dot(x, weight), self.lora_scale, shared, inputs)
        return y.reshape(x.shape).astype(x.dtype), routing

    def kept(self, x: jax.Array) -> jax.Array:
        """Zeros shaped like the `Routing.kept` of `x`, for a `Pipeline`'s `keeps`."""
        return jnp.zeros((len(x), 2, self.router.kernel.shape[-1]), jnp.float32)


def _read_lora(lora: Any) -> LoraConfig:
    config = lora if isinstance(lora, LoraConfig) else load_config({"model": {"lora": lora}}).model.lora
    if not config or PROJECTIONS.isdisjoint(config.targets or PROJECTIONS) or config.dropout:
        raise ConfigError(
            f"MixtureOfExperts' lora needs one of the targets gate, up and down, and no dropout; got {lora!r}"
        )
    return config
