"""Each kernel's trial at the sizes of a large model, on all of this process's devices."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from zerojax.check.results import Checks, Result, unavailable
from zerojax.compiler.options import compiler_options
from zerojax.config.schema import CompilerConfig, PrecisionConfig
from zerojax.engine.precision import check_float8
from zerojax.errors import ConfigError
from zerojax.kernels import attention_kernels, attention_xla
from zerojax.kernels.attention_mask import AttentionMask
from zerojax.kernels.cross_entropy import cross_entropy
from zerojax.kernels.float8 import Float8Trial
from zerojax.kernels.gpus import compute_capability, half_dtype
from zerojax.kernels.grouped import grouped_trial
from zerojax.kernels.grouped_float8 import float8_trial
from zerojax.kernels.norm_backends import lack_of_triton, norm_trial
from zerojax.kernels.selection import KernelSelection, kernel_platform
from zerojax.kernels.symmetric import symmetric_trial
from zerojax.kernels.trials import Sample, Trial, normal, run_trial

_LENGTH, _HEAD_WIDTH = 2048, 128
_PACKED: Any = AttentionMask(segments=(None, None))  # type: ignore[arg-type]
_MASKS = {  # with the length of the queries
    "causal": (AttentionMask(), _LENGTH),
    "packed": (_PACKED, _LENGTH),
    "packed chunk with a window": (_PACKED._replace(window=700), _LENGTH // 2),
}


def kernel_checks() -> Checks:
    """CPUs interpret the TPU's kernels, in float32, where the least error shows."""
    platform, capability = kernel_platform(), compute_capability()
    dtype = jnp.dtype("float32" if platform == "cpu" else half_dtype(capability))
    lack_of_tpus = "needs TPUs, or CPUs to interpret it" if platform == "gpu" else None
    lack_of_hopper = None if capability == 9.0 else "needs Hopper GPUs, such as H100s"
    checks: Checks = {}

    def add(name: str, lack: str | None, make_trial: Any, *arguments: Any, **settings: Any) -> None:
        checks[name] = unavailable(lack) if lack else lambda: _result(make_trial(*arguments, **settings))

    like: Any = jax.ShapeDtypeStruct((1, _LENGTH, 1, _HEAD_WIDTH), dtype)
    lack_of_cudnn = attention_kernels.lack_on_gpus(like, like, AttentionMask(), capability)
    for kernel, lack in (("splash", lack_of_tpus), ("cuDNN", lack_of_cudnn)):
        for case, (mask, length) in {"": _MASKS["causal"]}.items() if lack else _MASKS.items():
            add(f"{kernel} attention, {case}".rstrip(", "), lack, _attention_trial, mask, length, dtype)
    add("plain attention", None, _PlainAttentionTrial, dtype=dtype)

    shard = (4096, 14336), jnp.dtype("float32"), 2.0
    lack_of_mosaic = None if capability >= 9.0 else "needs NVIDIA's GPUs from Hopper on"
    lack_of_ampere = None if capability >= 8.0 else "needs NVIDIA's GPUs from Ampere on"
    lack_for_triton = lack_of_ampere or (lack_of_triton() and "needs the triton extra")
    add("Pallas norm", lack_of_tpus, norm_trial, "norm_tpu", *shard, interpret=platform == "cpu")
    add("Mosaic norm", lack_of_mosaic, norm_trial, "norm_gpu", *shard)
    add("Triton norm", lack_for_triton, norm_trial, "norm_triton", *shard)
    add("Mosaic symmetric product", lack_of_hopper, symmetric_trial, (4096, 4096), jnp.dtype("float16"))
    for kernel, lack in (("mosaic", lack_of_hopper), ("ragged_dot", lack_of_tpus), ("loop", None)):
        trial = grouped_trial(kernel, (128, 2048, 768), dtype)
        add(trial.name, lack, dataclasses.replace, trial)
    add("float8 product", _lack_of_float8(capability), Float8Trial, dtype=dtype)
    trial = float8_trial("mosaic", (128, 2048, 768), dtype)
    add(trial.name, lack_of_hopper, dataclasses.replace, trial)
    add("tiled loss", None, _LossTrial, dtype=dtype)
    return checks


def _result(trial: Trial) -> Result:
    platform, devices = kernel_platform(), jax.local_devices()
    options = compiler_options(CompilerConfig(), platform)
    fault, error, seconds = run_trial(trial, devices[:1] if platform == "cpu" else devices, options, is_timed=True)
    detail = f"{trial.dtype}, interpreted" if platform == "cpu" and trial.is_hand_written else str(trial.dtype)
    speed = {"ms": 1000 * seconds[0], "ms_plain": 1000 * seconds[1]} if seconds else {}
    return Result("wrong" if fault else "right", fault or detail, error if error != math.inf else None, speed)


def _attention_trial(mask: AttentionMask, length: int, dtype: np.dtype) -> Trial:
    """In float32, heads of half the width get the largest blocks."""
    width = _HEAD_WIDTH * 2 // dtype.itemsize
    queries, keys = (jax.ShapeDtypeStruct((8, *dims, width), dtype) for dims in ((length, 32), (_LENGTH, 8)))
    with KernelSelection("interpret" if kernel_platform() == "cpu" else "auto").in_force():
        return attention_kernels.choose(queries, keys, mask)[2]  # type: ignore[arg-type]


def _lack_of_float8(capability: float) -> str | None:
    try:
        check_float8(PrecisionConfig(float8=True), jax.local_devices()[0].device_kind, capability)
    except ConfigError:
        return "needs devices that multiply in float8"
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PlainAttentionTrial(Trial):
    """The reference of the other trials of attention, against JAX's own, which holds all the scores."""

    name: str = "plain attention"
    is_hand_written: bool = False

    operands = "queries", "keys", "values"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        yield tuple(normal(random, (1, _LENGTH, heads, 64), self.dtype) for heads in (2, 1, 1))

    def kernel(self, *arguments: Any) -> jax.Array:
        return functools.partial(attention_xla.attend, mask=AttentionMask())(*arguments)

    def plain(self, *arguments: Any) -> jax.Array:
        return jax.nn.dot_product_attention(*arguments, is_causal=True, implementation="xla")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _LossTrial(Trial):
    name: str = "tiled loss"
    is_hand_written: bool = False

    operands = "hidden states", "head"

    def samples(self, random: np.random.Generator) -> Iterator[Sample]:
        hidden, head = normal(random, (1, _LENGTH, 64), np.float32) / 8, normal(random, (64, 4096), self.dtype)
        yield hidden.astype(self.dtype), head, random.integers(4096, size=(1, _LENGTH), dtype=np.int32)

    def kernel(self, *arguments: Any) -> jax.Array:
        hidden, head, targets = arguments
        return cross_entropy(hidden, head, targets, jnp.ones(targets.shape))

    def plain(self, *arguments: Any) -> jax.Array:
        hidden, head, targets = arguments
        return optax.softmax_cross_entropy_with_integer_labels(jnp.float32(hidden @ head), targets).sum()
