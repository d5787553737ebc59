"""Rotary positions."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.config.schema import ModelConfig
from zerojax.config.schema.model import RopeScalingConfig

# At position 2^20, a float32 angle would be wrong by up to 0.06 radians. So a position is split into whole spans and a
# remainder, and the angle of one span is reduced modulo 2 pi in float64.
_SPAN = 2**13


def rotate(
    x: jax.Array, start: jax.Array | int, config: ModelConfig, is_sliding: jax.Array | bool = False, gain: float = 1.0
) -> jax.Array:
    """Turns element i of each head with element i + head_width / 2, as Hugging Face's weights expect.

    Args:
        x: [rows, length, heads, head_width].
        start: its first position.
        is_sliding: whether the layer has a window, for a model that gives such layers their own frequencies.
        gain: multiplies the result while it is still in float32.
    """
    rates = _frequencies(config.rope_theta, config.rope_scaling, x.shape[-1])
    if config.sliding_rope_theta:
        sliding = _frequencies(config.sliding_rope_theta, None, x.shape[-1])
        rates = jax.tree.map(lambda *both: jnp.where(is_sliding, *both), sliding, rates)
    per_position, per_span, amplitude = rates
    positions = (start + jnp.arange(x.shape[1]))[:, None, None]
    angles = positions % _SPAN * per_position + positions // _SPAN * per_span
    cos, sin = gain * amplitude * jnp.cos(angles), gain * amplitude * jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def yarn_attention_factor(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, to keep attention as sharp over `factor` times as many positions."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _frequencies(
    base: float, scaling: RopeScalingConfig | None, head_width: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """The angle by which each pair turns over one position and over one span, and the factor on its length."""
    frequencies, amplitude = base ** -(np.arange(0, head_width, 2) / head_width), 1.0
    if scaling and scaling.name != "dynamic":  # which starts at lengths that `check_length` refuses
        # Llama 3 and YaRN leave alone the pairs that turn often within the original length, and blend those in between.
        turns = frequencies * scaling.original_length / (2 * np.pi)
        bounds = scaling.low_frequency_factor, scaling.high_frequency_factor
        kept = np.interp(turns, bounds, (0, 1)) if scaling.name == "llama3" else 0
        if scaling.name == "yarn":
            kept = _kept_by_yarn(base, scaling, head_width)
            amplitude = scaling.attention_factor or yarn_attention_factor(scaling.factor)
        frequencies *= kept + (1 - kept) / scaling.factor
    return frequencies.astype(np.float32), (frequencies * _SPAN % (2 * np.pi)).astype(np.float32), amplitude


def _kept_by_yarn(base: float, scaling: RopeScalingConfig, head_width: int) -> np.ndarray:
    """YaRN blends by a pair's index, from the pair that turns `beta_fast` times to the one that turns `beta_slow`."""
    most_turns = scaling.original_length / (2 * np.pi)
    first, last = head_width / 2 * np.log(most_turns / np.array([scaling.beta_fast, scaling.beta_slow])) / np.log(base)
    if scaling.truncate:
        first, last = np.floor(first), np.ceil(last)
    start, stop = max(float(first), 0), min(float(last), head_width - 1)
    return 1 - np.clip((np.arange(head_width // 2) - start) / (stop - start or 1e-3), 0, 1)
