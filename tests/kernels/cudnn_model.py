"""A stand-in for cuDNN's attention in NumPy, which reads the operands of JAX's two primitives as cuDNN does.

It addresses packed documents by their offsets in the flat buffers. Whatever cuDNN need not write is NaN.
"""

import collections
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused


def install(monkeypatch):
    """Returns a counter of the pairs of queries and keys that forward calls score, and of calls with a bias."""
    work = collections.Counter()

    def forward(*operands, is_training, **options):
        (rows, length, heads, _), offsets = operands[0].shape, operands[6]
        slots = offsets.shape[1] - 1 if offsets.size else 1
        log_sums = jax.ShapeDtypeStruct((rows * slots, heads, length), np.float32)
        shapes = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype), log_sums
        return jax.pure_callback(functools.partial(_forward, work, shapes, options), shapes, *operands)

    def backward(*operands, **options):
        return jax.pure_callback(
            functools.partial(_backward, options), operands[: 3 + options["variadic_args"][1]], *operands
        )

    monkeypatch.setattr(fused, "_dot_product_attention_fwd_p", types.SimpleNamespace(bind=forward))
    monkeypatch.setattr(fused, "_dot_product_attention_bwd_p", types.SimpleNamespace(bind=backward))
    monkeypatch.setattr(fused, "get_large_negative_number", lambda dtype: jnp.asarray(-(2**15), dtype))
    return work


def _sequences(operands, options):
    """For each: its number, functions that view its queries and its keys in a buffer, and its scores."""
    queries, keys, _, bias, q_lengths, k_lengths, q_offsets, k_offsets = operands[:8]
    kind, window = options["mask_type"].name, options["sliding_window_length"]
    assert options["variadic_args"][0] == bool(bias.size)
    assert ("PADDING" in kind) == bool(q_lengths.size)
    assert "CAUSAL" in kind or window is None
    assert not bias.size or bias.shape[2] % 2 == bias.shape[3] % 2 == 0

    def view(number, lengths, offsets, buffer):
        count = lengths.ravel()[number] if lengths.size else buffer.shape[1]
        assert count <= buffer.shape[1]
        if not offsets.size:
            assert count > 0
            return buffer[number, :count]
        first, size = offsets.ravel()[number], count * buffer[0, 0].size
        assert first + size <= offsets.ravel()[number + 1] <= buffer.size
        return buffer.reshape(-1)[first : first + size].reshape(count, *buffer.shape[2:])

    for number in range(q_lengths.size or len(queries)):
        of_queries = functools.partial(view, number, q_lengths, q_offsets)
        of_keys = functools.partial(view, number, k_lengths, k_offsets)
        q, k = of_queries(queries), np.repeat(of_keys(keys), queries.shape[2] // keys.shape[2], 1)
        if len(q):
            back = np.arange(len(q))[:, None] - np.arange(len(k))
            is_scored = ((back >= 0) | ("CAUSAL" not in kind)) & (back < (window or np.inf))
            scores = options["scale"] * np.einsum("qhd,khd->hqk", q, k)
            scores += bias[number % len(bias), :, : len(q), : len(k)] if bias.size else 0
            yield number, of_queries, of_keys, np.where(is_scored, scores, -np.inf)


def _wide(operands):
    return [np.asarray(x) if x.dtype == np.int32 else np.asarray(x, np.float64, "C") for x in operands]


def _forward(work, shapes, options, *operands):
    operands = _wide(operands)
    values = operands[2]
    outputs, log_sums = (np.full(like.shape, np.nan) for like in shapes)
    work["calls with a bias"] += bool(operands[3].size)
    for number, of_queries, of_keys, scores in _sequences(operands, options):
        work["pairs"] += np.isfinite(scores[0]).sum()
        own = log_sums[number, :, : scores.shape[1]] = np.logaddexp.reduce(scores, axis=2)
        repeated = np.repeat(of_keys(values), len(scores) // values.shape[2], 1)
        of_queries(outputs)[:] = np.einsum("hqk,khd->qhd", np.exp(scores - own[..., None]), repeated)
    return outputs.astype(shapes[0].dtype), log_sums.astype(np.float32)


def _backward(options, *operands):
    dtype, operands = operands[0].dtype, _wide(operands)
    (queries, keys, values), (log_sums, outputs, d_outputs) = operands[:3], operands[10:]
    d_queries, d_keys, d_values = (np.full(x.shape, np.nan) for x in operands[:3])
    group, d_bias = queries.shape[2] // keys.shape[2], [np.zeros(operands[3].shape)] * options["variadic_args"][1]
    for number, of_queries, of_keys, scores in _sequences(operands, options):
        q, o, d_o = map(of_queries, (queries, outputs, d_outputs))
        k, v = (np.repeat(of_keys(x), group, 1) for x in (keys, values))
        weights = np.exp(scores - log_sums[number, :, : len(q), None])
        d_scores = options["scale"] * weights * (np.einsum("qhd,khd->hqk", d_o, v) - (o * d_o).sum(2).T[..., None])
        d_bias = [total + d_scores / options["scale"] for total in d_bias]
        of_queries(d_queries)[:] = np.einsum("hqk,khd->qhd", d_scores, k)
        for total, left, right in ((d_keys, d_scores, q), (d_values, weights, d_o)):
            by_head = np.einsum("hqk,qhd->khd", left, right)
            of_keys(total)[:] = by_head.reshape(len(k), -1, group, k.shape[2]).sum(2)
    return tuple(x.astype(dtype) for x in (d_queries, d_keys, d_values, *d_bias))
