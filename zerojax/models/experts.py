"""A mixture of experts, for the built-in models and for the user's own.

The devices that hold a layer's experts and the parts of their hidden features all-gather their tokens. Each runs its
own experts on the tokens that chose them, and a reduce-scatter adds up the results and returns them.
"""

import functools
import numbers
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config import load_config
from zerojax.config.schema import LoraConfig
from zerojax.config.schema.model import ExpertKernel
from zerojax.errors import ConfigError
from zerojax.kernels.dispatch import run_experts
from zerojax.kernels.grouped import choose_kernel, proven_product
from zerojax.models.layers import INITIALIZER
from zerojax.models.lora import LoraAdapter
from zerojax.models.routing import Routing, RowSums, route, with_load_as_gradient
from zerojax.sharding.axes import EXPERT, TENSOR, Dim, partition_spec
from zerojax.sharding.experts import ROUTED, expert_dims
from zerojax.sharding.hints import can_run_per_shard, constrain, per_shard, shard_count, shard_tokens
from zerojax.trees import Arrays, by_path

PROJECTIONS = frozenset({"gate", "up", "down"})


class _Projection(nnx.Module):
    def __init__(self, shape: tuple[int, ...], lora: LoraConfig | None, key: jax.Array) -> None:
        self.kernel = nnx.Param(INITIALIZER(key, shape, jnp.float32))
        adapter = lora and functools.partial(LoraAdapter, shape[-2], shape[-1], lora)
        if adapter and len(shape) > 2:
            self.lora = nnx.vmap(lambda key: adapter(key))(jax.random.split(jax.random.fold_in(key, 2), shape[0]))
        elif adapter:
            self.lora = adapter(jax.random.fold_in(key, 2))


class _Experts(nnx.Module):
    """The weights of one SwiGLU MLP, or of a `stack` of them."""

    def __init__(self, stack: tuple[int, ...], width: int, hidden: int, lora: LoraConfig | None, rngs: nnx.Rngs):
        for name, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            own = lora if lora and name in lora.targets else None
            setattr(self, name, _Projection((*stack, *shape), own, rngs.params()))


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
        lora: a rank or a `LoraConfig`, for adapters on each expert's projections. Rules must freeze the rest.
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
        self.router = _Projection((width, experts), None, rngs.params())
        self.routed_experts = _Experts((experts,), width, hidden, adapters, rngs)
        self.shared_experts = nnx.data(_Experts((), width, shared * hidden, adapters, rngs) if shared else None)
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
        weights = by_path(nnx.state(self.routed_experts))
        tokens = x.reshape(len(x), -1, x.shape[-1])
        weighting = jnp.ones(tokens.shape[:2]) if mask is None else mask.reshape(len(x), -1).astype(jnp.float32)
        bias = None if self.routing_bias is None else self.routing_bias[...]
        y, by_row = self._on_all_devices(tokens, weighting, router, jax.lax.stop_gradient(bias), weights)
        routing = Routing.of(by_row, has_length=x.ndim > 2)
        if bias is not None:
            y = with_load_as_gradient(y, bias.astype(jnp.float32), routing.load)
        if self.shared_experts is not None:
            shared = by_path(nnx.state(self.shared_experts))
            whole = constrain(shard_tokens(tokens), Dim.ROWS, Dim.LENGTH).astype(shared["up/kernel"].dtype)
            y += shard_tokens(_swiglu(jnp.dot, self.lora_scale, shared, whole))
        return y.reshape(x.shape).astype(x.dtype), routing

    def kept(self, x: jax.Array) -> jax.Array:
        """Zeros shaped like the `Routing.kept` of `x`, for a `Pipeline`'s `keeps`."""
        return jnp.zeros((len(x), 2, self.router.kernel.shape[-1]), jnp.float32)

    def _on_all_devices(
        self, x: jax.Array, mask: jax.Array, router: jax.Array, bias: Any, weights: Arrays
    ) -> tuple[jax.Array, RowSums]:
        """Rows, positions and hidden features that do not divide among the devices are padded with zeros."""
        (rows, length), dtype = mask.shape, weights["up/kernel"].dtype
        is_sharded = shard_count(Dim.ROWS) * shard_count(Dim.TOKENS) > 1
        group = tuple(axis for axis, dim in {EXPERT: Dim.EXPERTS, TENSOR: Dim.HIDDEN}.items() if shard_count(dim) > 1)
        kernel = choose_kernel(self.kernel, dtype, is_per_device=is_sharded or can_run_per_shard(x))
        on_a_device = functools.partial(
            _on_a_device, functools.partial(_routed, kernel, self.lora_scale), self.active, self.renormalize, group
        )
        if not is_sharded:
            y, by_shard = on_a_device(x, mask, router, bias, weights)
        else:
            dims = {path: expert_dims(f"{ROUTED}/{path}", 3) or () for path in weights}
            weights = {path: _padded(weight, *dims[path]) for path, weight in weights.items()}
            tokens, whole = partition_spec(Dim.ROWS, Dim.TOKENS), partition_spec()
            specs = tokens, tokens, whole, whole, {path: partition_spec(*own) for path, own in dims.items()}
            x, mask = (_padded(array, Dim.ROWS, Dim.TOKENS) for array in (x, mask))
            y, by_shard = per_shard(on_a_device, specs, tokens)(x, mask, router, bias, weights)
        return y[:rows, :length], jax.tree.map(lambda sums: sums[:rows].sum(1), by_shard)


