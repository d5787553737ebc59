"""The gated delta rule, a recurrent layer of Qwen3-Next and Qwen3.5, as a scan over chunks of the sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_CHUNK = 64
_in_float32 = functools.partial(jnp.matmul, precision="highest")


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
        system = jnp.where(earlier, rate[..., None] * between * _in_float32(k, k.mT), 0)
        wanted = rate[..., None] * (v - jnp.exp(total) * (k @ memory))
        moves = _in_float32(_inverse(system), wanted)
        answers = jnp.exp(total) * (q @ memory) + (between * (q @ k.mT)) @ moves
        last = total[..., -1:, :]
        return jnp.exp(last) * memory + (jnp.exp(last - total) * k).mT @ moves, answers

    first = jnp.zeros((rows, heads, keys.shape[3], values.shape[3]), jnp.float32)
    _, answers = jax.lax.scan(one, first, tuple(map(in_chunks, (queries, keys, values, log_decays, rates))))
    return jnp.moveaxis(answers, (0, 3), (1, 2)).reshape(rows, -1, heads, values.shape[3])[:, :length]


def _inverse(below: jax.Array) -> jax.Array:
    """That of the identity plus a strictly lower triangle, from the inverses of ever larger blocks on its diagonal.

    With `triangular_solve`, a step at real sizes hangs on a CPU with two cores.
    """
    inverse, differing = jnp.eye(_CHUNK, dtype=below.dtype), np.arange(_CHUNK)[:, None] ^ np.arange(_CHUNK)
    for level in range(_CHUNK.bit_length() - 1):
        corners = jnp.where(differing >> level == 1, below, 0)
        inverse -= _in_float32(_in_float32(inverse, corners), inverse) if level else corners
    return inverse
