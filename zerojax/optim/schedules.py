"""Learning-rate schedules, as a factor on every group's peak rate."""

import math
import warnings

import jax
import jax.numpy as jnp
import optax

from zerojax.config.schema import RunConfig, ScheduleConfig


def run_schedule(config: ScheduleConfig, run: RunConfig) -> optax.Schedule:
    """`make_schedule`, with a warning if the decay would end at a step that nobody chose, or never begin."""
    if config.name != "constant" and not (config.total_steps or "steps" in run.model_fields_set):
        warnings.warn(
            f"the {config.name} schedule will end after {run.steps} steps, the default of "
            "run.steps; set schedule.total_steps to the length of your run",
            stacklevel=4,
        )
    elif config.total_steps and config.warmup_steps > config.total_steps:
        warnings.warn(
            f"the rate will still be warming up at schedule.total_steps {config.total_steps}; set "
            f"schedule.warmup_steps, which is {config.warmup_steps}, to fewer",
            stacklevel=4,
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
