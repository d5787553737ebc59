"""Generates tokens from the Llama, one at a time over a cache of keys and values."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zerojax.engine import Unit
from zerojax.errors import ConfigError
from zerojax.models.llama import Llama


def generate(
    model: Llama,
    prompt: Sequence[int],
    new_tokens: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    stop: Collection[int | None] | int | None = (),
) -> list[int]:
    """Up to `new_tokens` ids that follow `prompt`, ending before one in `stop`. Temperature 0 takes the likeliest.

    It is for looking at a model, not for serving one. With several processes, all must call it.
    """
    check_prompt(prompt, model.config.vocab_size)
    stop = [token for token in (stop if isinstance(stop, Collection) else [stop]) if token is not None]
    model = nnx.clone(model)
    model.eval()
    tokens = np.pad(np.asarray(prompt, np.int32), (0, new_tokens))
    result = _complete(*nnx.split(model), tokens, len(prompt), np.array(list(stop), np.int32), temperature, seed)
    tokens, end = (np.asarray(array.addressable_data(0)) for array in result)
    return [token for token in tokens[len(prompt) : end + 1].tolist() if token not in stop]


def check_prompt(prompt: Sequence[int], vocab_size: int) -> None:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids) or not 0 <= ids.min() <= ids.max() < vocab_size:
        raise ConfigError(f"a prompt should be one row of token ids below the model's {vocab_size}; got {prompt!r}")


@functools.partial(jax.jit, static_argnums=0)
def _complete(
    graph: Any, state: Any, tokens: jax.Array, given: int, stop: jax.Array, temperature: float, seed: int
) -> tuple[jax.Array, jax.Array]:
    """Each position is a chunk of length one, so the blocks keep their past as they do in a pipeline."""
    model = nnx.merge(graph, state)
    block, stack = nnx.split(model.layers)

    def embed(token: jax.Array) -> jax.Array:
        return model.embed.embedding[...][token][None, None]

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        position, tokens, cache = carry
        key = jax.random.fold_in(jax.random.key(seed), position)

        def layer(x: jax.Array, inputs: tuple[Any, Any]) -> tuple[jax.Array, Any]:
            weights, past = inputs
            return nnx.merge(block, weights)(x, Unit({}, {}, key, position, position, past))

        x, kept = jax.lax.scan(layer, embed(tokens[position]), (stack, cache))
        logits = jnp.dot(model.norm(x[0, 0]), model.head(), preferred_element_type=jnp.float32)
        drawn = jnp.argmax(logits + temperature * jax.random.gumbel(key, logits.shape))
        tokens = tokens.at[position + 1].set(jnp.where(position + 1 < given, tokens[position + 1], drawn))
        return position + 1, tokens, jax.tree.map(lambda past, new: past.at[:, position].set(new), cache, kept)

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        position, tokens, _ = carry
        return (position + 1 < len(tokens)) & ((position < given) | jnp.all(tokens[position] != stop))

    kept = model.layers.attention.kept(embed(tokens[0]))
    cache = jax.tree.map(lambda like: jnp.zeros((model.config.layers, len(tokens), *like.shape), like.dtype), kept)
    end, tokens, _ = jax.lax.while_loop(goes_on, advance, (jnp.int32(0), tokens, cache))
    mesh = jax.typeof(model.embed.embedding[...]).sharding.mesh
    return (
        (tokens, end)
        if mesh.empty
        else jax.lax.with_sharding_constraint((tokens, end), jax.NamedSharding(mesh, jax.P()))
    )
