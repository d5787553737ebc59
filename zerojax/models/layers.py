"""The layers that all the built-in families are made of."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.attention_xla import attend_with_dropout
from zerojax.models.rotary import rotate
from zerojax.params.additions import seed_for
from zerojax.pipeline.parts import Unit

KeysAndValues = tuple[jax.Array, jax.Array]

INITIALIZER = nnx.initializers.normal(0.02)

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


class Projection(nnx.Linear):
    def __init__(self, fan_in: int, fan_out: int, config: ModelConfig, rngs: nnx.Rngs, *, bias: bool = False) -> None:
        key = rngs.params()
        super().__init__(fan_in, fan_out, use_bias=bias, kernel_init=INITIALIZER, rngs=nnx.Rngs(key))
        if config.lora:
            self.adapter_seed = seed_for(key, config.lora)

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        y = jnp.dot(x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    """With an offset, it multiplies by one plus its scale, in float32, where a small scale is not rounded away."""

    def __init__(self, width: int, eps: float, *, has_offset: bool) -> None:
        self.eps, self.has_offset = eps, has_offset
        self.scale = nnx.Param(jnp.zeros(width) if has_offset else jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normalised = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        if self.has_offset:
            return (normalised * (1 + self.scale[...].astype(jnp.float32))).astype(x.dtype)
        return normalised.astype(x.dtype) * self.scale[...]


def make_norm(width: int, config: ModelConfig) -> Callable[[jax.Array], jax.Array]:
    """The kind of norm that the config's family uses."""
    if config.family.norm == "layer":
        # The fast variance cancels badly on features with a large mean. The initial values need no random key.
        return nnx.LayerNorm(width, epsilon=config.norm_eps, use_fast_variance=False, rngs=nnx.Rngs(0))
    return RMSNorm(width, config.norm_eps, has_offset=config.family.norm == "offset_rms")


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config = config.spelled_out()
        assert config.head_width and config.kv_heads
        self.head_width = config.head_width
        query_width, key_width = config.heads * self.head_width, config.kv_heads * self.head_width
        out_bias = config.attention_bias or config.family.has_biases
        bias = out_bias or config.family.has_qkv_bias
        self.query = Projection(config.width, query_width, config, rngs, bias=bias)
        self.key = Projection(config.width, key_width, config, rngs, bias=bias)
        self.value = Projection(config.width, key_width, config, rngs, bias=bias)
        self.out = Projection(query_width, config.width, config, rngs, bias=out_bias)
        self.dropout = nnx.Dropout(config.attention_dropout)
        if config.family.has_qk_norm:
            self.query_norm, self.key_norm = make_norm(self.head_width, config), make_norm(self.head_width, config)

    def __call__(self, x: jax.Array, unit: Unit) -> tuple[jax.Array, KeysAndValues]:
        projections = self.query, self.key, self.value
        queries, keys, values = (project(x).reshape(*x.shape[:2], -1, self.head_width) for project in projections)
        if self.config.family.has_qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        is_sliding = self._is_sliding(unit.layer)
        if not self.config.max_positions:
            gain = (self.head_width / (self.config.query_scalar or self.head_width)) ** 0.5
            queries = rotate(queries, unit.start, self.config, is_sliding, gain)
            keys = rotate(keys, unit.start, self.config, is_sliding)
        if not self.config.scale_scores:
            queries *= self.head_width**0.5
        if self.config.scale_scores_by_layer:
            assert unit.layer is not None
            queries = (queries / jnp.float32(unit.layer + 1)).astype(queries.dtype)

        def with_past(new: jax.Array, past: jax.Array) -> jax.Array:  # [chunks, rows, length, ...] -> [rows, all, ...]
            return past.at[unit.chunk].set(new).swapaxes(0, 1).reshape(len(new), -1, *new.shape[2:])

        all_keys, all_values = (
            (keys, values) if unit.past is None else jax.tree.map(with_past, (keys, values), unit.past)
        )
        segments = (unit.batch["segments"], unit.whole["segments"]) if "segments" in unit.batch else None
        mask = AttentionMask(unit.start, segments, self.config.sliding_window, is_sliding)
        if self.dropout.rate and not self.dropout.deterministic:
            mixed = attend_with_dropout(queries, all_keys, all_values, mask, self.dropout.rate, unit.key)
        else:
            mixed = causal_attention(queries, all_keys, all_values, mask)
        return self.out(mixed.reshape(*x.shape[:2], -1)), (keys, values)

    def _is_sliding(self, layer: jax.Array | None) -> jax.Array | bool:
        """Whether this layer has a window. It is traced only if the layers differ."""
        by_layer = [window is not None for window in self.config.windows]
        if len(set(by_layer)) == 1:
            return by_layer[0]
        assert layer is not None
        return jnp.asarray(by_layer)[layer]

    def kept(self, x: jax.Array) -> KeysAndValues:
        """Zeros shaped like the keys and values of `x`."""
        zeros = jnp.zeros((*x.shape[:2], self.key.out_features // self.head_width, self.head_width), x.dtype)
        return zeros, zeros


class MLP(nnx.Module):
    """With a gate, as in SwiGLU and GeGLU, or without one."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        mlp_width, bias = config.spelled_out().mlp_width, config.mlp_bias or config.family.has_biases
        assert mlp_width
        self.activation, self.has_gate = config.activation or config.family.activation, config.family.has_gate
        if self.has_gate:
            self.gate = Projection(config.width, mlp_width, config, rngs, bias=bias)
        self.up = Projection(config.width, mlp_width, config, rngs, bias=bias)
        self.down = Projection(mlp_width, config.width, config, rngs, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        activation = _ACTIVATIONS[self.activation]
        hidden = activation(self.gate(x)) * self.up(x) if self.has_gate else activation(self.up(x))
        return self.down(hidden)
