"""Runs the GPU tests and then the timed comparisons on one GPU, and prints one table for docs/performance.md.

    benchmarks/gpu.sh [--seconds 570] [tests] [step] [float8] [norm] [muon] [experts] [symmetric]

It goes on after a failure, and stops a part that runs out of time, so the table always comes. The exit status is 1
if a part failed or, on an H100, if a figure missed its target: the step at 1.1x PyTorch's speed and 50% MFU, float8
at 1.25x bfloat16, the norm at 90% of a copy's bandwidth, Muon at 2x the faster of Optax and PyTorch, and the expert
layer at 70% of a dense MLP's speed.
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
from xml.etree import ElementTree

NEEDED = ("pytest", "xdist", "pydantic", "hjson", "grain", "tensorboardX", "torch")
CHECKS = {  # by a part of the tests' names
    "test_cudnn": "cuDNN's attention against the plain path",
    "-pallas]": "the norm, Mosaic GPU kernel",
    "-triton]": "the norm, Triton kernel",
    "-auto]": "the norm, as the engine chooses it",
    "symmetric_kernel": "Muon's symmetric kernel",
    "offload": "saves with offload, and float16",
    "resumes": "a deterministic run resumes to the bit",
    "test_mosaic": "the experts' grouped products against NumPy",
}
TIMED = {  # the script, its arguments for a CPU, and the most seconds that it may take
    "step": ("step_gpu.py", "", 270),
    "float8": ("float8.py", "", 120),
    "norm": ("norm.py", "--width 64", 75),
    "muon": ("muon.py --width 2048 --target 2 --rounds 20 --layout replicated --torch", "--width 64 --devices 1", 150),
    "experts": ("experts.py", "--width 32 --hidden 16 --experts 8 --active 2 --tokens 128", 60),
    "symmetric": ("symmetric.py", "--toy", 120),
}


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


def run_tests(folder, seconds):
    """The tests mostly compile, so several processes share the GPU."""
    report, workers = folder / "tests.xml", min(6, os.cpu_count())
    options = f"-q -m gpu -n {workers} --dist worksteal -o addopts=--import-mode=importlib --tb=short -ra"
    outcome = run(
        ["-m", "pytest", *options.split(), f"--junitxml={report}"], seconds, XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    rows = []
    for part, check in CHECKS.items():
        own = [{child.tag for child in case} for case in cases if part in case.get("name")]
        failed = sum(bool(tags & {"failure", "error"}) for tags in own)
        skipped = sum("skipped" in tags for tags in own)
        counts = {"passed": len(own) - failed - skipped, "failed": failed, "skipped": skipped}
        said = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
        rows.append({"name": check, "ours": said or outcome})
    return outcome, rows


def run_timed(name, folder, seconds, is_toy):
    script, toy, most = TIMED[name]
    results = folder / f"{name}.jsonl"
    command = f"benchmarks/{script} {toy * is_toy}".split()
    outcome = run(command, min(seconds, most), ZEROJAX_RESULTS=str(results))
    rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
    return outcome, rows + [{"name": name, "ours": outcome}] * (outcome != "passed")


def find_device(is_toy):
    """In a process of its own, since JAX would keep the GPU's memory."""
    if missing := [module for module in NEEDED if not importlib.util.find_spec(module)]:
        sys.exit(f"error: cannot import {', '.join(missing)}; install zerojax's test extra, and PyTorch")
    os.environ["JAX_PLATFORMS"] = "cpu" if is_toy else "cuda,cpu"
    code = f"import jax; print(jax.devices({'cpu' if is_toy else 'cuda'!r})[0].device_kind)"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if found.returncode:
        sys.exit(
            f"error: JAX finds no NVIDIA GPU; --toy tries the timed parts on a CPU ({found.stderr.splitlines()[-1]})"
        )
    return found.stdout.strip()


def main():
    parser = argparse.ArgumentParser(
        "benchmarks/gpu.sh", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of tests, {', '.join(TIMED)}; by default all")
    parser.add_argument("--seconds", type=float, default=570, help="for all the parts together")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on a CPU, which only shows that this runs")
    options = parser.parse_args()
    if unknown := set(options.parts) - {"tests", *TIMED}:
        parser.error(f"there is no part {', '.join(unknown)}")
    deadline = time.monotonic() + options.seconds
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = find_device(options.toy)

    rows, problems = [], []
    with tempfile.TemporaryDirectory() as folder:
        for part in options.parts or ["tests", *TIMED]:
            left = deadline - time.monotonic()
            if part == "tests":
                outcome, new = run_tests(Path(folder), min(left, 240))
            else:
                outcome, new = run_timed(part, Path(folder), left, options.toy)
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
