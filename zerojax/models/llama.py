"""The decoder of all the built-in families, with its layers stacked in one set of arrays and scanned."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.kernels.positions import positions_in_documents
from zerojax.kernels.tiles import in_tiles
from zerojax.loss import Loss
from zerojax.models import foreign
from zerojax.models.experts import MixtureOfExperts
from zerojax.models.layers import INITIALIZER, MLP, Attention, Projection, make_norm
from zerojax.params.trees import by_path
from zerojax.pipeline.parts import Unit
from zerojax.pipeline.protocol import Pipeline


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = make_norm(config.width, config)
        self.attention = Attention(config, rngs)
        self.mlp_norm = make_norm(config.width, config)
        self.config = config = config.spelled_out()
        self.mlp = _experts(config, rngs) if config.experts else MLP(config, rngs)
        self.dropout = nnx.Dropout(config.dropout)
        self.has_output_norms = config.family.has_output_norms
        if self.has_output_norms:
            self.attention_output_norm = make_norm(config.width, config)
            self.mlp_output_norm = make_norm(config.width, config)

    def __call__(self, x: jax.Array, unit: Unit) -> tuple[Any, ...]:
        """The output, what later chunks need of this one, and with experts, their `BlockSums`."""
        keys = jax.random.split(unit.key)
        attention_key, jitter_key = jax.random.split(jax.random.fold_in(unit.key, 2))
        has_experts = isinstance(self.mlp, MixtureOfExperts)
        past, earlier = unit.past if has_experts and unit.past is not None else (unit.past, None)
        mixed, kept = self.attention(self.attention_norm(x), dataclasses.replace(unit, past=past, key=attention_key))
        x = x + self.dropout(self.attention_output_norm(mixed) if self.has_output_norms else mixed, rngs=keys[0])
        if not isinstance(self.mlp, MixtureOfExperts):
            update = in_tiles(lambda norm, mlp, x: mlp(norm(x)), (self.mlp_norm, self.mlp), x)
            update = self.mlp_output_norm(update) if self.has_output_norms else update
            return x + self.dropout(update, rngs=keys[1]), kept
        inputs = self.mlp_norm(x)
        if (jitter := self.config.router_jitter) and not self.dropout.deterministic:
            factors = jax.random.uniform(jitter_key, x.shape, jnp.float32, 1 - jitter, 1 + jitter)
            inputs = (inputs * factors).astype(inputs.dtype)
        update, routing = self.mlp(inputs, unit.batch.get("mask"))
        sums = routing.block_sums(
            dataclasses.replace(unit, past=earlier),  # `generate` has a past for attention alone
            self.config.layers,
            balance_loss=self.config.balance_loss,
            z_loss=self.config.z_loss,
            earlier=earlier,
            row_tokens=None if earlier is None else _token_weights(unit.whole).sum(1, dtype=jnp.float32),
        )
        return x + self.dropout(update, rngs=keys[1]), (kept, routing.kept), sums

    def kept(self, x: jax.Array) -> Any:
        """Zeros shaped like what the block keeps of a chunk."""
        kept = self.attention.kept(x)
        return (kept, self.mlp.kept(x)) if isinstance(self.mlp, MixtureOfExperts) else kept


def _experts(config: ModelConfig, rngs: nnx.Rngs) -> MixtureOfExperts:
    assert config.mlp_width
    return MixtureOfExperts(
        config.width,
        config.mlp_width,
        experts=config.experts or 0,
        active=config.active_experts or 0,
        shared=config.shared_experts,
        renormalize=config.renormalize,
        routing_bias=config.routing_bias,
        seeds=config.lora,
        kernel=config.expert_kernel,
        rngs=rngs,
    )


def _token_weights(batch: Any) -> jax.Array:
    return batch["mask"] if "mask" in batch else jnp.ones(batch["tokens"].shape)


class Llama(nnx.Module):
    """A decoder of the family that `config.architecture` names, by default a Llama. It computes in its weights' dtype.

    >>> from zerojax import load_config
    >>> model = Llama(load_config("model.layers=2").model, nnx.Rngs(0))
    >>> model(jnp.zeros((1, 8), jnp.int32)).shape
    (1, 8, 256)
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, embedding_init=INITIALIZER, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(jax.random.split(rngs.params(), config.layers))
        self.norm = make_norm(config.width, config)
        head = None if config.tie_embeddings else Projection(config.width, config.vocab_size, config, rngs)
        self.lm_head = nnx.data(head)
        self.dropout = nnx.Dropout(config.embedding_dropout)
        if positions := config.spelled_out().max_positions:
            self.position_embed = nnx.Embed(positions, config.width, embedding_init=INITIALIZER, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Logits [rows, length, vocab] for `tokens` [rows, length], without dropout."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ConfigError(
                f"tokens should be integers [rows, length], as in [ids]; got {tokens.dtype}{list(tokens.shape)}"
            )
        model = nnx.clone(self)
        model.eval()
        to_logits = dataclasses.replace(language_model_loss, after=_logits)
        return to_logits.run(model, {"tokens": tokens}, jax.random.key(0))[0]

    def first_input(self, embedded: jax.Array, unit: Unit) -> jax.Array:
        """The first layer's input, given the embeddings of the unit's tokens."""
        if self.config.family.scales_embedding:
            embedded *= self.config.width**0.5
        if self.config.spelled_out().max_positions:
            table = self.position_embed.embedding[...]
            # Only the padding in `generate` can lie beyond the table.
            positions = jnp.minimum(_positions(unit, embedded.shape[1]), len(table) - 1)
            embedded += jnp.take(table, positions, axis=0)
        return self.dropout(embedded, rngs=unit.key)

    def head(self) -> jax.Array:
        """The matrix [width, vocab] that gives the logits."""
        return self.embed.embedding[...].T if self.lm_head is None else self.lm_head.kernel[...]


