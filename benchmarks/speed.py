"""The shipped configs' steps as compiled for H100s, on the plan's timeline. It needs the gpu-compiler extra.

    python benchmarks/speed.py [ROW...]

Each row of a batch is one document. Every time is modelled, so the published figures, which were run, are only a guide.
`full` is the peer of each row: the same step with full remat. The exit status is 1 if a row misses its target.
"""

import os
import sys
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"

from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

# For a token of Llama 8B in a row of 8192: three passes over each product, and over causal attention.
NEEDED_FLOPS = 6 * (32 * (2 * 4096 * 5120 + 3 * 4096 * 14336) + 4096 * 128256) + 6 * 32 * 8192 * 4096


class Row(NamedTuple):
    devices: int
    settings: str
    figure: str
    target: float
    published: str = ""


RATE = "tokens/s a GPU"
ROWS = {
    "8b": Row(8, "llama3-8b batch.size=8", "ms", 800),
    "limit": Row(8, "llama3-8b batch.size=8 memory.limit_gib=26", "ms", 905),
    "microbatches": Row(8, "llama3-8b batch.size=128 batch.microbatches=16", RATE, 10700, "Megatron ran at 10,682"),
    "stages": Row(8, "llama3-8b batch.size=16 batch.microbatches=8 pipeline.stages=4", "FLOPs over those needed", 1.38),
    "replicas": Row(16, "llama3-8b batch.size=16 mesh.replicas=2", "GB on NVLink", 43),
    "70b": Row(64, "llama3-70b batch.size=64", RATE, 1150, "NeMo ran at 1,118"),
    "experts": Row(
        16,
        "qwen3-30b-a3b batch.size=256 batch.microbatches=16",
        RATE,
        9000,
        "Megatron ran at 13,011, with balance forced",
    ),
}


def measured(name, row, *settings):
    config = trainer_config([*row.settings.split(), *settings])
    result = plan_training(config, f"h100-{row.devices}")
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    tokens = config.batch.size * config.data.sequence_length / row.devices
    figure = {
        "ms": result.seconds * 1e3,
        RATE: tokens / result.seconds,
        "FLOPs over those needed": result.timeline.flops / (tokens * NEEDED_FLOPS),
        "GB on NVLink": result.timeline.sent["within a host"] / 1e9,
    }[row.figure]
    parts = ", ".join(f"{part} {seconds * 1e3:,.0f}" for part, seconds in result.parts.items())
    totals = f"{result.bytes_per_device / 2**30:.1f} GiB; {result.seconds * 1e3:,.0f} ms"
    print(f"{name}: {figure:,.2f} {row.figure}; {totals} ({parts})", flush=True)
    return figure if result.fits else float("nan")


def meets_target(name):
    row = ROWS[name]
    figure = measured(name, row)
    measured("  full", row, "layers.remat=full")
    print(f"  {row.published}\n" * bool(row.published), end="")
    return figure >= row.target if row.figure == RATE else figure <= row.target


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ROWS):
        sys.exit(f"error: there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    missed = [name for name in sys.argv[1:] or ROWS if not meets_target(name)]
    sys.exit(f"short of their targets: {', '.join(missed)}" if missed else 0)