def _read_lora(lora: Any) -> LoraConfig:
    config = lora if isinstance(lora, LoraConfig) else load_config({"model": {"lora": lora}}).model.lora
    if not config or PROJECTIONS.isdisjoint(config.targets):
        raise ConfigError(f"MixtureOfExperts' lora needs one of the targets gate, up and down; got {lora!r}")
    return config


def _padded(array: jax.Array, *dims: Dim | None) -> jax.Array:
    widths = [(0, -size % shard_count(dim)) for size, dim in zip(array.shape, (*dims, None), strict=False)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array


def _on_a_device(
    experts: Any,
    active: int,
    renormalize: bool,
    group: tuple[str, ...],
    x: jax.Array,
    mask: jax.Array,
    router: jax.Array,
    bias: jax.Array | None,
    weights: Arrays,
) -> tuple[jax.Array, RowSums]:
    """The outputs of this device's tokens, and their sums with a second dim of one shard."""
    choices, factors, by_row = route(x, router, bias, mask, active, renormalize)
    held, dtype = len(weights["up/kernel"]), weights["up/kernel"].dtype
    tokens = [array.reshape(-1, array.shape[-1]) for array in (x.astype(dtype), choices, factors)]
    inputs, choices, factors = jax.lax.all_gather(tokens, group, tiled=True) if group else tokens
    first = jax.lax.axis_index(EXPERT) * held if EXPERT in group else 0
    y = run_experts(experts, weights, inputs, choices - first, factors, held, router.shape[1] // held)
    y = jax.lax.psum_scatter(y, group, tiled=True) if group else y
    return y.reshape(x.shape), jax.tree.map(lambda sums: sums[:, None], by_row)


def _routed(
    kernel: str, lora_scale: float, weights: Arrays, x: jax.Array, factors: jax.Array, sizes: jax.Array
) -> jax.Array:
    return _swiglu(lambda rows, each: proven_product(kernel, rows, each, sizes), lora_scale, weights, x, factors)


def _swiglu(multiply: Any, lora_scale: float, weights: Arrays, x: jax.Array, factors: Any = 1.0) -> jax.Array:
    """The `factors` go before the last product, so that their gradient does not need its result."""

    def project(name: str, x: jax.Array) -> jax.Array:
        y = multiply(x, weights[f"{name}/kernel"])
        if f"{name}/lora/a/kernel" not in weights:
            return y
        return y + multiply(
            multiply(x, weights[f"{name}/lora/a/kernel"]) * lora_scale, weights[f"{name}/lora/b/kernel"]
        )

    return project("down", (jax.nn.silu(project("gate", x)) * project("up", x) * factors).astype(x.dtype))
