"""Memory of Llama 3.1 8B on one long row, as compiled for eight H100s. It needs the gpu-compiler extra and libcuda.

    python benchmarks/long_rows.py             # the table in docs/performance.md
    python benchmarks/long_rows.py --search    # the longest row that fits, with everything offloaded

The row holds packed documents. DeepSpeed's ALST has published 3.7 million tokens for this model on eight H100s.
The exit status is 1 if a row of the table takes more than 72 GiB, or if the search finds no longer row than ALST's.
"""

import argparse
import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

from zerojax.plan.__main__ import plan_training
from zerojax.train.settings import trainer_config

GIB, MOST_GIB, ALST = 2**30, 72, 3_700_000
STEP = 2**17  # tokens, by which the search goes
INPUTS = ["layers.offload=true"]
EVERYTHING = [*INPUTS, "zero.offload_optimizer=true", "zero.offload_params=true"]
ROWS = [(2**20, []), (40 * STEP, INPUTS), (47 * STEP, EVERYTHING)]


def fits(length, settings):
    """Compiles the step, and prints its line of the table."""
    config = trainer_config(
        ["llama3-8b-long", "model.remat=full", "data.path=packed.jsonl", f"data.sequence_length={length}", *settings]
    )
    result = plan_training(config, "h100-8")
    if not result.compiled:
        sys.exit("\n  ".join(["error: this machine needs", *result.missing]))
    offloaded = ", ".join(f"`{setting.partition('=')[0]}`" for setting in settings) or "nothing"
    device, host = result.bytes_per_device / GIB, 8 * result.host_bytes / GIB
    print(f"| {length:,} | {offloaded} | {device:.1f} | {host:,.0f} |", flush=True)
    return device <= MOST_GIB


def longest():
    """By bisection, between a row that is taken to fit and one that is taken not to."""
    low, high = 0, 64
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle * STEP, EVERYTHING) else (low, middle)
    return low * STEP


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--search", action="store_true")
    search = parser.parse_args().search
    print("| Tokens in the row | Offloaded | GiB on each GPU | GiB of host memory |\n|---|---|---|---|")
    if search:
        print(f"the longest row within {MOST_GIB} GiB has {(length := longest()):,} tokens")
        sys.exit(length <= ALST)
    sys.exit(not all([fits(*row) for row in ROWS]))  # noqa: C419, so that every row is printed
