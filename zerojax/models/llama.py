"""A Llama-family decoder, with its layers stacked in one set of arrays and scanned."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.engine import Loss, Pipeline, Unit
from zerojax.errors import ConfigError
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.models.lora import LoraAdapter
from zerojax.models.rotary import rotate
from zerojax.sharding import gather, shard_rows

KeysAndValues = tuple[jax.Array, jax.Array]

_INIT = nnx.initializers.normal(0.02)


class Projection(nnx.Linear):
    """A linear layer, with an adapter if `model.lora` targets its `name`."""

    def __init__(
        self, name: str, fan_in: int, fan_out: int, config: ModelConfig, rngs: nnx.Rngs, *, bias: bool = False
    ) -> None:
        key = rngs.params()  # one for each projection, so that adapters do not change the other weights
        super().__init__(fan_in, fan_out, use_bias=bias, kernel_init=_INIT, rngs=nnx.Rngs(key))
        lora = config.lora if config.lora and name in config.lora.targets else None
        self.lora = nnx.data(LoraAdapter(fan_in, fan_out, lora, jax.random.fold_in(key, 2)) if lora else None)

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        # As one matrix: with two dims to sum over, XLA on a CPU transposes the activations for the kernel's gradient.
        y = super().__call__(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return y if self.lora is None else y + self.lora(x)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, config: ModelConfig) -> None:
        self.eps = config.norm_eps
        self.scale = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normal = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normal.astype(x.dtype) * self.scale[...]


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config = config.spelled_out()
        assert config.head_width and config.kv_heads
        self.head_width = config.head_width
        query_width, key_width = config.heads * self.head_width, config.kv_heads * self.head_width
        bias = config.attention_bias or config.architecture == "qwen2"
        self.query = Projection("query", config.width, query_width, config, rngs, bias=bias)
        self.key = Projection("key", config.width, key_width, config, rngs, bias=bias)
        self.value = Projection("value", config.width, key_width, config, rngs, bias=bias)
        self.out = Projection("out", query_width, config.width, config, rngs, bias=config.attention_bias)
        if config.architecture == "qwen3":
            self.query_norm, self.key_norm = RMSNorm(self.head_width, config), RMSNorm(self.head_width, config)

    def __call__(self, x: jax.Array, unit: Unit) -> tuple[jax.Array, KeysAndValues]:
        queries, keys, values = (  # [rows, length, heads, head_width]
            shard_rows(project(x)).reshape(*x.shape[:2], -1, self.head_width)
            for project in (self.query, self.key, self.value)
        )
        if self.config.architecture == "qwen3":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = rotate(queries, unit.start, self.config), rotate(keys, unit.start, self.config)

        def with_past(own: jax.Array, past: jax.Array) -> jax.Array:  # [chunks, rows, length, ...] -> [rows, all, ...]
            return past.at[unit.chunk].set(own).swapaxes(0, 1).reshape(len(own), -1, *own.shape[2:])

        all_keys, all_values = (
            (keys, values) if unit.past is None else jax.tree.map(with_past, (keys, values), unit.past)
        )
        segments = (unit.batch["segments"], unit.whole["segments"]) if "segments" in unit.batch else None
        mask = AttentionMask(unit.start, segments, self.config.sliding_window)
        mixed = causal_attention(queries, all_keys, all_values, mask)
        return self.out(mixed.reshape(*x.shape[:2], -1)), (keys, values)

    def kept(self, x: jax.Array) -> KeysAndValues:
        """Zeros shaped like the keys and values of `x`."""
        zeros = jnp.zeros((*x.shape[:2], self.key.out_features // self.head_width, self.head_width), x.dtype)
        return zeros, zeros


class SwiGLU(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        mlp_width = config.spelled_out().mlp_width
        assert mlp_width
        self.gate = Projection("gate", config.width, mlp_width, config, rngs, bias=config.mlp_bias)
        self.up = Projection("up", config.width, mlp_width, config, rngs, bias=config.mlp_bias)
        self.down = Projection("down", mlp_width, config.width, config, rngs, bias=config.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(shard_rows(jax.nn.silu(self.gate(x)) * self.up(x)))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(config.width, config)
        self.attention = Attention(config, rngs)
        self.mlp_norm = RMSNorm(config.width, config)
        self.mlp = SwiGLU(config, rngs)
        self.dropout = nnx.Dropout(config.dropout)

    def __call__(self, x: jax.Array, unit: Unit) -> tuple[jax.Array, KeysAndValues]:
        keys = jax.random.split(unit.key)
        mixed, kept = self.attention(self.attention_norm(x), unit)
        x = x + self.dropout(mixed, rngs=keys[0])
        return x + self.dropout(self.mlp(self.mlp_norm(x)), rngs=keys[1]), kept


class Llama(nnx.Module):
    """RMSNorm, rotary positions, grouped-query attention and SwiGLU. It computes in its weights' dtype.

    >>> from zerojax import load_config
    >>> model = Llama(load_config("model.layers=2").model, nnx.Rngs(0))
    >>> model(jnp.zeros((1, 8), jnp.int32)).shape
    (1, 8, 256)
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, embedding_init=_INIT, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(jax.random.split(rngs.params(), config.layers))
        self.norm = RMSNorm(config.width, config)
        head = None if config.tie_embeddings else Projection("lm_head", config.width, config.vocab_size, config, rngs)
        self.lm_head = nnx.data(head)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits [rows, length, vocab] for `tokens` [rows, length], without dropout."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ConfigError(
                f"tokens should be integers [rows, length], as in [ids]; got {tokens.dtype}{list(tokens.shape)}"
            )
        model = nnx.clone(self)
        model.eval()
        return dataclasses.replace(language_model_loss, after=_logits)(model, {"tokens": tokens}, jax.random.key(0))

    def head(self) -> jax.Array:
        """The matrix [width, vocab] that gives the logits."""
        return self.embed.embedding[...].T if self.lm_head is None else self.lm_head.kernel[...]


def _embed(model: Llama, unit: Unit) -> jax.Array:
    return jnp.take(gather(model.embed.embedding[...]), unit.batch["tokens"], axis=0)


def _logits(model: Llama, x: jax.Array, unit: Unit) -> jax.Array:
    return jnp.dot(model.norm(x), model.head(), preferred_element_type=jnp.float32)


def _loss(model: Llama, x: jax.Array, unit: Unit) -> Loss:
    targets = unit.batch["targets"]
    weights = unit.batch["mask"] if "mask" in unit.batch else jnp.ones(targets.shape)
    return Loss(
        total=cross_entropy(model.norm(x), model.head(), targets, weights), count=weights.sum(dtype=jnp.float32)
    )


language_model_loss = Pipeline(
    layers="layers",
    before=_embed,
    block=Block.__call__,
    after=_loss,
    keeps=lambda layer, x: layer.attention.kept(x),
    remat=lambda model: model.config.remat,
)
"""Cross-entropy of a batch's `targets` given its `tokens`.

An optional `mask` weights the positions, and with `segments` a position attends only to those with its own id.
"""
