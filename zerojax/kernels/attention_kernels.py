"""Chooses attention's kernel for one device's arrays: splash on TPUs, and cuDNN on the GPUs that have it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zerojax.compiler.options import is_deterministic
from zerojax.kernels import attention_gpu, attention_xla
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.gpus import compute_capability
from zerojax.kernels.selection import is_interpreted, kernel_platform, note, permits
from zerojax.kernels.trials import Sample, Trial, normal, shortened
from zerojax.sharding.hints import can_run_per_shard

_LARGEST_BLOCK = 1024  # positions, in either kernel


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, mask: AttentionMask) -> jax.Array:
    """Computes `causal_attention` on one device, with a kernel if one applies and passes its trial."""
    if has_kernel(queries, keys, mask):
        function, settings, trial = choose(queries, keys, mask)
        if permits(trial):
            return function(queries, keys, values, mask, **settings)
    return attention_xla.attend(queries, keys, values, mask)


def has_kernel(queries: jax.Array, keys: jax.Array, mask: AttentionMask) -> bool:
    """Whether the current devices have a kernel for such arrays. If an accelerator has none, the summary says why."""
    if (platform := kernel_platform()) == "tpu":
        lack = lack_on_tpus(queries, keys) if can_run_per_shard(queries) else "its rows do not divide among the devices"
    else:
        lack = lack_on_gpus(queries, keys, mask, compute_capability())
    if lack and platform != "cpu":
        note(f"attention takes the plain path, since {lack}")
    return not lack


def lack_on_tpus(queries: jax.Array, keys: jax.Array) -> str | None:
    """Why splash does not take such arrays, if it does not."""
    if queries.dtype not in (jnp.bfloat16, jnp.float32):
        return f"splash takes bfloat16 or float32, not {queries.dtype}"
    odd = [x.shape[1] for x in (queries, keys) if x.shape[1] % 128]
    return f"splash takes lengths that are multiples of 128, not {odd[0]}" if odd else None


def lack_on_gpus(queries: jax.Array, keys: jax.Array, mask: AttentionMask, capability: float) -> str | None:
    """Why cuDNN does not take such arrays on such GPUs, if it does not."""
    if capability < 8.0:
        return "cuDNN's attention needs NVIDIA's GPUs from Ampere on"
    if queries.dtype not in (jnp.bfloat16, jnp.float16):
        return f"cuDNN takes bfloat16 or float16, not {queries.dtype}"
    if mask.soft_cap:
        return "cuDNN takes no soft cap"
    width, widest = queries.shape[3], 256 if int(capability) == 9 else 128
    if width % 8 or width > widest:
        return f"cuDNN takes head widths that are multiples of 8, up to {widest} here, not {width}"
    if int(capability) == 10 and is_deterministic() and (mask.segments or mask.window):
        return "cuDNN has no deterministic kernel for packed rows or windows on these GPUs"
    odd = [x.shape[1] for x in (queries, keys) if x.shape[1] % 2]
    return f"cuDNN takes even lengths, not {odd[0]}" if odd else None


def choose(
    queries: jax.Array, keys: jax.Array, mask: AttentionMask
) -> tuple[Callable[..., jax.Array], dict[str, Any], "AttentionTrial"]:
    """The kernel for arrays that have one, its settings, and the trial that it has to pass."""
    (rows, length, heads, head_width), (_, key_length, kv_heads, _) = queries.shape, keys.shape
    function: Callable[..., jax.Array]
    if kernel_platform() == "tpu":
        from zerojax.kernels import attention_tpu  # Pallas takes a while to import

        name, function, settings = "splash attention", attention_tpu.attend, {"interpret": is_interpreted()}
        length, tried = attention_tpu.blocks_for(queries, keys).band, dict[str, Any](settings)
    else:
        name, function = "cuDNN attention", attention_gpu.attend
        settings = attention_gpu.settings_for(queries, keys, compute_capability(), is_deterministic=is_deterministic())
        tried = settings | {"heads_at_once": settings["heads_at_once"] and 1}
    short, short_keys = shortened(length, _LARGEST_BLOCK), shortened(key_length, _LARGEST_BLOCK)
    if length < key_length and short >= short_keys:  # a chunk stays one
        short_keys += _LARGEST_BLOCK
    window = mask.window if mask.window and mask.window < key_length else None
    trial = AttentionTrial(
        name=name,
        dtype=queries.dtype,
        function=function,
        settings=tuple(tried.items()),
        queries=(min(rows, 2), short, min(kv_heads, 2) * min(heads // kv_heads, 2), head_width),
        keys=(min(rows, 2), short_keys, min(kv_heads, 2), head_width),
        mask=AttentionMask(0, None, window and min(window, short_keys // 2), True, mask.is_causal, mask.soft_cap),
        is_packed=mask.segments is not None,
    )
    return function, settings, trial


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionTrial(Trial):
    function: Callable[..., jax.Array]
    settings: tuple[tuple[str, Any], ...]
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    mask: AttentionMask  # without its arrays
    is_packed: bool

    operands = "queries", "keys", "values"
    cost = "which is slower, since it writes each block's scores to memory and computes them twice"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        """Packed rows have a few documents, more than cuDNN takes in a call, or ids that are not sorted."""
        arrays = [normal(random, shape, self.dtype) for shape in (self.queries, self.keys, self.keys)]
        rows, key_length = self.keys[:2]
        start = np.int32(max(0, key_length - self.queries[1]))
        few, many = (np.cumsum(random.random((rows, key_length)) < odds, 1, np.int32) for odds in (2 / key_length, 0.1))
        for ids in (few, many, many % 3) if self.is_packed else (few,):
            yield *arrays, start, ids

    def kernel(self, *arguments: Any) -> jax.Array:
        return self.function(*arguments[:3], self._mask(*arguments[3:]), **dict(self.settings))

    def plain(self, *arguments: Any) -> jax.Array:
        queries, keys, values, start, ids = arguments
        return attention_xla.attend(queries, keys, values, self._mask(start, ids))

    def _mask(self, start: jax.Array, ids: jax.Array) -> AttentionMask:
        return self.mask._replace(segments=(ids, ids) if self.is_packed else None).for_queries(start, self.queries[1])
