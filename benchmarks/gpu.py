"""Runs the timed comparisons on one GPU, and prints one table for docs/performance.md.

    benchmarks/gpu.sh [--seconds 570] [norm] [experts] [symmetric] [muon] [float8] [step]

The parts share the seconds, and what one leaves over goes to those after it. The command goes on after a failure,
and stops a part that runs out of time, so the table always comes. The exit status is 1 if a part failed or, on an
H100, if a ratio is below the one that its script expects. `python -m zerojax.check` checks that the kernels are right.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NEEDED = ("pydantic", "hjson", "grain", "tensorboardX", "torch")
# The script, its arguments for a CPU, and its share of the time, in seconds when all run within the default limit.
# The step comes last, so that `torch.compile` gets all that the others leave over.
PARTS = {
    "norm": ("norm.py", "--width 64", 50),
    "experts": ("experts.py", "--width 32 --hidden 16 --experts 8 --active 2 --tokens 128", 50),
    "symmetric": ("symmetric.py", "--toy", 80),
    "muon": ("muon.py --width 2048 --target 2 --rounds 20 --layout replicated --torch", "--width 64 --devices 1", 90),
    "float8": ("float8.py", "", 100),
    "step": ("step_gpu.py", "", 200),
}
SHARES = {name: share for name, (_, _, share) in PARTS.items()}


def run(command, seconds, **variables):
    """`passed`, `failed` or `out of time`. Ending the process group frees the GPU for the next part."""
    print("==", *command, flush=True)
    if seconds <= 0:
        return "out of time"
    process = subprocess.Popen([sys.executable, *command], env=os.environ | variables, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_part(name, folder, seconds, is_toy):
    script, toy, _ = PARTS[name]
    results = folder / f"{name}.jsonl"
    command = f"benchmarks/{script} {toy * is_toy}".split()
    outcome = run(command, seconds, ZEROJAX_RESULTS=str(results))
    rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    return outcome, rows + [{"name": name, "ours": outcome}] * (outcome != "passed")


def find_device(is_toy):
    """In a process of its own, since JAX would keep the GPU's memory."""
    if missing := [module for module in NEEDED if not importlib.util.find_spec(module)]:
        sys.exit(f"error: cannot import {', '.join(missing)}; install zerojax's cuda extra, and PyTorch")
    os.environ["JAX_PLATFORMS"] = "cpu" if is_toy else "cuda,cpu"
    code = f"import jax; print(jax.devices({'cpu' if is_toy else 'cuda'!r})[0].device_kind)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if found.returncode:
        sys.exit(f"error: JAX finds no NVIDIA GPU; --toy tries the parts on a CPU ({found.stderr.splitlines()[-1]})")
    return found.stdout.strip()


def main():
    parser = argparse.ArgumentParser(
        "benchmarks/gpu.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seconds", type=float, default=sum(SHARES.values()), help="for all the parts together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on a CPU, which only shows that this runs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    deadline = time.monotonic() + options.seconds
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = find_device(options.toy)

    rows, problems, parts = [], [], [part for part in PARTS if part in (options.parts or PARTS)]
    with tempfile.TemporaryDirectory() as folder:
        for index, part in enumerate(parts):
            seconds = (deadline - time.monotonic()) * SHARES[part] / sum(SHARES[later] for later in parts[index:])
            outcome, new = run_part(part, Path(folder), seconds, options.toy)
            rows += new
            problems += [f"{part}: {outcome}"] * (outcome != "passed")
    if "H100" in device:
        missed = (row for row in rows if "target" in row and row["ratio"] < row["target"])
        problems += [f"{row['name']}: {row['ratio']:.2f} is below the target of {row['target']}" for row in missed]

    print("\n" + ("\n".join(problems) or "Everything that ran passed."))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "torch"))
    commit = subprocess.run(["git", "describe", "--always"], capture_output=True, text=True).stdout.strip()
    print(f"\n`benchmarks/gpu.sh` on one {device}, with {versions} and zerojax {commit or 'from a checkout'}:\n")
    print("| what | zerojax | compared with | ratio |\n|---|---|---|---|")
    for row in rows:
        ratio = f"{row['ratio']:.2f}" if row.get("ratio") else ""
        print(f"| {row['name']} | {row['ours']} | {row.get('theirs', '')} | {ratio} |")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
