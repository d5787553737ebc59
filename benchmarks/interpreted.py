"""Trains SmolLM2-135M on packed rows of 2048 tokens with the TPU's kernels interpreted, and again with no kernel.

    JAX_PLATFORMS=cpu python benchmarks/interpreted.py [key=value ...]

The text is Python's own documentation, with one document for each topic.
"""

import json
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from zerojax.train import train

CONFIG = {
    "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M", "remat": "full"},
    "data": {"sequence_length": 2048},
    "batch": {"size": 1},
    "optimizer": {"name": "adamw", "lr": 1e-4},
    "eval": {"max_rows": 1},
    "sample": {"tokens": 0},
    "run": {"steps": 4},
    "checkpoint": {"every": 0},
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        text, steps = Path(folder, "topics.jsonl"), {}
        text.write_text("".join(json.dumps({"text": topic}) + "\n" for topic in sorted(set(topics.values()))))
        for kernels in ("xla", "interpret"):
            run = Path(folder, kernels)
            train(
                CONFIG,
                {"data": {"path": str(text)}, "run": {"dir": str(run)}},
                f"compiler.kernels={kernels}",
                *sys.argv[1:],
            )
            steps[kernels] = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    print("| Step | Loss, `xla` | Loss, `interpret` | Gradient norm, `xla` | Gradient norm, `interpret` |")
    print("|---|---|---|---|---|")
    for both in zip(*steps.values(), strict=True):
        print("|", both[0]["step"], *(f"| {step[name]:.6f}" for name in ("loss", "grad_norm") for step in both), "|")


if __name__ == "__main__":
    main()
