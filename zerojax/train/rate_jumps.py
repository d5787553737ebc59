"""Warns when the settings of a resumed run make its learning rate jump."""

import logging
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from zerojax.checkpoint import Manifest
from zerojax.config.differences import changed_keys
from zerojax.config.schema import ScheduleConfig
from zerojax.errors import format_list
from zerojax.optim.schedules import make_schedule

_TOLERATED_RATIO = 1.5
_log = logging.getLogger("zerojax")


def warn_of_rate_jump(manifest: Manifest, settings: Mapping[str, Any]) -> None:
    """`settings` is the new config as JSON."""
    saved, updates = manifest.config, manifest.updates
    changes = [
        change for change in changed_keys(saved, settings) if change.is_in("optimizer.lr", "schedule", "run.steps")
    ]
    if not changes or not updates:
        return
    last, planned, new = _rate(saved, updates - 1), _rate(saved, updates), _rate(settings, updates)
    # A rate between the last one and the one that was to come is no jump, however steep the old schedule is there.
    if min(last, planned) / _TOLERATED_RATIO <= new <= max(last, planned) * _TOLERATED_RATIO:
        return
    size = f", {new / last:,.1f} times as high" if new > last > 0 else ""
    fix = "if that is not intended, restore those settings"
    ends_with_the_run = settings["schedule"]["name"] != "constant" and not settings["schedule"]["total_steps"]
    if ends_with_the_run and any(change.key == "run.steps" for change in changes):
        fix = (
            f"the decay now ends at the new run.steps. To keep the old decay, set schedule.total_steps={_end(saved)}; "
            "to go on at a rate of your choice, set schedule.name=constant and optimizer.lr"
        )
    _log.warning(
        "the learning rate jumps from %.3g to %.3g at step %d%s (%s); %s",
        *(last, new, manifest.step + 1, size, format_list(map(str, changes)), fix),
    )


def _rate(config: Mapping[str, Any], updates: int) -> float:
    schedule = ScheduleConfig.model_construct(**config["schedule"])
    return config["optimizer"]["lr"] * float(make_schedule(schedule, config["run"]["steps"])(jnp.asarray(updates)))


def _end(config: Mapping[str, Any]) -> int:
    return config["schedule"]["total_steps"] or config["run"]["steps"]
