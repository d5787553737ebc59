"""Rotary positions."""

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.config.schema import ModelConfig


def rotate(x: jax.Array, start: jax.Array | int, config: ModelConfig) -> jax.Array:
    """Turns element i of each head with element i + head_width / 2, as Hugging Face's weights expect.

    `x` is [rows, length, heads, head_width], and its first position is `start`.
    """
    angles = (start + jnp.arange(x.shape[1]))[:, None, None] * _frequencies(config, x.shape[-1])
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def _frequencies(config: ModelConfig, head_width: int) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, head_width, 2) / head_width)
    if scaling := config.rope_scaling:
        # Llama 3 leaves alone the pairs that turn often within the original length, and blends those in between.
        turns = frequencies * scaling.original_length / (2 * np.pi)
        bounds = scaling.low_frequency_factor, scaling.high_frequency_factor
        kept = np.interp(turns, bounds, (0, 1)) if scaling.name == "llama3" else 0
        frequencies *= kept + (1 - kept) / scaling.factor
    return frequencies.astype(np.float32)
