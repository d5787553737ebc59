"""A Llama-family decoder, with its layers stacked in one set of arrays and scanned."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.engine import Loss, Pipeline, Unit
from zerojax.errors import ConfigError
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.models.layers import INITIALIZER, Attention, KeysAndValues, Projection, RMSNorm, SwiGLU
from zerojax.sharding import gather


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
        self.embed = nnx.Embed(config.vocab_size, config.width, embedding_init=INITIALIZER, rngs=rngs)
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
