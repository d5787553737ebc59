"""Learning-rate schedules, as a factor on every group's peak rate."""

import math

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import RunConfig, ScheduleConfig
from zerojax.errors import ConfigError


def run_schedule(config: ScheduleConfig, run: RunConfig) -> optax.Schedule:
    """`make_schedule`, unless the decay would end at a step that nobody chose, or before it begins."""
    if config.name != "constant":
        if not (config.total_steps or "steps" in run.model_fields_set):
            raise ConfigError(
                f"schedule.name {config.name} needs to know where its decay ends; set schedule.total_steps to the "
                "number of steps in your run"
            )
        if config.total_steps and config.warmup_steps > config.total_steps:
            raise ConfigError(
                f"schedule.total_steps {config.total_steps} includes the warm-up, and schedule.warmup_steps is "
                f"{config.warmup_steps}; shorten the warm-up, or raise the total"
            )
    return make_schedule(config, run.steps)


def make_schedule(config: ScheduleConfig, run_steps: int) -> optax.Schedule:
    """The factor at each count of applied updates, from 0: the delay, the warm-up, then the decay."""
    # Floats, since a length may be beyond the 32 bits of JAX's integers.
    warmup, total, delay, offset = map(
        float, (config.warmup_steps, config.total_steps or run_steps, config.delay_steps, config.decay_offset)
    )
    after_warmup = max(1, total - warmup)
    if config.name == "constant":
        rest = optax.constant_schedule(1.0)
    elif config.name == "cosine":
        rest = optax.cosine_decay_schedule(1.0, after_warmup, config.final_scale)
    else:
        decay = after_warmup if config.name == "linear" else min(after_warmup, round(config.decay_fraction * total, 0))
        rest = optax.linear_schedule(1.0, config.final_scale, decay, transition_begin=after_warmup - decay)

    def schedule(count: jax.Array) -> jax.Array:
        k = jnp.maximum(count - delay, 0)
        done = jnp.log1p(k) / math.log(max(warmup, 2)) if config.warmup_shape == "log" else k / max(warmup, 1)
        rising = config.start_scale + (1 - config.start_scale) * done
        factor = jnp.where(k < warmup, rising, rest(k - warmup + offset))
        return factor if config.delay_scale is None else jnp.where(count < delay, config.delay_scale, factor)

    return schedule
