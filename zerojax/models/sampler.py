"""Generates tokens from a built-in model: one pass over the prompts, and then a token at a time over a cache."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zerojax.errors import ConfigError
from zerojax.models.llama import Llama, check_length, is_language_model
from zerojax.pipeline.parts import Unit

_LEAST_ROOM = 64  # positions, for the prompts and again for the new tokens


class _Sampling(NamedTuple):
    """These are traced, so new values compile nothing."""

    new_tokens: Any
    temperature: Any
    top_k: Any
    top_p: Any
    seed: Any
    is_stop: Any  # for each id


def generate(
    model: Llama,
    prompt: Sequence[int] | Sequence[Sequence[int]],
    new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    stop: Collection[int | None] | int | None = (),
) -> list[Any]:
    """Up to `new_tokens` ids that follow `prompt`, ending before one in `stop`. For a list of prompts, a list of those.

    It compiles once for each number of prompts, and again only when the longest prompt or `new_tokens` passes a power
    of two above 64. With several processes, all must call it with the same arguments.

    Args:
        temperature: 0 takes the likeliest token.
        top_k: draws only from this many of the likeliest tokens.
        top_p: then draws only from the fewest likeliest tokens whose probabilities add up to this.
    """
    if not is_language_model(model):
        raise ConfigError(
            f"generate takes a zerojax.models.Llama or what load_pretrained gives; got a {type(model).__name__}"
        )
    if temperature == 0 and (top_k or top_p):
        warnings.warn(
            "top_k and top_p have no effect at temperature 0; set temperature, for example to 1", stacklevel=2
        )
    vocab_size = model.config.vocab_size
    is_batch = isinstance(prompt, Sequence | np.ndarray | jax.Array) and len(prompt) > 0 and np.ndim(prompt[0]) > 0
    prompts: list[Any] = list(prompt) if is_batch else [prompt]
    for row in prompts:
        check_prompt(row, vocab_size)
    top_k, top_p = vocab_size if top_k is None else top_k, 1.0 if top_p is None else top_p
    if not (new_tokens >= 0 and temperature >= 0 and top_k >= 1 and 0 < top_p <= 1):
        raise ConfigError(
            "generate needs new_tokens >= 0, temperature >= 0, top_k >= 1 and 0 < top_p <= 1; "
            f"got {new_tokens}, {temperature}, {top_k} and {top_p}"
        )
    stop = [token for token in (stop if isinstance(stop, Collection) else [stop]) if token is not None]
    is_stop, lengths = np.isin(np.arange(vocab_size), stop), np.array([len(row) for row in prompts], np.int32)
    check_length(
        model.config, int(lengths.max()) + new_tokens, f"a prompt with {new_tokens} new_tokens", "ask for fewer"
    )
    # Padded on the left, all the prompts end together. The shift changes nothing, since rotary positions are relative
    # and learned ones count from the start of a segment.
    tokens = np.stack([np.pad(np.asarray(row, np.int32), (_room(lengths.max()) - len(row), 0)) for row in prompts])
    sampling = _Sampling(int(new_tokens), float(temperature), min(int(top_k), vocab_size), float(top_p), seed, is_stop)
    model = nnx.clone(model)
    model.eval()
    complete = _complete if isinstance(model, Llama) else _complete_without_cache
    drawn = complete(*nnx.split(model), tokens, lengths, sampling, _room(new_tokens))
    rows = np.asarray(drawn.addressable_data(0))[:, :new_tokens]
    results = [row[is_stop[row].cumsum() == 0].tolist() for row in rows]
    return results if is_batch else results[0]


def check_prompt(prompt: Sequence[int], vocab_size: int) -> None:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ConfigError(f"a prompt should be one row of token ids below the model's {vocab_size}; got {prompt!r}")


def _room(length: Any) -> int:
    return max(_LEAST_ROOM, 2 ** int(length - 1).bit_length())


@functools.partial(jax.jit, static_argnums=(0, 5))
def _complete(graph: Any, state: Any, prompts: jax.Array, lengths: jax.Array, sampling: _Sampling, room: int) -> Any:
    """Each new position is a chunk of length one, so the blocks keep their past as they do in a pipeline."""
    model, (rows, given) = nnx.merge(graph, state), prompts.shape
    block, stack = nnx.split(model.layers)
    segments = (jnp.arange(given + room) >= given - lengths[:, None]).astype(jnp.int32)  # 0 for the padding

    def as_past(cache: Any) -> Any:
        """A block with experts also takes what it kept for its balance loss, which is not needed here."""
        return (cache, None) if cache is not None and model.config.spelled_out().experts else cache

    def run(tokens: jax.Array, start: Any, cache: Any) -> tuple[jax.Array, Any]:
        """The last position's logits, and each layer's keys and values."""
        batch = {"segments": jax.lax.dynamic_slice_in_dim(segments, start, tokens.shape[1], 1)}
        unit = Unit(batch, batch if cache is None else {"segments": segments}, jax.random.key(0), start, start)

        def layer(x: jax.Array, inputs: tuple[Any, Any, jax.Array]) -> tuple[jax.Array, Any]:
            weights, past, index = inputs
            x, kept, *sums = nnx.merge(block, weights)(x, dataclasses.replace(unit, past=as_past(past), layer=index))
            return x, kept[0] if sums else kept

        x = model.first_input(model.embed.embedding[...][tokens], unit)
        x, kept = jax.lax.scan(layer, x, (stack, cache, jnp.arange(model.config.layers)))
        return jnp.dot(model.norm(x[:, -1]), model.head(), preferred_element_type=jnp.float32), kept

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, drawn, cache = carry
        logits, kept = run(drawn[:, count - 1, None], position := given + count - 1, cache)
        cache = jax.tree.map(lambda past, new: past.at[:, position].set(new), cache, kept)
        return count + 1, drawn.at[:, count].set(_draw(logits, lengths + count - 1, sampling)), cache

    def as_cache(kept: jax.Array) -> jax.Array:  # [layers, rows, positions, ...] to [layers, positions, rows, 1, ...]
        return jnp.pad(kept.swapaxes(1, 2), [(0, 0), (0, room), *[(0, 0)] * 3])[:, :, :, None]

    logits, kept = run(prompts, 0, None)
    drawn = jnp.zeros((rows, room), jnp.int32).at[:, 0].set(_draw(logits, lengths - 1, sampling))
    _, drawn, _ = jax.lax.while_loop(
        lambda x: _goes_on(*x[:2], sampling), advance, (jnp.int32(1), drawn, jax.tree.map(as_cache, kept))
    )
    return _everywhere(drawn, state)


@functools.partial(jax.jit, static_argnums=(0, 5))
def _complete_without_cache(
    graph: Any, state: Any, prompts: jax.Array, lengths: jax.Array, sampling: _Sampling, room: int
) -> Any:
    """A translated model runs the whole row again for each token. Its padding comes last, where no position sees it."""
    rows, given = jnp.arange(len(prompts)), prompts.shape[1]
    tokens = jnp.pad(jax.vmap(jnp.roll)(prompts, lengths - given), [(0, 0), (0, room)])
    tokens = tokens[:, : nnx.merge(graph, state).config.max_positions]

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, drawn, tokens = carry
        last = lengths + count - 1
        new = _draw(nnx.merge(graph, state)(tokens)[rows, last], last, sampling)
        return count + 1, drawn.at[:, count].set(new), tokens.at[rows, last + 1].set(new)

    first = jnp.int32(0), jnp.zeros((len(rows), room), jnp.int32), tokens
    return _everywhere(jax.lax.while_loop(lambda x: _goes_on(*x[:2], sampling), advance, first)[1], state)


def _goes_on(count: jax.Array, drawn: jax.Array, sampling: _Sampling) -> jax.Array:
    has_stopped = (sampling.is_stop[drawn] & (jnp.arange(drawn.shape[1]) < count)).any(1)
    return (count < sampling.new_tokens) & ~has_stopped.all()


def _everywhere(drawn: jax.Array, state: Any) -> jax.Array:
    mesh = jax.typeof(max(jax.tree.leaves(state), key=jnp.size)).sharding.mesh
    return drawn if mesh.empty else jax.lax.with_sharding_constraint(drawn, jax.NamedSharding(mesh, jax.P()))


def _draw(logits: jax.Array, positions: jax.Array, sampling: _Sampling) -> jax.Array:
    """A token for each row. The first row draws what it would draw alone, and the others have keys of their own."""

    def noise(row: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(sampling.seed), position)
        return jax.random.gumbel(jax.lax.select(row == 0, key, jax.random.fold_in(key, row)), logits.shape[1:])

    def likeliest() -> jax.Array:
        ranked = jnp.sort(logits, descending=True)
        is_in_top_k = jnp.arange(logits.shape[1]) < sampling.top_k
        chances = jax.nn.softmax(ranked / sampling.temperature, where=is_in_top_k)
        is_kept = is_in_top_k & (chances.cumsum(1) - chances < sampling.top_p)
        return jnp.where(logits >= ranked.min(1, keepdims=True, where=is_kept, initial=jnp.inf), logits, -jnp.inf)

    narrows = (sampling.temperature > 0) & ((sampling.top_k < logits.shape[1]) | (sampling.top_p < 1))
    allowed = jax.lax.cond(narrows, likeliest, lambda: logits)
    return jnp.argmax(allowed + sampling.temperature * jax.vmap(noise)(jnp.arange(len(logits)), positions), 1)
