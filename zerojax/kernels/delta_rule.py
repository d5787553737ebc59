"""The gated delta rule, a recurrent layer of Qwen3-Next and Qwen3.5, as a scan over chunks of the sequence."""

import jax
import jax.numpy as jnp

_CHUNK = 64


def gated_delta_rule(
    queries: jax.Array, keys: jax.Array, values: jax.Array, log_decays: jax.Array, rates: jax.Array
) -> jax.Array:
    """At each position a head's memory decays, moves its answer for the key towards the value, and answers the query.

    The arrays are [rows, length, heads, ...] in float32. Within a chunk, the moves solve one triangular system.
    """
    rows, length, heads, _ = keys.shape
    earlier, not_later = (jnp.tri(_CHUNK, k=k, dtype=bool) for k in (-1, 0))

    def in_chunks(x: jax.Array) -> jax.Array:  # to [chunks, rows, heads, positions, ...]
        padded = jnp.pad(x, [(0, -length % _CHUNK if dim == 1 else 0) for dim in range(x.ndim)])
        return jnp.moveaxis(padded.reshape(rows, -1, _CHUNK, *x.shape[2:]), (1, 2), (0, 3))

    @jax.checkpoint
    def one(memory: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        q, k, v, log_decay, rate = chunk
        total = log_decay.cumsum(-1)[..., None]
        between = jnp.exp(jnp.where(not_later, total - total.mT, -jnp.inf))
        system = jnp.where(earlier, rate[..., None] * between * (k @ k.mT), 0)
        wanted = rate[..., None] * (v - jnp.exp(total) * (k @ memory))
        moves = jax.lax.linalg.triangular_solve(system, wanted, left_side=True, lower=True, unit_diagonal=True)
        answers = jnp.exp(total) * (q @ memory) + (between * (q @ k.mT)) @ moves
        last = total[..., -1:, :]
        return jnp.exp(last) * memory + (jnp.exp(last - total) * k).mT @ moves, answers

    first = jnp.zeros((rows, heads, keys.shape[3], values.shape[3]), jnp.float32)
    _, answers = jax.lax.scan(one, first, tuple(map(in_chunks, (queries, keys, values, log_decays, rates))))
    return jnp.moveaxis(answers, (0, 3), (1, 2)).reshape(rows, -1, heads, values.shape[3])[:, :length]
