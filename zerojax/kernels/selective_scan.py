"""Mamba's selective scan, as a scan over chunks of the sequence."""

import jax
import jax.numpy as jnp

_CHUNK = 64


def selective_scan(x: jax.Array, steps: jax.Array, rates: jax.Array, writes: jax.Array, reads: jax.Array) -> jax.Array:
    """At each position a channel's states decay by `exp(step * rate)`, take in `step * x * write`, and are read.

    Args:
        x: [rows, length, channels], as are `steps` and the result.
        rates: [channels, states].
        writes: [rows, length, states], as are `reads`.
    """
    rows, length, channels = x.shape

    def in_chunks(x: jax.Array) -> jax.Array:  # to [chunks, rows, positions, ...]
        return jnp.pad(x, [(0, 0), (0, -length % _CHUNK), (0, 0)]).reshape(rows, -1, _CHUNK, x.shape[2]).swapaxes(0, 1)

    @jax.checkpoint
    def one(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        x, step, write, read = chunk
        terms = jnp.exp(step[..., None] * rates), (step * x)[..., None] * write[:, :, None]
        decays, added = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), terms, axis=1)
        states = decays * state[:, None] + added
        return states[:, -1], (states * read[:, :, None]).sum(-1)

    first = jnp.zeros((rows, *rates.shape), x.dtype)
    _, results = jax.lax.scan(one, first, tuple(map(in_chunks, (x, steps, writes, reads))))
    return results.swapaxes(0, 1).reshape(rows, -1, channels)[:, :length]
