"""The compute dtype, and float16's loss scale, which grows so that small gradients survive and halves on overflow."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from zerojax.config.schema import LossScaleConfig, PrecisionConfig
from zerojax.errors import ConfigError
from zerojax.kernels.gpus import compute_capability, half_dtype
from zerojax.params.trees import Arrays
from zerojax.sharding.mesh import platform_of

_LARGEST = 2.0**64  # a loss with no gradient would otherwise double it until it is infinite
_MOST_TERMS = {"bfloat16": 16, "float16": 128}  # up to here, a sum of equal terms is off by less than 1% on average
_FLOAT16_SUM_SCALE = 256


def compute_dtype(config: PrecisionConfig, mesh: Mesh) -> np.dtype:
    automatic = {"cpu": "float32", "gpu": half_dtype(compute_capability(mesh))}.get(platform_of(mesh), "bfloat16")
    return jnp.dtype(automatic if config.compute == "auto" else config.compute)


def check_float8(config: PrecisionConfig, kind: str, capability: float) -> None:
    """Raises if float8 is asked of a `kind` of device that cannot multiply in it. CPUs emulate it."""
    if config.float8 and not (kind == "cpu" or capability >= 8.9 or re.match(r"TPU ?v?7", kind)):
        raise ConfigError(
            f"precision.float8 needs hardware with float8 products, and {kind} has none; use NVIDIA GPUs of compute "
            "capability 8.9 or later, such as the L4, H100 or B200, or set precision.float8 to false"
        )


def check_accumulator(config: PrecisionConfig, terms: int) -> None:
    if terms > (most := _MOST_TERMS.get(config.accumulate, terms)):
        raise ConfigError(
            f"precision.accumulate {config.accumulate} adds up at most {most} microbatches to within 1%, and a step "
            f"has {terms}, counting each sequence chunk; set it to float32, or lower batch.microbatches"
        )


def float16_sum_factor(count: jax.Array) -> jax.Array:
    """Keeps a float16 accumulator in range without a loss scale: it holds the mean gradient times 256 at most."""
    return _FLOAT16_SUM_SCALE / jnp.maximum(count, _FLOAT16_SUM_SCALE)


def first_scale(config: LossScaleConfig) -> Arrays:
    """A static scale has no state, so the config decides it even after a checkpoint is loaded."""
    if not config.dynamic:
        return {}
    return {"scale": jnp.float32(config.initial), "clean_steps": jnp.int32(0), "patience": _steps(config.hysteresis)}


def next_scale(
    config: LossScaleConfig, state: Arrays, overflowed: jax.Array, applied: jax.Array
) -> tuple[Arrays, jax.Array]:
    """The state after a step, and whether the step overflowed at a scale that can still fall."""
    if not state:
        return state, jnp.bool_(False)
    scale, clean_steps, patience = state["scale"], state["clean_steps"] + applied, state["patience"]
    grows, shrinks = clean_steps >= _steps(config.window), overflowed & (patience <= 1)
    refills = grows | (applied & config.refill_each_step)
    grown = jnp.where(grows, jnp.minimum(2 * scale, _LARGEST), scale)
    after = {
        "scale": jnp.where(shrinks, jnp.maximum(scale / 2, config.minimum), grown),
        "clean_steps": jnp.where(grows | overflowed, 0, clean_steps),
        "patience": jnp.where(refills, _steps(config.hysteresis), jnp.maximum(patience - overflowed, 1)),
    }
    return after, overflowed & (scale > config.minimum)


def _steps(count: int) -> jax.Array:
    return jnp.int32(min(count, np.iinfo(np.int32).max))