def is_language_model(model: Any) -> bool:
    """Whether it is a `Llama`, or a model of transformers that has been translated."""
    return isinstance(model, Llama) or (hasattr(type(model), "logits") and hasattr(model, "torch_source"))


def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """By path."""
    if config.is_translated:
        return foreign.pretrained(config).shapes
    state = nnx.state(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))), nnx.Param)
    return {path: leaf.shape for path, leaf in by_path(state).items()}


def check_length(config: ModelConfig, length: int, name: str, fix: str) -> None:
    """Raises if the model takes fewer positions than `length`, the size of what `name` describes."""
    if (scaling := config.rope_scaling) and scaling.name == "dynamic" and length > scaling.original_length:
        raise ConfigError(
            f"{name} needs {length} positions, and dynamic rotary scaling is not implemented beyond the model's "
            f"{scaling.original_length}; {fix}, or extend the model with yarn"
        )
    if (positions := config.spelled_out().max_positions) and length > positions:
        other = "" if config.pretrained else ", or raise model.max_positions"
        raise ConfigError(f"{name} needs {length} positions, and the model has only {positions}; {fix}{other}")


def _positions(unit: Unit, length: int) -> jax.Array:
    """Each token's position in its own document, which is the number of earlier tokens there. [rows or 1, length]."""
    if "segments" not in unit.batch:
        return unit.start + jnp.arange(length)[None]
    return jax.lax.dynamic_slice_in_dim(positions_in_documents(unit.whole["segments"]), unit.start, length, 1)


def _embed(model: Llama, unit: Unit) -> jax.Array:
    check_length(model.config, unit.whole["tokens"].shape[1], "a row of tokens", "shorten the rows")
    return model.first_input(jnp.take(model.embed.embedding[...], unit.batch["tokens"], axis=0), unit)


def _logits(model: Llama, x: jax.Array, unit: Unit) -> jax.Array:
    return jnp.dot(model.norm(x), model.head(), preferred_element_type=jnp.float32)


def _loss(model: Llama, x: jax.Array, unit: Unit) -> Loss:
    targets, weights = unit.batch["targets"], _token_weights(unit.batch)
    total = cross_entropy(model.norm(x), model.head(), targets, weights)
    return Loss(total=total, count=weights.sum(dtype=jnp.float32))


def log_probabilities(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """Of each target. The pass that tiles a loss keeps the logits from being whole."""
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jnp.where(is_target, logits, 0).sum(-1) - jax.nn.logsumexp(logits, -1)


def _translated_loss(model: Any, batch: Any, key: jax.Array) -> Loss:
    check_length(model.config, batch["tokens"].shape[1], "a row of tokens", "shorten the rows")
    logits, weights = model.logits(batch["tokens"], batch.get("segments"), key), _token_weights(batch)
    return Loss(
        total=-(weights * log_probabilities(logits, batch["targets"])).sum(), count=weights.sum(dtype=jnp.float32)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageLoss(Pipeline):
    """The parts are for a `Llama`. A translated model gets the function `translated`, unless a part is replaced."""

    translated: tuple[Any, Any]  # the parts that it stands for, and the function

    def for_model(self, model: Any) -> Any:
        parts, function = self.translated
        is_translated = is_language_model(model) and not isinstance(model, Llama)
        return function if is_translated and parts == (self.before, self.block, self.after) else self


language_model_loss = LanguageLoss(
    translated=((_embed, Block.__call__, _loss), _translated_loss),
    layers="layers",
    before=_embed,
    block=Block.__call__,
    after=_loss,
    keeps=Block.kept,
    remat=lambda model: model.config.remat,
)
"""Cross-entropy of a batch's `targets` given its `tokens`.

An optional `mask` weights the positions, and with `segments` a position attends only to those with its own id.
"""
