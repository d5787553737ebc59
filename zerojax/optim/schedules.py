"""Learning-rate schedules, as a factor on every group's peak rate."""

import optax

from zerojax.config.schema import ScheduleConfig


def make_schedule(config: ScheduleConfig, run_steps: int) -> optax.Schedule:
    """The factor at each count of applied updates, from 0: a linear warm-up from zero, then the decay."""
    total = config.total_steps or run_steps
    after_warmup = max(1, total - config.warmup_steps)
    if config.name == "constant":
        rest = optax.constant_schedule(1.0)
    elif config.name == "cosine":
        rest = optax.cosine_decay_schedule(1.0, after_warmup, config.final_scale)
    else:
        decay = after_warmup if config.name == "linear" else min(after_warmup, round(config.decay_fraction * total))
        rest = optax.linear_schedule(1.0, config.final_scale, decay, transition_begin=after_warmup - decay)
    if not config.warmup_steps:
        return rest
    return optax.join_schedules([optax.linear_schedule(0.0, 1.0, config.warmup_steps), rest], [config.warmup_steps])
