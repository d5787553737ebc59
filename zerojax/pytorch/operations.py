"""The ATen operations that torchax lacks, gets wrong, or spells in a way that hides them from the passes.

Where a function has no derivative, as at a kink, these take the value that PyTorch takes. Where PyTorch raises for an
index that is out of range, these give NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

aten = torch.ops.aten


def _linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    y = jnp.tensordot(x, weight, (-1, -1))
    return y if bias is None else y + bias


def _dropout(draw: Any, x: jax.Array, rate: float, train: bool | None = True) -> tuple[jax.Array, jax.Array]:
    kept = jnp.ones(x.shape, bool) if train is False or not rate else jax.random.bernoulli(draw(), 1 - rate, x.shape)
    return x if train is False or not rate else jnp.where(kept, x / max(1 - rate, 1e-30), 0), kept


def _attention(
    draw: Any,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    attn_mask: jax.Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> jax.Array:
    """Spelled out, for the pass that fuses attention. As in PyTorch, a query that sees no key gives zeros."""
    if enable_gqa:
        keys, values = (jnp.repeat(x, queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scores = jnp.einsum("...qd,...kd->...qk", queries, keys).astype(jnp.float32)
    scores *= queries.shape[-1] ** -0.5 if scale is None else scale
    visible = jnp.tri(queries.shape[-2], keys.shape[-2], dtype=bool) if is_causal else None
    if attn_mask is not None:
        is_bias = attn_mask.dtype != bool
        visible = attn_mask > -jnp.inf if is_bias else attn_mask
        scores = scores + jnp.where(visible, attn_mask, 0) if is_bias else scores
    weights = jax.nn.softmax(scores if visible is None else jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
    mixed = jnp.einsum("...qk,...kd->...qd", _dropout(draw, weights, dropout_p)[0].astype(values.dtype), values)
    return mixed if attn_mask is None or visible is None else jnp.where(visible.any(-1, keepdims=True), mixed, 0)


def _embedding(
    table: jax.Array, ids: jax.Array, padding_idx: int = -1, by_frequency: bool = False, _: bool = False
) -> Any:
    if by_frequency:
        raise ValueError("scale_grad_by_freq is not implemented")
    rows = jnp.take(table, _unwrapped(ids, len(table)), axis=0)
    return rows if padding_idx < 0 else jnp.where((ids == padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)


def _gather(x: jax.Array, dim: int, ids: jax.Array, sparse_grad: bool = False) -> jax.Array:
    """A cross-entropy picks its labels with this."""
    x, ids, shape = jnp.atleast_1d(x), jnp.atleast_1d(ids), ids.shape
    x = x[tuple(slice(None if index == dim % x.ndim else size) for index, size in enumerate(ids.shape))]
    return jnp.take_along_axis(x, _unwrapped(ids, x.shape[dim]), dim).reshape(shape)


def _unwrapped(ids: jax.Array, size: int) -> jax.Array:
    """JAX would count a negative id from the end."""
    return jnp.where(ids < 0, size, ids)


def _index(x: jax.Array, indices: Sequence[Any]) -> jax.Array:
    return jnp.asarray(x).at[tuple(slice(None) if each is None else each for each in indices)].get(mode="fill")


def _abs(x: jax.Array) -> jax.Array:
    return jnp.abs(x) if x.dtype == bool else jnp.where(x == 0, 0, jnp.abs(x))


def _clamp(x: jax.Array, least: Any = None, most: Any = None) -> jax.Array:
    x = x if least is None else jnp.where(x < least, least, x)
    return x if most is None else jnp.where(x > most, most, x)


def _hardtanh(x: jax.Array, least: float = -1, most: float = 1) -> jax.Array:
    return jnp.where(x <= least, least, jnp.where(x >= most, most, x))


def _power(x: jax.Array, exponent: float) -> jax.Array:
    """For `x` of at least zero, at which the derivative is zero."""
    inside = jnp.where(x == 0, 1, x)
    result = jnp.sqrt(inside) if exponent == 0.5 else inside**exponent
    return jnp.where(x == 0, 0.0 if exponent > 0 else jnp.inf, result)


def _norm(x: jax.Array, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> jax.Array:
    axes = tuple(dim) if dim and x.ndim else None
    if order == 0 or math.isinf(order):
        return jnp.linalg.vector_norm(_abs(x), axis=axes, keepdims=keepdim, ord=order)
    terms = jnp.square(x) if order == 2 and not jnp.iscomplexobj(x) else _power(_abs(x), order)
    return _power(terms.sum(axes, keepdims=keepdim), 1 / order)


def _distances(x: jax.Array, y: jax.Array, order: float = 2, compute_mode: int | None = None) -> jax.Array:
    """As in PyTorch, Euclidean distances between more than 25 points come from a product."""
    if order == 2 and (compute_mode == 1 or (not compute_mode and max(x.shape[-2], y.shape[-2]) > 25)):
        squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :]
        return _power(_clamp(squares - 2 * jnp.matmul(x, y.mT, precision="highest"), 0), 0.5)
    return _norm(x[..., :, None, :] - y[..., None, :, :], order, [-1])


def _deviation(x: jax.Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> jax.Array:
    lost = 1 if correction is None else correction
    return _power(jnp.var(x, tuple(dim) if dim and x.ndim else None, ddof=lost, keepdims=keepdim), 0.5)


@jax.custom_jvp
def _binary_losses(chances: jax.Array, targets: jax.Array) -> jax.Array:
    return -targets * _clamp(jnp.log(chances), -100) - (1 - targets) * _clamp(jnp.log1p(-chances), -100)


_binary_losses.defjvps(
    lambda change, _, chances, targets: change * (chances - targets) / _clamp(chances * (1 - chances), 1e-12),
    lambda change, _, chances, targets: -change * jax.scipy.special.logit(chances),
)


def _binary_cross_entropy(chances: jax.Array, targets: jax.Array, weight: Any = None, reduction: int = 1) -> jax.Array:
    losses = _binary_losses(chances, targets) * (1 if weight is None else weight)
    return (losses, losses.mean(), losses.sum())[reduction]


def _convolution(x: jax.Array, weight: jax.Array, bias: Any, *settings: Any) -> jax.Array:
    """torchax mixes up the groups of a transposed one."""
    *by_dim, is_transposed, extra, groups = settings
    strides, padding, dilation, extra = (np.broadcast_to(each, x.ndim - 2).tolist() for each in (*by_dim, extra))
    sides, spacing = [(each, each) for each in padding], None
    if is_transposed:
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(jax.lax.collapse(weight, 0, 2), tuple(range(2, x.ndim)))
        fronts = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) - padding
        sides, spacing = [*zip(fronts.tolist(), (fronts + extra).tolist(), strict=True)], strides
        strides = [1] * len(strides)
    y = jax.lax.conv_general_dilated(x, weight, strides, sides, spacing, dilation, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def _search_sorted(ordered: jax.Array, x: jax.Array, *, right: bool = False, side: Any = None, **options: Any) -> Any:
    if options.get("sorter") is not None:
        raise ValueError("a sorter is not implemented")
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    return search(ordered, x) if ordered.ndim == 1 else jnp.vectorize(search, signature="(n),(m)->(m)")(ordered, x)


def _adaptive_max_pool(x: jax.Array, sizes: Sequence[int]) -> tuple[jax.Array]:
    """Without the indices."""
    for dim, count in enumerate(sizes, x.ndim - len(sizes)):
        bounds = ((index * x.shape[dim] // count, -(-(index + 1) * x.shape[dim] // count)) for index in range(count))
        windows = [jax.lax.slice_in_dim(x, *each, axis=dim) for each in bounds]
        x = jnp.concatenate([jnp.take_along_axis(each, each.argmax(dim, keepdims=True), dim) for each in windows], dim)
    return (x,)


RANDOM: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.scaled_dot_product_attention.default: _attention,
}
"""Their first argument draws a random key."""

OWN: dict[Any, Callable[..., Any]] = {
    # Decomposed, the products would flatten rows with positions, and the passes could not tell them apart.
    aten.linear.default: _linear,
    aten.matmul.default: jnp.matmul,
    aten.einsum.default: lambda equation, operands, path=None: jnp.einsum(equation, *operands),
    aten.convolution.default: _convolution,
    aten.searchsorted.Tensor: _search_sorted,
    aten.embedding.default: _embedding,
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
    aten.abs.default: _abs,
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.hardtanh.default: _hardtanh,
    aten.leaky_relu.default: lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    aten.linalg_vector_norm.default: _norm,
    aten.cdist.default: _distances,
    aten._pdist_forward.default: lambda x, order=2: _distances(x, x, order, 2)[np.triu_indices(len(x), 1)],
    aten.std.correction: _deviation,
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    aten.adaptive_max_pool3d.default: _adaptive_max_pool,
    **dict.fromkeys([aten._to_copy.default, aten.clone.default, aten.alias.default], lambda x, **_: x),
}
