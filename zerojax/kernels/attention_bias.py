"""Attention with a bias that all the rows share, such as one for relative positions. Only cuDNN has a kernel for it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.kernels import cudnn
from zerojax.kernels.attention_kernels import lack_on_gpus
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.gpus import compute_capability
from zerojax.kernels.selection import kernel_platform, permits, stand_in
from zerojax.kernels.trials import Sample, Trial, normal, shortened
from zerojax.sharding.axes import Dim
from zerojax.sharding.hints import can_run_per_shard, map_shards, shard_count

_LARGEST_BIAS = 2**28  # elements. cuDNN takes it whole, and gives its gradient whole
_TRIAL_BLOCK = 256  # positions


def takes(queries: Any, keys: Any, mask: AttentionMask) -> bool:
    """Whether these devices have the kernel for arrays of such shapes, and it has passed its trial."""
    (rows, length, heads, width), (_, key_length, kv_heads, _) = queries.shape, keys.shape
    if stand_in.value or kernel_platform() == "tpu" or lack_on_gpus(queries, keys, mask, compute_capability()):
        return False
    is_plain = length == key_length if mask.is_causal else not mask.window
    divides = can_run_per_shard(queries) and shard_count(Dim.LENGTH) == 1 and kv_heads % shard_count(Dim.HEADS) == 0
    if not (is_plain and divides and heads * length * key_length <= _LARGEST_BIAS):
        return False
    short, short_keys = shortened(length, _TRIAL_BLOCK), shortened(key_length, _TRIAL_BLOCK)
    trial = BiasTrial(
        name="cuDNN attention with a bias",
        dtype=queries.dtype,
        queries=(min(rows, 2), short, min(kv_heads, 2) * min(heads // kv_heads, 2), width),
        keys=(min(rows, 2), short_keys, min(kv_heads, 2), width),
        mask=mask._replace(window=mask.window and min(mask.window, short_keys // 2)),
    )
    return permits(trial)


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array, mask: AttentionMask) -> jax.Array:
    """As `causal_attention`, with a `bias` [heads, length, key_length] added to the scaled scores."""
    by_head = Dim.ROWS, None, Dim.HEADS
    on_a_device = functools.partial(_attend, cudnn.Pattern(mask.is_causal, mask.window))
    return map_shards(on_a_device, [by_head, by_head, by_head, (Dim.HEADS,)], by_head)(queries, keys, values, bias)


def _forward(pattern: cudnn.Pattern, *arrays: jax.Array) -> tuple[jax.Array, Any]:
    queries, keys, values, bias = arrays
    results, _ = cudnn.forward((queries,), (keys, values), pattern._replace(bias=bias))
    return results[0], ((queries, *results), (keys, values), bias)


def _backward(pattern: cudnn.Pattern, residuals: Any, d_outputs: jax.Array) -> tuple[jax.Array, ...]:
    by_query, by_key, bias = residuals
    (d_queries, d_bias), d_by_key = cudnn.backward((*by_query, d_outputs), by_key, pattern._replace(bias=bias))
    return d_queries, *d_by_key, d_bias


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_attend.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BiasTrial(Trial):
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    mask: AttentionMask

    operands = "queries", "keys", "values", "bias"
    cost = "which runs in tiles, writes their scores to memory and computes them twice"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        bias = self.queries[2], self.queries[1], self.keys[1]
        yield tuple(normal(random, shape, self.dtype) for shape in (self.queries, self.keys, self.keys, bias))

    def kernel(self, *arguments: Any) -> jax.Array:
        return _attend(cudnn.Pattern(self.mask.is_causal, self.mask.window), *arguments)

    def plain(self, *arguments: Any) -> jax.Array:
        queries, keys, values, bias = arguments
        visible = self.mask.mask(*bias.shape[1:])[:, None]
        return jax.nn.dot_product_attention(queries, keys, values, bias[None], jnp.asarray(visible))
