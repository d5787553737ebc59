"""Resident memory and compilations over 5,000 steps of the trainer, with its checkpoints and evaluations.

python benchmarks/long_run.py
"""

import os
import tempfile
import threading
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import jax

from zerojax.train import train

STEPS = 5000
SMALL = ["model.layers=1", "model.width=16", "data.sequence_length=16", "batch.size=4", "zero.min_shard_size=0"]


def main():
    compiled, resident, done = [], {}, threading.Event()

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details.get("fun_name"))

    def watch(log):
        while not done.wait(0.2):
            if log.exists() and (step := log.read_bytes().count(b"\n")) < STEPS:
                resident[step // 500] = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
                    "SC_PAGE_SIZE"
                )

    jax.monitoring.register_event_duration_secs_listener(listen)
    with tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=watch, args=[Path(folder) / "metrics.jsonl"], daemon=True).start()
        train(*SMALL, f"run.steps={STEPS}", f"run.dir={folder}", "eval.max_rows=8", "sample.tokens=0")
        done.set()
    print("MiB resident, every 500 steps:", [size >> 20 for size in resident.values()])
    print(f"the step compiled {compiled.count('jit(step)')} time, the evaluation {compiled.count('jit(evaluate)')}")


if __name__ == "__main__":
    main()
