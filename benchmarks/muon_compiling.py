"""What Muon adds to the time that a step takes to compile for eight H100s. It needs the GPU compiler, but no GPU.

    python benchmarks/muon_compiling.py [--rounds 3] [ROW...]

`adamw` and `muon` are the step of Llama 3.1 8B. `one-shape` is Muon on 24 matrices of 1024 x 1024, and `near-shapes`
on 24 of 1024 x 1024 to 1024 x 1208. Each figure is the median processor time of a plan in a new process, without the
imports. The exit status is 1 if `muon` takes more than 1.5 times as long as `adamw`.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax.numpy as jnp
import numpy as np

from zerojax.plan import plan
from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config


def llama(optimizer):
    config = trainer_config(
        ["llama3-8b", "batch.size=8", "model.remat=full", "data.path=packed.jsonl", f"optimizer.name={optimizer}"]
    )
    return plan_training(config, "h100-8")


def matrices(growth):
    def build():
        return {f"w{index}": jnp.zeros((1024, 1024 + growth * index)) for index in range(24)}

    def loss_fn(model, batch, key):
        return sum(jnp.sum(weight**2) for weight in model.values()) * batch.mean()

    config = {"zero": {"stage": 3}, "optimizer": {"rules": [{"match": "*", "use": "muon"}]}}
    return plan(build, loss_fn, config, batch=np.ones(8, np.float32), target="h100-8")


ROWS = {"adamw": (llama, "adamw"), "muon": (llama, "muon"), "one-shape": (matrices, 0), "near-shapes": (matrices, 8)}


def seconds(name):
    make_plan, argument = ROWS[name]
    before = os.times()
    result = make_plan(argument)
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    return sum(os.times()[:4]) - sum(before[:4])  # with the assembler, which is a child process


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(unknown)}")
    samples = {name: [] for name in options.rows or ROWS}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in [*samples] * options.rounds:
            samples[name].append(pool.submit(seconds, name).result())
            print(f"{name}: {samples[name][-1]:.1f} s", flush=True)
    medians = {name: statistics.median(each) for name, each in samples.items()}
    ratios = {}
    for name, base in (("muon", "adamw"), ("near-shapes", "one-shape")):
        if {name, base} <= medians.keys():
            ratios[name] = medians[name] / medians[base]
            print(f"{name} {medians[name]:.1f} s against {base} {medians[base]:.1f} s: {ratios[name]:.2f}x")
    return ratios.get("muon", 0) > 1.5


if __name__ == "__main__":
    sys.exit(main())
