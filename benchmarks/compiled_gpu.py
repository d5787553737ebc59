"""Memory and overlap of Llama 3.1 8B as compiled for GPUs. It needs the gpu-compiler extra and libcuda, but no GPU.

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

BASE = ["llama3-8b", "batch.size=8", "data.path=packed.jsonl"]
NO_OPTIONS = {"compiler.options": {"optimization_level": None, "xla_gpu_all_gather_combine_threshold_bytes": None}}
WINDOW = ["model.architecture=mistral", "model.sliding_window=4096", "model.rope_scaling=null"]
STAGES = ["pipeline.stages=4", "batch.size=16", "batch.microbatches=8"]
OFFLOAD = ["batch.size=1", "zero.offload_optimizer=true", "zero.offload_params=true"]
LEAST_OVERLAP = {"all-gather": 0.9, "reduce-scatter": 0.85}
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
    for kind, least in LEAST_OVERLAP.items():
        if result.overlap[kind] < least:
            yield f"overlaps less than {least:.0%} of its {kind} bytes"
    if re.search(r"NO_MASK|\[[\d,]*8192,8192\]", result.hlo):
        yield "has a dense attention mask"


def main(names):
    missed = []
    print("| row | target | GiB a device | gathered bytes overlapped | scattered bytes overlapped |")
    print("|---|---|---|---|---|")
    for name in names:
        target, settings, most = ROWS[name]
        result = plan_training(trainer_config([*BASE, *settings]), target)
        if not result.compiled:
            sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
        shares = " | ".join(f"{result.overlap[kind]:.1%}" if result.overlap else "" for kind in LEAST_OVERLAP)
        print(f"| `{name}` | {target} | {result.bytes_per_device / 2**30:.2f} | {shares} |", flush=True)
        missed += [f"{name} {miss}" for miss in misses(result, most)] if most else []
    print(result.versions)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"error: there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    main(sys.argv[1:] or ROWS)
