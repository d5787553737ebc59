"""Attention in NumPy's float64, and problems to compare it on."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.common import normal
from zerojax.kernels.attention_mask import AttentionMask

einsum = functools.partial(np.einsum, optimize=True)


def attention_in_float64(q, k, v, visible, cotangent):
    """The output, and the gradients of q, k and v by the chain rule. `visible` is [rows, length, key_length]."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5
    q, k, v = np.float64(q), np.float64(k).repeat(group, axis=2), np.float64(v).repeat(group, axis=2)
    cotangent = np.float64(cotangent)
    weights = np.exp(scale * einsum("bqhd,bkhd->bhqk", q, k)) * visible[:, None]
    weights /= weights.sum(-1, keepdims=True)
    d_weights = einsum("bqhd,bkhd->bhqk", cotangent, v)
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))

    def summed_over_queries(factors, x):
        per_head = einsum("bhqk,bqhd->bkhd", factors, x)
        return per_head.reshape(*per_head.shape[:2], -1, group, x.shape[3]).sum(3)

    d_q = einsum("bhqk,bkhd->bqhd", d_scores, k)
    gradients = d_q, summed_over_queries(d_scores, q), summed_over_queries(weights, cotangent)
    return einsum("bhqk,bkhd->bqhd", weights, v), gradients


class Problem(NamedTuple):
    length: int
    key_length: int | None = None
    start: int = 0
    ids: str | None = None  # sorted or unsorted
    window: int | None = None
    causal: bool = True
    rows: int = 1
    heads: int = 1
    kv_heads: int = 1
    width: int = 8
    dtype: str = "float32"

    def __str__(self):
        return "-".join(f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults.get(k))

    def arrays(self):
        """The queries, keys, values and cotangent."""
        wide = self.rows, self.length, self.heads, self.width
        narrow = self.rows, self.key_length or self.length, self.kv_heads, self.width
        return [x.astype(jnp.dtype(self.dtype)) for x in normal(0, q=wide, k=narrow, v=narrow, w=wide).values()]

    def segments(self):
        if not self.ids:
            return None
        key_length = self.key_length or self.length
        ids = np.cumsum(np.random.default_rng(0).random((self.rows, key_length)) < 4 / key_length, 1, np.int32)
        return ids[:, self.start : self.start + self.length] % (n := 2 if self.ids == "unsorted" else 99), ids % n

    def visible(self):
        back = self.start + np.arange(self.length)[:, None] - np.arange(self.key_length or self.length)
        visible = (((back >= 0) | (not self.causal)) & (abs(back) < (self.window or np.inf)))[None]
        return visible & (ids[0][:, :, None] == ids[1][:, None]) if (ids := self.segments()) else visible

    def results(self, attend):
        """The outputs and the gradients that `attend` gives, with the mask's arrays unknown to the compiler."""

        @jax.jit
        def run(q, k, v, cotangent, start, segments):
            mask = AttentionMask(start, segments, self.window, is_causal=self.causal)
            outputs, pull_back = jax.vjp(lambda *arrays: attend(*arrays, mask), q, k, v)
            return outputs, pull_back(cotangent)

        return run(*self.arrays(), self.start, self.segments())

    def check(self, attend, expected=None):
        """Compares each position by itself, so that one wrong block shows."""
        q, k, v, cotangent = self.arrays()
        expected = expected or attention_in_float64(q, k, v, self.visible(), cotangent)
        tolerance = 2e-5 if self.dtype == "float32" else 0.02
        pairs = zip(jax.tree.leaves(self.results(attend)), jax.tree.leaves(expected), strict=True)
        for name, (actual, exact) in zip(("outputs", "d_queries", "d_keys", "d_values"), pairs, strict=True):
            assert actual.dtype == self.dtype, name
            error, size = (np.linalg.norm(x, axis=3) for x in (np.float64(actual) - exact, exact))
            assert (error <= tolerance * (size + 3 * size.mean())).all(), (name, error.max())
