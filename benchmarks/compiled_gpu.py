"""Memory of Llama 3.1 8B with full remat, compiled for GPUs. It needs the gpu-compiler extra and libcuda, but no GPU.

    python benchmarks/compiled_gpu.py [ROW...]

The rows hold packed documents of 8192 tokens, unless they say otherwise. `no-options` is the same step without the
engine's compiler options. MaxText 0.2.7, compiled the same way, takes 21.71 GiB, or 22.70 at optimization level O1.
The exit status is 1 if a row misses a target.
"""

import os
import re
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

BASE = ["llama3-8b", "batch.size=8", "data.path=packed.jsonl", "layers.remat=full"]
NO_OPTIONS = {"compiler.options": {"optimization_level": None, "xla_gpu_all_gather_combine_threshold_bytes": None}}
WINDOW = ["model.architecture=mistral", "model.sliding_window=4096", "model.rope_scaling=null"]
STAGES = ["pipeline.stages=4", "batch.size=16", "batch.microbatches=8"]
OFFLOAD = ["batch.size=1", "zero.offload_optimizer=true", "zero.offload_params=true"]
MOST_WAITING = 0.03  # of the modelled time, for the transfers of weights and gradients
ROWS = {  # the target, the settings, and the most GiB if the row has targets
    "adamw": ("h100-8", [], 18),
    "muon": ("h100-8", ["optimizer.name=muon"], 14.5),
    "window": ("h100-8", WINDOW, 18),
    "unpacked": ("h100-8", ["data.path=null"], 18),
    "no-options": ("h100-8", [NO_OPTIONS], None),
    "float8": ("h100-8", ["precision.float8=true"], None),
    "stages": ("h100-8", STAGES, None),
    "offload": ("h100-1", OFFLOAD, None),
    "deterministic": ("h100-8", ["compiler.deterministic=true"], None),
    "a100": ("a100-8", [], None),
    "70b": ("h100-64", ["llama3-70b", "batch.size=64"], None),
    "70b-all-axes": ("h100-64", ["llama3-70b-h100", "batch.size=128"], None),
}


def misses(result, most):
    if result.bytes_per_device > most * 2**30:
        yield f"takes more than {most} GiB"
    if sum(result.timeline.waiting.get(x, 0) for x in ("all-gather", "reduce-scatter")) > MOST_WAITING * result.seconds:
        yield f"waits for gathers and scatters for more than {MOST_WAITING:.0%} of its time"
    if re.search(r"NO_MASK|\[[\d,]*8192,8192\]", result.hlo):
        yield "has a dense attention mask"


def main(names):
    missed = []
    print("| row | target | GiB a device | modelled ms | of which waiting |")
    print("|---|---|---|---|---|")
    for name in names:
        target, settings, most = ROWS[name]
        result = plan_training(trainer_config([*BASE, *settings]), target)
        if not result.compiled:
            sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
        times = f"{result.seconds * 1e3:,.0f} | {result.parts.get('waiting', 0) * 1e3:,.0f}"
        print(f"| `{name}` | {target} | {result.bytes_per_device / 2**30:.2f} | {times} |", flush=True)
        missed += [f"{name} {miss}" for miss in misses(result, most)] if most else []
    print(result.versions)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"error: there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    main(sys.argv[1:] or ROWS)
