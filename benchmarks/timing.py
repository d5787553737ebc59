"""Times peers in turn, so that a busy moment on the machine falls on all of them."""

import json
import os
import statistics
import time
from pathlib import Path

import jax


def compare(calls, *, processor_time=False, rounds=40):
    """The median seconds of each call in `{name: call}`, after one call to compile it."""
    clock = time.process_time if processor_time else time.perf_counter
    samples = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = clock()
            jax.block_until_ready(call())
            samples[name].append(clock() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def record(name, ours, theirs, ratio, target=None):
    """Adds a row to the table of benchmarks/gpu.sh, if that started this process."""
    if path := os.environ.get("ZEROJAX_RESULTS"):
        row = {"name": name, "ours": ours, "theirs": theirs, "ratio": ratio, "target": target}
        row = {key: value for key, value in row.items() if value is not None}
        with Path(path).open("a") as file:
            file.write(json.dumps(row) + "\n")
