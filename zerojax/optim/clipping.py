"""Gradient clipping."""

import jax
import jax.numpy as jnp
import optax

from zerojax.errors import ConfigError
from zerojax.kernels.norm import global_norm
from zerojax.params.trees import PyTree


def clip_by_global_norm(max_norm: float, *, backend: str = "auto") -> optax.GradientTransformation:
    """Scales gradients by min(1, max_norm / `global_norm`). A `max_norm` of 0 is off, as in the config.

    >>> clip = clip_by_global_norm(1.0)
    >>> clip.update(jnp.array([3.0, 4.0]), clip.init(None))[0]
    Array([0.6, 0.8], dtype=float32)
    """
    if not isinstance(max_norm, jax.Array) and not max_norm >= 0:
        raise ConfigError(f"clip_by_global_norm's max_norm should be 0 or more; got {max_norm}")
    return optax.stateless(lambda grads, _: clip(grads, global_norm(grads, backend=backend), max_norm))


def clip(grads: PyTree, norm: jax.Array, max_norm: float) -> PyTree:
    """`grads`, whose norm is `norm`, scaled down to `max_norm`. XLA fuses the factor into the update."""
    factor = jnp.where((norm <= max_norm) | (max_norm == 0), 1.0, max_norm / norm)
    return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads)
