"""Muon and AdamW on the tiny config at equal tokens, each over a range of rates.

python benchmarks/optimizers.py [key=value...]
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from zerojax.train import train

RATES = {"muon": (1e-3, 3e-3, 1e-2, 3e-2), "adamw": (3e-4, 1e-3, 3e-3, 1e-2)}


def main():
    for name, rates in RATES.items():
        for rate in rates:
            with tempfile.TemporaryDirectory() as folder:
                settings = [f"optimizer.name={name}", f"optimizer.lr={rate}", "checkpoint.every=0", "sample.tokens=0"]
                with contextlib.redirect_stdout(io.StringIO()):
                    train(*settings, f"run.dir={folder}", *sys.argv[1:])
                records = map(json.loads, (Path(folder) / "eval.jsonl").read_text().splitlines())
                losses = "  ".join(f"step {r['step']}: {r['loss']:.3f}" for r in records)
                print(f"{name:5} {rate:<6g} held-out loss  {losses}", flush=True)


if __name__ == "__main__":
    main()
