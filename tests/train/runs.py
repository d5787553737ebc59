"""Trainer runs in real processes."""

import json
import socket
import time

from tests.common import start_python
from zerojax import read_manifest

SMALL = [
    *["model.layers=1", "model.width=16", "model.heads=2", "model.dropout=0.1", "data.sequence_length=16"],
    *["zero.min_shard_size=0", "optimizer.lr=0.02", "schedule.name=cosine", "schedule.total_steps=300"],
    *["eval.every=0", "sample.tokens=0", "report.tensorboard=false"],
]


def start(folder, *arguments, devices=1, environment=None):
    """A trainer in `folder`, whose runs share their compiled programs."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    return start_python(
        "-m", "zerojax.train", *SMALL, *arguments, cwd=folder, devices=devices, environment=cache | (environment or {})
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def flags(count=2):
    """The three flags for each of `count` processes on loopback."""
    shared = ["--coordinator", f"127.0.0.1:{free_port()}", "--num-processes", count]
    return [[*shared, "--process-id", index] for index in range(count)]


def logged(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def outcome(run_dir):
    """All that a run decides: its log without the timings, and the checksum of each array in its last checkpoint."""
    return [record | {"tokens_per_second": 0} for record in logged(run_dir)], read_manifest(
        run_dir / "checkpoints"
    ).arrays


def wait_until(condition, *processes, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def lines(run_dir):
    file = run_dir / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0
