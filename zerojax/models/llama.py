"""A Llama-family decoder, with its layers stacked in one set of arrays and scanned."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.engine import Loss
from zerojax.kernels.attention import causal_attention
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.sharding import gather, shard_rows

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
        self.head_width = config.head_width or config.width // config.heads
        query_width, key_width = (
            config.heads * self.head_width,
            (config.kv_heads or config.heads) * self.head_width,
        )
        self.query = _linear(config.width, query_width, rngs)
        self.key = _linear(config.width, key_width, rngs)
        self.value = _linear(config.width, key_width, rngs)
        self.out = _linear(query_width, config.width, rngs)

    def __call__(self, x: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, keys, values = (  # [rows, length, heads, head_width]
            shard_rows(project(x)).reshape(*x.shape[:2], -1, self.head_width)
            for project in (self.query, self.key, self.value)
        )
        mixed = causal_attention(_rotate(queries, *rotation), _rotate(keys, *rotation), values)
        return self.out(mixed.reshape(*x.shape[:2], -1))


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

    def __call__(self, x: jax.Array, rotation: tuple[jax.Array, jax.Array], keys: jax.Array | None) -> jax.Array:
        def drop(branch: jax.Array, index: int) -> jax.Array:
            return branch if keys is None else self.dropout(branch, rngs=keys[index])

        x = x + drop(self.attention(self.attention_norm(x), rotation), 0)
        return shard_rows(x + drop(self.mlp(self.mlp_norm(x)), 1))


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

    def __call__(self, tokens: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Logits [rows, length, vocab] for `tokens` [rows, length]. Dropout needs a `key`."""
        return jnp.dot(self.hidden(tokens, key), self.head(), preferred_element_type=jnp.float32)

    def head(self) -> jax.Array:
        """The matrix [width, vocab] that gives the logits."""
        return self.embed.embedding[...].T if self.lm_head is None else self.lm_head.kernel[...]

    def hidden(self, tokens: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """The input of the head: [rows, length, width]."""
        config = self.config
        graph, stacked = nnx.split(self.layers)
        rotation = _rotation(jnp.arange(tokens.shape[1]), self.layers.attention.head_width, config.rope_theta)
        keys = jax.random.split(key, (config.layers, 2)) if key is not None and config.dropout else None

        def layer(x: jax.Array, inputs: tuple[Any, jax.Array | None]) -> tuple[jax.Array, None]:
            weights, keys = inputs
            return nnx.merge(graph, gather(weights))(x, rotation, keys), None

        x = shard_rows(jnp.take(gather(self.embed.embedding[...]), tokens, axis=0))
        x, _ = jax.lax.scan(_rematerialized(layer, config.remat), x, (stacked, keys))
        return self.norm(x)


def language_model_loss(model: Llama, batch: Mapping[str, jax.Array], key: jax.Array) -> Loss:
    """Cross-entropy of `batch["targets"]` given `batch["tokens"]`, weighted by `batch["mask"]` if there is one."""
    weights = batch["mask"] if "mask" in batch else jnp.ones(batch["targets"].shape)
    total = cross_entropy(model.hidden(batch["tokens"], key), model.head(), batch["targets"], weights)
    return Loss(total=total, count=jnp.sum(weights, dtype=jnp.float32))


def _rematerialized(layer: Callable[..., Any], remat: str) -> Callable[..., Any]:
    """`layer`, keeping for its backward pass every activation, the matrix products, or only its input."""
    policies = {
        # Gathered weights are never kept: stacked by the scan, they would be the whole model on each device.
        "none": lambda primitive, *_, **__: primitive.name != "sharding_constraint",
        "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        "full": jax.checkpoint_policies.nothing_saveable,
    }
    return jax.checkpoint(layer, policy=policies[remat], prevent_cse=False)


def _rotation(positions: jax.Array, head_width: int, theta: float) -> tuple[jax.Array, jax.Array]:
    frequencies = theta ** -(jnp.arange(0, head_width, 2, dtype=jnp.float32) / head_width)
    angles = positions[:, None, None] * frequencies  # [length, 1, head_width / 2]
    return jnp.cos(angles), jnp.sin(angles)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Turns element i of each head with element i + head_width / 2, as Hugging Face's weights expect."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
