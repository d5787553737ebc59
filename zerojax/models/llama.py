"""A Llama-family decoder, with its layers stacked in one set of arrays and scanned."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.engine import Loss, Pipeline, Unit
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.sharding import gather, shard_rows

KeysAndValues = tuple[jax.Array, jax.Array]

_INIT = nnx.initializers.normal(0.02)


def _linear(fan_in: int, fan_out: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(fan_in, fan_out, use_bias=False, kernel_init=_INIT, rngs=rngs)


class RMSNorm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.eps = config.norm_eps
        self.scale = nnx.Param(jnp.ones(config.width))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normal = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normal.astype(x.dtype) * self.scale[...]


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.rope_theta = config.rope_theta
        self.head_width = config.head_width or config.width // config.heads
        query_width, key_width = (
            config.heads * self.head_width,
            (config.kv_heads or config.heads) * self.head_width,
        )
        self.query = _linear(config.width, query_width, rngs)
        self.key = _linear(config.width, key_width, rngs)
        self.value = _linear(config.width, key_width, rngs)
        self.out = _linear(query_width, config.width, rngs)

    def __call__(self, x: jax.Array, unit: Unit) -> tuple[jax.Array, KeysAndValues]:
        queries, keys, values = (  # [rows, length, heads, head_width]
            shard_rows(project(x)).reshape(*x.shape[:2], -1, self.head_width)
            for project in (self.query, self.key, self.value)
        )
        rotation = _rotation(unit.start + jnp.arange(x.shape[1]), self.head_width, self.rope_theta)
        queries, keys = _rotate(queries, *rotation), _rotate(keys, *rotation)

        def with_past(own: jax.Array, past: jax.Array) -> jax.Array:  # [chunks, rows, length, ...] -> [rows, all, ...]
            return past.at[unit.chunk].set(own).swapaxes(0, 1).reshape(len(own), -1, *own.shape[2:])

        all_keys, all_values = (
            (keys, values) if unit.past is None else jax.tree.map(with_past, (keys, values), unit.past)
        )
        mixed = causal_attention(queries, all_keys, all_values, _visible(unit))
        return self.out(mixed.reshape(*x.shape[:2], -1)), (keys, values)

    def kept(self, x: jax.Array) -> KeysAndValues:
        """Zeros shaped like the keys and values of `x`."""
        zeros = jnp.zeros((*x.shape[:2], self.key.out_features // self.head_width, self.head_width), x.dtype)
        return zeros, zeros


class SwiGLU(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        mlp_width = config.mlp_width or 3 * config.width
        self.gate = _linear(config.width, mlp_width, rngs)
        self.up = _linear(config.width, mlp_width, rngs)
        self.down = _linear(mlp_width, config.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(shard_rows(jax.nn.silu(self.gate(x)) * self.up(x)))


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = RMSNorm(config)
        self.attention = Attention(config, rngs)
        self.mlp_norm = RMSNorm(config)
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
        self.norm = RMSNorm(config)
        self.lm_head = nnx.data(None if config.tie_embeddings else _linear(config.width, config.vocab_size, rngs))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits [rows, length, vocab] for `tokens` [rows, length], without dropout."""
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


def _visible(unit: Unit) -> jax.Array | None:
    """[rows or 1, this chunk's positions, all positions]; None if it is the plain causal triangle."""
    if unit.past is None and "segments" not in unit.batch:
        return None
    own, every = (jnp.arange(batch["tokens"].shape[1]) for batch in (unit.batch, unit.whole))
    visible = (every <= unit.start + own[:, None])[None]
    if "segments" in unit.batch:
        visible &= unit.batch["segments"][:, :, None] == unit.whole["segments"][:, None]
    return visible


def _rotation(positions: jax.Array, head_width: int, theta: float) -> tuple[jax.Array, jax.Array]:
    frequencies = theta ** -(jnp.arange(0, head_width, 2, dtype=jnp.float32) / head_width)
    angles = positions[:, None, None] * frequencies  # [length, 1, head_width / 2]
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns element i of each head with element i + head_width / 2, as Hugging Face's weights expect."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
